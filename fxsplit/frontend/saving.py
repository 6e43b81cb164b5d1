"""How fxsplit's parts of a compiled model are pickled.

A saved model names one function of fxsplit, ``fxsplit._rebuild``, and gives it plain values. So classes can be
renamed and moved without breaking files. Format 1 named the classes themselves: ``split.Split``,
``overrides.Forward``, ``overrides.Convert`` and ``generation.Generate`` must stay importable for it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from fxsplit.errors import FxsplitError

FORMAT = 2

_PARTS: dict[str, type[Saved]] = {}


class Saved:
    """An object that a compiled model holds. Files know it by the ``part`` in its class statement."""

    _part: str

    def __init_subclass__(cls, part: str) -> None:
        cls._part, _PARTS[part] = part, cls

    def to_saved(self) -> tuple[Any, ...]:
        """Values that name no class of fxsplit."""
        raise NotImplementedError

    @classmethod
    def from_saved(cls, *values: Any) -> Saved:
        return cls(*values)

    def __reduce__(self) -> tuple[Callable[..., Saved], tuple[Any, ...]]:
        return _rebuild, (FORMAT, self._part, *self.to_saved())


def _rebuild(format: int, part: str, *values: Any) -> Saved:
    if format > FORMAT:
        raise FxsplitError(
            f"The model was saved in format {format}, and this fxsplit reads formats up to {FORMAT}. Upgrade fxsplit."
        )
    importlib.import_module("fxsplit.api")  # It defines the parts.
    return _PARTS[part].from_saved(*values)


_rebuild.__module__ = "fxsplit"
