"""The errors that users catch, and the warnings that they see."""

from __future__ import annotations

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable

_ON_THE_WAY = frozenset({"fxsplit", "torch", "functools", "contextlib"})
_MOST_NAMED = 5


class FxsplitError(RuntimeError):
    """The base of all of fxsplit's errors."""


class DoesNotFitError(FxsplitError):
    """No placement keeps every device within its memory."""

    def __init__(self, message: str, needed_bytes: int = 0, available_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.available_bytes = available_bytes


def some_of(names: Iterable[str], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (separator.join(names[:_MOST_NAMED]) or "nothing") + more


def suggestion(name: str, known: Iterable[str], otherwise: Iterable[str] = ()) -> str:
    """A sentence that offers the nearest of the ``known`` names, or else lists a few of those or of ``otherwise``."""
    known = list(known)
    if close := difflib.get_close_matches(name.lower(), known):
        return f" Did you mean {' or '.join(close)}?"
    return f" Try {some_of(list(otherwise) or known)}." if known else ""


def warn(message: str) -> None:
    """Warn at the line that called the model or fxsplit, however deep inside them the cause was found."""
    stack = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
    level = next((level for level, package in enumerate(packages, 1) if package not in _ON_THE_WAY), 2)
    warnings.warn(message, stacklevel=level)
