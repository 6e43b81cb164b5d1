"""Dotted paths of modules and their tensors."""

from __future__ import annotations

import operator
from collections.abc import Collection
from itertools import takewhile


def is_within(path: str, module: str) -> bool:
    """Whether ``path`` is ``module`` or something in it. The empty path is the whole model."""
    return not module or path == module or path.startswith(f"{module}.")


def nearest(path: str, known: Collection[str]) -> str:
    """The known path that is the closest relative of ``path``, for what was added after planning."""
    if path in known:
        return path
    parts = path.split(".")
    return max(known, key=lambda other: sum(takewhile(bool, map(operator.eq, parts, other.split(".")))))
