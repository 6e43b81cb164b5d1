"""The errors that users catch."""

from __future__ import annotations


class FxsplitError(RuntimeError):
    """The base of all of fxsplit's errors."""


class DoesNotFitError(FxsplitError):
    """No placement keeps every device within its memory."""

    def __init__(self, message: str, needed_bytes: int = 0, available_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.available_bytes = available_bytes
