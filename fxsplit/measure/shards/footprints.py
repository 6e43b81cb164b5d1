"""The memory that each device of a group keeps for backward, and needs while an op runs."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from torch.fx import Node

from fxsplit.capture.program import Program, alias_of, bytes_of, has_gradient, info
from fxsplit.measure.footprint import Footprint
from fxsplit.measure.shards.events import Begin, Event, Op, Transit
from fxsplit.passes.placements import Share
from fxsplit.passes.shards.sharding import Sharding

#: What allocates memory: an op, or an exchange.
Block = Node | Transit


class Held(NamedTuple):
    """By op, each device's bytes for one micro-batch. ``transient`` is all that is live then, less what is kept."""

    kept: Mapping[Node, Array]
    transient: Mapping[Node, Array]


def held_by(
    program: Program,
    sharding: Sharding,
    events: Sequence[Event],
    footprints: Mapping[Node, Footprint],
    regions: Mapping[Node, int],
    count: int,
) -> Held:
    """A recomputed region keeps only its inputs, and rebuilds the rest in backward."""
    blocks = _Blocks(sharding, events, count)
    ops = [(index, each) for index, each in enumerate(events) if isinstance(each, Op)]
    nothing = np.zeros(blocks.devices)
    kept, rebuilt = defaultdict[Node, Array](lambda: nothing), defaultdict[int | None, Array](lambda: nothing)
    counted: set[tuple[Block, int | None]] = set()
    rebuilt_until: dict[Node, Array] = {}
    for _, op in ops if program.training else ():
        node, work, region = op.node, footprints.get(op.node, Footprint()), regions.get(op.node)
        operands = [op.reads.get(each, each) for each in node.all_input_nodes]
        saved = [(operands[index], region) for index in work.saved_operands] + [(node, region)] * work.saves_result
        entering = [(each, None) for each in node.all_input_nodes if region is not None and regions.get(each) != region]
        sizes = {region: op.fractions * work.saved_bytes / count} | ({None: nothing} if region is not None else {})
        for value, owner in (*entering, *saved):
            for block in blocks.behind.get(value, ()):
                if counted.isdisjoint([(block, None), (block, owner)]):
                    counted.add((block, owner))
                    sizes[owner] = sizes[owner] + blocks.sizes[block]
        kept[node] = sizes.pop(None)
        rebuilt_until[node] = rebuilt[region] = rebuilt[region] + sum(sizes.values())

    ahead = blocks.live([each for each in blocks.sizes if (each, None) not in counted], is_forward=True)
    behind = blocks.live([each for each in blocks.sizes if program.training and _has_gradient(each)])
    transient = {}
    for index, op in ops:
        node, work = op.node, footprints.get(op.node, Footprint())
        own_bytes = bytes_of(node)
        given_bytes = sum(
            info(each).size_bytes for each in node.all_input_nodes if "tensor" in each.meta and has_gradient(each)
        )
        # The operands and the result are live. So are their gradients, in backward.
        forward = ahead[index] + op.fractions * max(work.forward_bytes - own_bytes, 0) / count
        arriving = sum(each.joined for each in op.reads.values())
        backward = behind[index] + op.fractions * max(work.backward_bytes - given_bytes, 0) / count
        transient[node] = np.maximum(forward + arriving / 2, backward + rebuilt_until.get(node, nothing))
    return Held(kept, transient)


def _has_gradient(block: Block) -> bool:
    return has_gradient(block) if isinstance(block, Node) else block.has_gradient


class _Blocks:
    """The memory that events allocate, and for how long it is read.

    Attributes:
        behind: For each node and exchange, the blocks that hold its result.
    """

    def __init__(self, sharding: Sharding, events: Sequence[Event], count: int) -> None:
        self.devices = next(len(each.fractions) for each in events if isinstance(each, Op))
        self.sizes: dict[Block, Array] = {}
        self.behind: dict[Block, tuple[Block, ...]] = {}
        self._first: dict[Block, int] = {}
        self._last: dict[Block, int] = {}
        self._arrival: dict[Block, int] = {}
        self._end = len(events)
        inside = {each.node for each in events if isinstance(each, Op)}
        for index, event in enumerate(events):
            if isinstance(event, Op):
                node, reads = event.node, event.reads
                parent = node.all_input_nodes[0] if node.target is operator.getitem else alias_of(node)
                self._read([reads.get(each, each) for each in node.all_input_nodes], index)
                self.behind[node] = self.behind.get(reads.get(parent, parent), ()) if parent else (node,)
                if parent is None:
                    size_bytes, division = bytes_of(node), sharding.divisions.get(node)
                    is_share = division is None or isinstance(division.result, Share)
                    self._add(node, size_bytes * (event.fractions / count if is_share else event.fractions > 0), index)
                self._read(
                    [node] * (node not in sharding.gathered and not inside.issuperset(node.users)), self._end - 1
                )
                continue
            copies = event.copies
            self._read([copies.source], index)
            if isinstance(event, Begin):
                self._add(copies, copies.made, index)
                is_view = not copies.pieces and not copies.made.any()
                self.behind[copies] = self.behind.get(copies.source, ()) if is_view else (copies,)
                continue
            self._arrival[copies] = index
            if copies.kind == "gathers" and copies.source in sharding.gathered:
                self.behind[copies.source] = self.behind[copies]
                self._read([copies], self._end - 1)

    def live(self, blocks: Sequence[Block], *, is_forward: bool = False) -> Array:
        """During each event, how much of ``blocks`` each device holds."""
        changes = np.zeros((self._end + 1, self.devices))
        for block in blocks:
            changes[self._first[block]] += self.sizes[block]
            changes[self._last[block] + 1] -= self.sizes[block]
            if is_forward and isinstance(block, Transit):
                # Only the pieces from other devices take memory before they are joined.
                later = np.maximum(block.joined - block.between.sum(0), 0)
                changes[self._first[block]] -= later
                changes[min(self._arrival[block], self._last[block] + 1)] += later
        return changes.cumsum(0)

    def _add(self, block: Block, sizes: Array, index: int) -> None:
        self.sizes[block], self._first[block], self._last[block] = sizes, index, index

    def _read(self, values: Sequence[Block], index: int) -> None:
        for block in (block for value in values for block in self.behind.get(value, ())):
            self._last[block] = max(self._last[block], index)
