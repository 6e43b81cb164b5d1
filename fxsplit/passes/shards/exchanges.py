"""Inserts the exchanges that a group's ops need, and orders both so that copies overlap with compute."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from fxsplit.capture.program import base_of, bytes_of
from fxsplit.passes.placements import WHOLE, Joint, Placement, Share, Window
from fxsplit.passes.shards.sharding import Sharding, is_heavy

#: Weights are borrowed ahead of need up to this many times the size of the largest, and this many before each layer.
_BORROWED_SIZES, _BORROWED_AT_ONCE = 3, 6


class Exchange(NamedTuple):
    """Copies that bring a tensor into another placement. They begin at this step, and end before their first reader.

    Attributes:
        wanted: What each device gets, or the position in the group of the one device that gets it whole.
        reader: For a tensor that is written in place: the one op that may read these copies.
    """

    source: Node | Exchange
    wanted: Placement | int
    reader: Node | None = None

    @property
    def node(self) -> Node:
        return self.source if isinstance(self.source, Node) else self.source.node

    @property
    def size_bytes(self) -> int:
        return bytes_of(self.node)


class Run(NamedTuple):
    """An op, and for some of its operands, the exchange that it reads instead."""

    node: Node
    reads: dict[Node, Exchange]


def steps_of(nodes: Sequence[Node], sharding: Sharding, home_of: Callable[[Node], int | None]) -> list[Run | Exchange]:
    """``home_of`` gives the device on which an undivided op runs, and None for a tensor that may be on any."""
    return _Steps(nodes, sharding, home_of).in_order()


class _Steps:
    def __init__(self, nodes: Sequence[Node], sharding: Sharding, home_of: Callable[[Node], int | None]) -> None:
        self._nodes, self._sharding, self._home_of = nodes, sharding, home_of
        self._position = {node: index for index, node in enumerate(nodes)}
        self._written = sharding.written
        self._reads = {node: self._exchanges(node) for node in nodes}
        #: What must run before each op: its operands, and the previous op that touched the same written memory.
        self._after: dict[Node, list[Node]] = {}
        #: The ops that cannot run ahead of the divided ones.
        self._late: set[Node] = set()
        latest: dict[Node, Node] = {}
        for node in nodes:
            touched = self._written.intersection(map(base_of, (node, *node.all_input_nodes))) if self._written else ()
            self._after[node] = [*node.all_input_nodes, *(latest[base] for base in touched if base in latest)]
            latest |= dict.fromkeys(touched, node)
            if touched or node in sharding.divisions or not self._late.isdisjoint(node.all_input_nodes):
                self._late.add(node)
        self._steps: dict[Node | Exchange, Run | Exchange] = {}

    def in_order(self) -> list[Run | Exchange]:
        order = self._gathered_first()
        wanted = dict.fromkeys(each for node in order for each in self._reads[node].values() if not each.reader)
        following: dict[Node, list[Exchange]] = {}
        for each in (each for each in wanted if each.node in self._late):
            following.setdefault(each.node, []).append(each)
        waiting = deque(each for each in wanted if each.node not in self._late and not isinstance(each.wanted, int))
        room_bytes, borrowed = _BORROWED_SIZES * max((each.size_bytes for each in waiting), default=0), set[Exchange]()
        for node in (node for node in order if node not in self._steps):
            for each in self._reads[node].values():
                self._begin(each)
            borrowed.difference_update(self._reads[node].values())
            while waiting and waiting[0] in self._steps:
                waiting.popleft()
            for _ in range(_BORROWED_AT_ONCE if node in self._sharding.divisions and is_heavy(node) else 0):
                if not waiting or waiting[0].size_bytes + sum([each.size_bytes for each in borrowed]) > room_bytes:
                    break
                borrowed.add(waiting[0])
                self._begin(waiting.popleft())
            self._run(node)
            for each in following.get(node, ()):
                self._begin(each)
        return list(self._steps.values())

    def _exchanges(self, node: Node) -> dict[Node, Exchange]:
        division, home, reads = self._sharding.divisions.get(node), self._home_of(node), {}
        assert home is not None
        for operand in node.all_input_nodes:
            wanted, have = division.of(operand) if division else home, self._sharding.share_of(operand)
            is_there = wanted == (have or (0 if operand in self._sharding.gathered else self._home_of(operand)))
            # A joint op fetches its small operands itself, and a tuple is taken apart where it was made.
            is_fetched = isinstance(division, Joint) and wanted == WHOLE
            if is_there or (have is None and (is_fetched or "tensor" not in operand.meta)):
                continue
            wanted = home if is_fetched else wanted
            reader = node if base_of(operand) in self._written else None
            is_direct = not isinstance(wanted, Share | Window) or have is None
            is_direct |= isinstance(wanted, Window) and have == Share(wanted.dim)
            reads[operand] = Exchange(operand if is_direct else Exchange(operand, home, reader), wanted, reader)
        return reads

    def _gathered_first(self) -> list[Node]:
        """What all devices must read whole is made first: values and keys travel while the queries are computed."""
        order: dict[Node, None] = {}
        for node in self._nodes:
            reads = self._reads[node].values()
            if gathered := [each.node for each in reads if each.wanted == WHOLE and self._sharding.share_of(each.node)]:
                for last in reversed(gathered):
                    order.update(dict.fromkeys(self._leading_to([last], order)))
                order.update(dict.fromkeys(self._nodes[: self._position[node] + 1]))
        return list(order | dict.fromkeys(self._nodes))

    def _leading_to(self, last: Iterable[Node], done: Container[Any]) -> list[Node]:
        """``last`` and all that must run before them, less what is ``done``, in the model's order."""
        found, pending = set(), list(last)
        while pending:
            if (node := pending.pop()) in self._position and node not in done and node not in found:
                found.add(node)
                pending += self._after[node]
        return sorted(found, key=self._position.__getitem__)

    def _begin(self, exchange: Exchange) -> None:
        if exchange not in self._steps:
            for node in self._leading_to([exchange.node], self._steps):
                self._run(node)
            if isinstance(exchange.source, Exchange):
                self._begin(exchange.source)
            self._steps[exchange] = exchange

    def _run(self, node: Node) -> None:
        for each in self._reads[node].values():
            self._begin(each)
        self._steps[node] = Run(node, self._reads[node])
