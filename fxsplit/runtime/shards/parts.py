"""A value that has a part on each device of a group, and the ops on it that need no exchange."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from fxsplit.passes.placements import Share, Window, bounds


class Parts(list[Any]):
    """One item for each device. It is None for a device whose share is empty."""

    @property
    def present(self) -> list[Any]:
        return [part for part in self if part is not None]

    def replaced(self, values: Sequence[Any]) -> Parts:
        """``values`` in place of the parts that are present."""
        remaining = iter(values)
        return Parts([None if part is None else next(remaining) for part in self])


def each(like: Parts, op: Any, /, *args: Any, **kwargs: Any) -> Parts:
    """Call ``op`` for each device that has a part of ``like``. The op and any argument may be ``Parts`` too."""
    columns = [value if type(value) is Parts else repeat(value) for value in (op, *args)]
    results = Parts()
    for index, (part, function, *operands) in enumerate(zip(like, *columns, strict=False)):
        named = kwargs and {name: value[index] if type(value) is Parts else value for name, value in kwargs.items()}
        results.append(None if part is None else function(*operands, **named))
    return results


def item(parts: Parts, index: int) -> Parts:
    """One result of an op that has several."""
    return Parts([part and part[index] for part in parts])


def listed(*items: Any) -> Parts:
    """A list that has ``Parts`` in it, as one list for each device."""
    return Parts(map(list, zip(*(each if type(each) is Parts else repeat(each) for each in items), strict=False)))


def shapes(whole: Sequence[int], share: Share, shares: tuple[float, ...]) -> Parts:
    """The shape of each device's share of a tensor."""
    lengths = (share.outer * (stop - start) for start, stop in share.spans(whole[share.dim] // share.outer, shares))
    return Parts([*whole[: share.dim], size, *whole[share.dim + 1 :]] if size else None for size in lengths)


def joined(dim: int, *values: Parts) -> Parts:
    """``cat`` along the divided dimension, once each device has the slices that fall into its share of the result."""
    pieces = (Parts(own).present for own in zip(*values, strict=True))
    return Parts(torch.cat(own, dim) if own else None for own in pieces)


def cropped(parts: Parts, window: Window, length: int, shares: tuple[float, ...]) -> Parts:
    """Drop the slices that an op has made from the margins of its ``window``, on an operand of this ``length``."""
    kept = Parts()
    for part, (start, stop) in zip(parts, bounds(window.length, shares), strict=True):
        if part is not None and part.shape[window.dim] != stop - start:
            first = window.span(start, stop, length)[0] * window.scale // window.stride
            part = part.narrow(window.dim, start - first, stop - start)
        kept.append(part)
    return kept


def weighted(means: Parts, operand: Parts) -> Parts:
    """Each device's mean over its part of ``operand``, as a term of the mean over all parts."""
    total = sum(part.numel() for part in operand.present)
    return each(means, lambda mean, part: mean * (part.numel() / total), means, operand)
