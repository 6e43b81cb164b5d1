"""What a group does in one forward pass, in order and with this call's sizes. Time and memory both follow from it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from torch.fx import Node

from fxsplit.capture.program import Program, bytes_of, has_gradient, info, infos
from fxsplit.passes.placements import WHOLE, Joint, Placement, Share, Window, overlaps
from fxsplit.passes.shards.exchanges import Exchange, Run, steps_of
from fxsplit.passes.shards.sharding import Sharding
from fxsplit.runtime.batch import Batch

#: A joint op sends about this many bytes for each channel.
_CHANNEL_BYTES = 12


@dataclass(frozen=True, eq=False)
class Transit:
    """One exchange. Devices go by their position in the group.

    Attributes:
        source: What is copied: a node's tensor, or the result of other copies.
        pieces: The bytes that go from one device to another.
        made: For each device, the size of what it gets, unless that is only a view of what it has.
        joined: The part of ``made`` that it puts together from several pieces.
    """

    kind: str
    source: Node | Transit
    has_gradient: bool
    pieces: Mapping[tuple[int, int], float]
    made: Array
    joined: Array

    @property
    def between(self) -> Array:
        """``pieces`` as a matrix, with a row for each source."""
        sizes = np.zeros((len(self.made), len(self.made)))
        for ends, size_bytes in self.pieces.items():
            sizes[ends] = size_bytes
        return sizes


class Op(NamedTuple):
    """``fractions`` is each device's part of it. It reads some operands from copies."""

    node: Node
    fractions: Array
    reads: Mapping[Node, Transit]


class Begin(NamedTuple):
    copies: Transit


class End(NamedTuple):
    copies: Transit


Event = Op | Begin | End


class Pass:
    """Lists the events. ``homes`` has the device of each input, weight and op."""

    def __init__(
        self, program: Program, sharding: Sharding, homes: Mapping[Node, int], shares: tuple[float, ...], count: int
    ) -> None:
        self._sharding, self._homes, self._shares, self._count = sharding, homes, shares, count
        self._training, inputs = program.training, program.inputs
        self._sizes = Batch({name: info(inputs[at]).example[dim] for name, (at, dim) in program.symbols.items()})
        self._one = np.eye(len(shares))

    def events(self, nodes: Sequence[Node], regions: Mapping[Node, int]) -> Iterator[Event]:
        """Sizes are those of one of the ``count`` micro-batches."""
        for _, run in groupby(nodes, regions.get):
            copies: dict[Exchange, Transit] = {}
            ended: set[Exchange] = set()
            for step in steps_of(list(run), self._sharding, self._homes.get):
                awaited = step.reads.values() if isinstance(step, Run) else {step.source} & copies.keys()
                yield from (End(copies[each]) for each in awaited if each not in ended)  # type: ignore[index]
                ended.update(awaited)  # type: ignore[arg-type]
                if isinstance(step, Run):
                    yield from self._run(step.node, {operand: copies[each] for operand, each in step.reads.items()})
                else:
                    copies[step] = self._copies(step, copies)
                    yield Begin(copies[step])

    def _run(self, node: Node, reads: Mapping[Node, Transit]) -> Iterator[Event]:
        division, home = self._sharding.divisions.get(node), self._homes[node]
        if division is None:
            yield Op(node, self._one[home], reads)
            return
        like, share = (
            (node, division.result) if isinstance(division.result, Share) else next(iter(division.shares.items()))
        )
        length, spans = self._spans(like, share)
        fractions = np.array([stop - start for start, stop in spans]) / length
        yield Op(node, fractions, reads)
        others, nothing = [at for at in np.flatnonzero(fractions).tolist() if at != home], 0 * fractions
        has_grad, after = self._training and has_gradient(node), []
        if isinstance(division, Joint):
            size_bytes = _CHANNEL_BYTES * info(node).example[1]
            for pieces in ({(at, home): size_bytes for at in others}, {(home, at): size_bytes for at in others}):
                after.append(Transit("statistics", node, has_grad, pieces, nothing, nothing))
        elif not isinstance(division.result, Share):
            sums = {(at, home): info(node).size_bytes for at in others}
            after.append(Transit("sums", node, has_grad, sums, nothing, nothing))
        if node in self._sharding.gathered:
            after.append(self._between(node, node, share, 0, 0))
        for each in after:
            yield from (Begin(each), End(each))

    def _copies(self, exchange: Exchange, earlier: Mapping[Exchange, Transit]) -> Transit:
        node, source = exchange.node, exchange.source
        if isinstance(source, Exchange):
            assert isinstance(source.wanted, int)
            return self._between(node, earlier[source], None, source.wanted, exchange.wanted)
        holder = 0 if node in self._sharding.gathered else self._homes[node]
        return self._between(node, node, self._sharding.share_of(node), holder, exchange.wanted)

    def _between(
        self, node: Node, source: Node | Transit, have: Share | None, holder: int, wanted: Placement | int
    ) -> Transit:
        """The copies from the shares that the devices ``have``, or else from the ``holder`` of the whole."""
        devices, along = range(len(self._shares)), have or wanted
        length, held = self._spans(node, along) if isinstance(along, Share | Window) else (1, [])
        held = held if have else [(0, length * (at == holder)) for at in devices]
        if isinstance(wanted, int):
            spans = [(0, length * (at == wanted)) for at in devices]
        else:
            spans = self._numeric(wanted).spans(length, self._shares)
        size_bytes = bytes_of(node) / length / (self._count if along != WHOLE else 1)
        pieces = {ends: (stop - start) * size_bytes for ends, (start, stop) in overlaps(held, spans).items()}
        sizes = np.array([max(stop - start, 0) * size_bytes for start, stop in spans])
        is_view = sizes == [pieces.get((at, at), 0) for at in devices]
        is_one_piece = sizes == [max(pieces.get((at, to), 0) for at in devices) for to in devices]
        if have:
            kind = "margins" if isinstance(wanted, Window) else "gathers"
        else:
            kind = "inputs" if isinstance(wanted, Share | Window) else "weights" if wanted == WHOLE else "others"
        remote = {ends: size for ends, size in pieces.items() if ends[0] != ends[1]}
        return Transit(
            kind, source, self._training and has_gradient(node), remote, sizes * ~is_view, sizes * ~is_one_piece
        )

    def _spans(self, node: Node, placement: Share | Window) -> tuple[int, list[tuple[int, int]]]:
        """The length of the divided dimension in a micro-batch, and each device's slices of it."""
        placement = self._numeric(placement)
        length = infos(node)[0].example[placement.dim]
        if isinstance(placement, Share):
            length = math.ceil(length // placement.outer // placement.inner / self._count) * placement.inner
        return length, placement.spans(length, self._shares)

    def _numeric(self, placement: Any) -> Any:
        return type(placement)(*map(self._sizes.size, astuple(placement))) if self._sizes.sizes else placement
