"""How a value is divided along an axis. The axis is time, for micro-batches, or a group of devices.

The axis is cut into *parts*, each a run of *units*: samples, rows, tokens, or the ranks of tensor parallelism. A
placement says what each part has of a tensor:

    Whole      all of it
    Share      the slices of one dimension that belong to its own units
    Prefix     those, and the slices of all earlier parts
    Window     the slices from which it computes its share of an op's result, margins included
    Partial    one term of a sum over the parts
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import sympy
from torch.fx import Node

from fxsplit.capture.program import Size, info

#: In a formula for a size: the number of units in the part that is running, and in the parts before it.
PART, START = sympy.symbols("part start", integer=True, nonnegative=True)

#: Slices of one dimension, from the first up to the second.
Span = tuple[int, int]


class Extent(NamedTuple):
    """One part: the units from ``start`` up to ``stop``, out of ``total``."""

    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class Placement:
    """What each part has of a tensor."""

    def shape(self, whole: Sequence[int], extent: Extent) -> list[int]:
        """The shape that one part has, of a tensor whose shape is ``whole``."""
        return list(whole)

    def spans(self, length: int, shares: tuple[float, ...]) -> list[Span]:
        """The slices that each device of a group has, out of ``length``. They take these ``shares`` of the work."""
        return [(0, length)] * len(shares)


@dataclass(frozen=True)
class Whole(Placement):
    """Every part has the same tensor."""


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the sum of the parts' tensors or, with ``is_mean``, their mean by the parts' sizes."""

    is_mean: bool = False


@dataclass(frozen=True)
class Share(Placement):
    """Dimension ``dim`` is ``[outer, units, inner]`` flattened, and each part has the slices of its own units."""

    dim: int
    outer: Size = 1
    inner: Size = 1

    def shape(self, whole: Sequence[int], extent: Extent) -> list[int]:
        return _scaled(whole, self.dim, extent.stop - extent.start, extent.total)

    def spans(self, length: int, shares: tuple[float, ...]) -> list[Span]:
        """``length`` is that of ``[units, inner]``."""
        return [(start * self.inner, stop * self.inner) for start, stop in bounds(length // self.inner, shares)]


@dataclass(frozen=True)
class Window(Placement):
    """Each part has the slices of ``dim`` from which an op makes that part's share of the result.

    The result has ``length`` slices. Its slice j is made from the ``size`` slices that start at
    ``j * stride - before``, counted after each has been repeated ``scale`` times.

    Attributes:
        least: How many slices the op needs, however few it makes.
        is_exact: Whether the op makes just the part's share. Otherwise it makes more at the ends, which is dropped.
        has_zeros: Whether zeros stand in for the slices beyond the tensor's ends.
    """

    dim: int
    length: Size
    size: int = 1
    stride: int = 1
    before: Size = 0
    scale: int = 1
    least: int = 1
    is_exact: bool = False
    has_zeros: bool = False

    def spans(self, length: int, shares: tuple[float, ...]) -> list[Span]:
        return [self.span(*each, length) if each[0] < each[1] else (0, 0) for each in bounds(self.length, shares)]

    def span(self, start: int, stop: int, length: int) -> Span:
        """The slices, out of ``length``, that are needed for those of the result from ``start`` up to ``stop``."""
        first = (start * self.stride - self.before) // self.scale
        end = ((stop - 1) * self.stride - self.before + self.size - 1) // self.scale + 1
        if self.is_exact:
            return (first, end) if self.has_zeros else (max(first, 0), min(end, length))
        # The op pads each part as it would the whole, so a part must start at a multiple of the stride.
        first = max(min(first, length - self.least), 0) // self.stride * self.stride
        return first, min(max(end, first + self.least), length)


@dataclass(frozen=True)
class Prefix(Placement):
    """Each part has its own slices along ``dim``, after those of the earlier parts. Causal attention reads keys so.

    Attributes:
        padded: Whether zeros stand in for the later parts, so that the tensor has its whole length.
        repeats: How many neighbours along dimension 1 are copies of each other. Only one is kept between parts.
    """

    dim: int
    padded: bool = False
    repeats: int = 1

    def shape(self, whole: Sequence[int], extent: Extent) -> list[int]:
        return _scaled(whole, self.dim, extent.total if self.padded else extent.stop, extent.total)


WHOLE, PARTIAL, MEAN = Whole(), Partial(), Partial(is_mean=True)


@dataclass(frozen=True)
class Carry:
    """An exchange over time: ``operand`` is made as a share, and ``node`` reads it as a ``prefix``."""

    node: Node
    operand: Node
    prefix: Prefix

    @property
    def size_bytes(self) -> int:
        return info(self.operand).size_bytes // self.prefix.repeats


@dataclass(frozen=True)
class Division:
    """How one op runs on each part: given its operands in these placements, it gives its result in that one.

    An operand that is not listed is whole.
    """

    operands: Mapping[Node, Placement]
    result: Placement
    carried: tuple[Carry, ...] = ()

    def of(self, operand: Node) -> Placement:
        return self.operands.get(operand, WHOLE)

    @property
    def shares(self) -> dict[Node, Share]:
        return {operand: each for operand, each in self.operands.items() if isinstance(each, Share)}

    @property
    def is_fused_attention(self) -> bool:
        return any(not each.prefix.padded for each in self.carried)


@dataclass(frozen=True)
class Joint(Division):
    """The op runs on all parts at once, because each needs a value of all, such as a channel's mean."""


@functools.lru_cache(maxsize=1024)
def bounds(units: int, shares: tuple[float, ...]) -> tuple[Span, ...]:
    """Each device's units. They depend on nothing else, so all tensors with equally many are divided alike."""
    return tuple(pairwise([0, *(round(units * each / sum(shares)) for each in accumulate(shares[:-1])), units]))


def overlaps(held: Sequence[Span], wanted: Sequence[Span]) -> dict[tuple[int, int], Span]:
    """The slices that each holder has for each that wants some, by their indices."""
    return {
        (source, target): (max(start, first), min(stop, end))
        for source, (start, stop) in enumerate(held)
        for target, (first, end) in enumerate(wanted)
        if max(start, first) < min(stop, end)
    }


def shares_in(divisions: Mapping[Node, Division]) -> dict[Node, Share]:
    """The tensors that these ops read or make as shares. No other divided tensor can pass between stages."""
    read = {operand: share for division in divisions.values() for operand, share in division.shares.items()}
    return read | {node: each.result for node, each in divisions.items() if isinstance(each.result, Share)}


def _scaled(shape: Sequence[int], dim: int, units: int, total: int) -> list[int]:
    return [size * units // total if at == dim else size for at, size in enumerate(shape)]
