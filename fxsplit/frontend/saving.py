"""How fxsplit's parts of a compiled model are pickled.

A saved model names one function of fxsplit, ``fxsplit._rebuild``, and gives it plain values. So classes can be
renamed and moved without breaking files. Format 1 named the classes themselves, and finds them through
``_compat/former_names.py``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxsplit.errors import FxsplitError

FORMAT = 2

#: Format 1 stored each part's attributes. These are the arguments of its constructor.
_FORMAT_1 = {
    "split": ("model", "settings", "plan", "replaced"),
    "forward": ("__self__",),
    "convert": ("model",),
    "generate": ("__self__",),
}

_PARTS: dict[str, type[Saved]] = {}


class Saved:
    """An object that a compiled model holds. Files know it by the ``part`` in its class statement."""

    _part: str

    def __init_subclass__(cls, part: str | None = None) -> None:
        if part is not None:
            cls._part, _PARTS[part] = part, cls

    def to_saved(self) -> tuple[Any, ...]:
        """Values that name no class of fxsplit."""
        raise NotImplementedError

    @classmethod
    def from_saved(cls, *values: Any) -> Saved:
        return cls(*values)

    def __reduce__(self) -> tuple[Callable[..., Saved], tuple[Any, ...]]:
        return _rebuild, (FORMAT, self._part, *self.to_saved())

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, *(state[name] for name in _FORMAT_1[self._part]))


def _rebuild(format: int, part: str, *values: Any) -> Saved:
    if format > FORMAT:
        raise FxsplitError(
            f"The model was saved in format {format}, and this fxsplit reads formats up to {FORMAT}. Upgrade fxsplit."
        )
    return _PARTS[part].from_saved(*values)


_rebuild.__module__ = "fxsplit"
