"""How a value is divided along an axis. The axis is time, for micro-batches, or a group of devices.

The axis is cut into *parts*, each a run of *units*: samples, tokens, or the ranks of tensor parallelism. A placement
says what each part has of a tensor:

    Whole      all of it
    Share      the slices of one dimension that belong to its own units
    Prefix     those, and the slices of all earlier parts
    Partial    one term of a sum over the parts
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.fx import Node

from fxsplit.capture.program import Size, info

#: In a formula for a size: the number of units in the part that is running, and in the parts before it.
PART, START = sympy.symbols("part start", integer=True, nonnegative=True)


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


@dataclass(frozen=True)
class Whole(Placement):
    """Every part has the same tensor."""


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the sum of the parts' tensors."""


@dataclass(frozen=True)
class Share(Placement):
    """Dimension ``dim`` is ``[outer, units, inner]`` flattened, and each part has the slices of its own units."""

    dim: int
    outer: Size = 1
    inner: Size = 1

    def shape(self, whole: Sequence[int], extent: Extent) -> list[int]:
        return _scaled(whole, self.dim, extent.stop - extent.start, extent.total)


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


WHOLE, PARTIAL = Whole(), Partial()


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


def shares_in(divisions: Mapping[Node, Division]) -> dict[Node, Share]:
    """The tensors that these ops read or make as shares. No other divided tensor can pass between stages."""
    read = {operand: share for division in divisions.values() for operand, share in division.shares.items()}
    return read | {node: each.result for node, each in divisions.items() if isinstance(each.result, Share)}


def _scaled(shape: Sequence[int], dim: int, units: int, total: int) -> list[int]:
    return [size * units // total if at == dim else size for at, size in enumerate(shape)]
