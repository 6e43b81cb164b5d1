"""Finds expert layers, which sort tokens by expert, multiply each group by its own weights, and put them back.

Each of those ops mixes tokens, but together they do not: a token's result depends on nothing but itself and its
expert. So the layer runs on a micro-batch as it is, provided that nothing in sorted order leaves it.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fxsplit.capture.program import Program, alias_of, arguments, info, op_name, rank_of, writes
from fxsplit.passes.division import FACTORIES, follow, quotient
from fxsplit.passes.placements import PARTIAL, WHOLE, Division, Placement, Share

_BY_ROW = Share(0)


class _Role(enum.Enum):
    """What a tensor is to the sort. A *choice* is one token's choice of one expert."""

    SORT = enum.auto()  # the op itself
    EXPERTS = enum.auto()  # each choice's expert, in sorted order
    ORDER = enum.auto()  # for each sorted row, its choice
    TOKENS = enum.auto()  # for each sorted row, its token
    INVERSE = enum.auto()  # for each choice, its sorted row
    ROWS = enum.auto()  # a value for each choice, in sorted order
    COUNTS = enum.auto()  # how many chose each expert
    OFFSETS = enum.auto()  # where each expert's rows end


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """The ops from a sort of tokens by expert to where they are back in their own order.

    Attributes:
        choices: What is sorted: the chosen experts, ``per_token`` of them for each token.
        nodes: Its ops, in the model's order.
        unsorted: The tensors in the model's own order that it reads and makes. Each has a row for each choice or token.
        placements: Those of its other tensors. A share is of the sorted rows, and counts are partial sums.
    """

    choices: Node
    per_token: int
    nodes: tuple[Node, ...]
    unsorted: frozenset[Node]
    placements: Mapping[Node, Placement]

    def divisions(self, placements: Mapping[Node, Placement]) -> dict[Node, Division]:
        """How its ops run on a micro-batch; empty unless the micro-batches divide ``choices`` by whole tokens."""
        share = placements.get(self.choices)
        if not isinstance(share, Share) or (inner := quotient(share.inner, self.per_token)) is None:
            return {}
        count, by_token = info(self.choices).shape[0], replace(share, inner=inner)
        own = {
            node: replace(each, inner=each.inner * share.outer * share.inner) if isinstance(each, Share) else each
            for node, each in self.placements.items()
        } | {node: share if info(node).shape[0] == count else by_token for node in self.unsorted}
        return {
            node: Division({each: own[each] for each in node.all_input_nodes if each in own}, own.get(node, WHOLE))
            for node in self.nodes
        }


def find_experts(program: Program) -> list[ExpertLayer]:
    sorts = (node for node in program.ops if op_name(node) in ("sort", "argsort") and rank_of(node) == 1)
    return [layer for sort in sorts if not arguments(sort)["descending"] and (layer := _Follower(sort).follow())]


def is_grouped_product(node: Node) -> bool:
    """torch's op, or a library's stand-in for it, which takes rows, weights and offsets too."""
    return "grouped_mm" in op_name(node) and len(node.all_input_nodes) == 3


class _Follower:
    """Follows the results of one sort through the graph, until all are back in the tokens' order."""

    def __init__(self, sort: Node) -> None:
        self._choices = sort.all_input_nodes[0]
        self._count = info(self._choices).shape[0]
        self._per_token = 1
        self._roles = {sort: _Role.SORT if op_name(sort) == "sort" else _Role.ORDER}
        self._placements: dict[Node, Placement] = {sort: _BY_ROW}
        self._unsorted = {self._choices}
        self._nodes = {sort}

    def follow(self) -> ExpertLayer | None:
        self._count_unsorted(self._choices)
        while waiting := {user for node in self._roles for user in node.users} - self._nodes:
            node = min(waiting)
            if writes(node) or not self._add(node):
                return None
            self._nodes.add(node)
        helpers = self._nodes - self._roles.keys() - self._unsorted
        if not any(map(is_grouped_product, self._nodes)) or any(set(each.users) - self._nodes for each in helpers):
            return None
        nodes = tuple(sorted(self._nodes))
        return ExpertLayer(self._choices, self._per_token, nodes, frozenset(self._unsorted), self._placements)

    def _count_unsorted(self, choices: Node) -> None:
        """Take in the ops that count each expert's rows from ``choices`` itself, and not from its sorted copy."""
        for user in choices.users:
            if _is_count(user):
                self._nodes.add(user)
                self._unsorted.add(choices)
                self._is(user, _Role.COUNTS, PARTIAL)
            elif _is_cast(user):
                self._count_unsorted(user)

    def _add(self, node: Node) -> bool:
        """Take in a user of the layer's tensors, if it is known to keep tokens apart."""
        name, named = op_name(node), arguments(node)
        role = self._roles.get(node.all_input_nodes[0])
        if node.target is operator.getitem and role is _Role.SORT:
            return self._is(node, _Role.ORDER if node.args[1] else _Role.EXPERTS)
        if role is _Role.ORDER and (name == "floor_divide" or named.get("rounding_mode") in ("floor", "trunc")):
            is_first = self._per_token in (1, named["other"]) and isinstance(named["other"], int) and named["other"] > 0
            self._per_token = named["other"]
            return is_first and self._is(node, _Role.TOKENS)
        if role is _Role.ORDER and name == "argsort" and not named["descending"]:
            return self._is(node, _Role.INVERSE)
        if role is _Role.EXPERTS and _is_count(node):
            return self._is(node, _Role.COUNTS, PARTIAL)
        if role is _Role.COUNTS and name == "cumsum":
            return self._is(node, _Role.OFFSETS, PARTIAL)
        if role in (_Role.EXPERTS, _Role.COUNTS, _Role.OFFSETS) and _is_cast(node):
            return self._is(node, role, self._placements[node.all_input_nodes[0]])
        if is_grouped_product(node):
            return self._add_product(node, *node.all_input_nodes)
        return self._add_indexing(node, name, named) or self._add_rowwise(node)

    def _add_product(self, node: Node, rows: Node, weights: Node, *others: Node) -> bool:
        roles = [self._roles.get(each) for each in (rows, weights, *others)]
        if roles != [_Role.ROWS, None, _Role.OFFSETS] or self._placements[rows] != _BY_ROW:
            return False
        # If the layer takes in the weights' transpose, the micro-batches' gradients add up in the parameter itself.
        if alias_of(weights) is not None and weights.all_input_nodes[0].op == "get_attr" and len(weights.users) == 1:
            self._nodes.add(weights)
        return (rank_of(rows), rank_of(weights)) == (2, 3) and self._is(node, _Role.ROWS)

    def _add_indexing(self, node: Node, name: str, named: dict[str, Any]) -> bool:
        """Taking rows into sorted order, and putting them back."""
        (index, *more), tensor = named.get("indices") or [named.get("index")], named.get("self")
        role = self._roles.get(index)
        source: Any = named.get("source", named.get("values"))
        if more or named.get("dim", 0) != 0 or tensor is None:
            return False
        rows = self._count if role is not _Role.TOKENS else quotient(self._count, self._per_token)
        if name in ("index", "index_select") and role is _Role.INVERSE and self._is_rows(tensor):
            self._unsorted.add(node)
            return True
        if role not in (_Role.ORDER, _Role.TOKENS) or tensor in self._roles or info(tensor).shape[0] != rows:
            return False
        if name in ("index", "index_select"):
            self._unsorted.add(tensor)
            return self._is(node, _Role.EXPERTS if tensor is self._choices else _Role.ROWS)
        adds = name == "index_add" or named.get("accumulate")
        if name not in ("index_put", "index_copy", "index_add") or (role is _Role.TOKENS and not adds):
            return False
        if self._is_rows(source) and rank_of(source) == rank_of(node):
            made = _made_afresh(tensor, FACTORIES - {"arange"})
            self._unsorted.update([node, tensor, *made])
            self._nodes.update(made)
            return True
        blank, positions = _made_afresh(tensor, FACTORIES), _made_afresh(source, {"arange"})
        if adds or not (blank and positions) or rank_of(node) != 1 or info(source).shape != (self._count,):
            return False
        self._nodes.update([*blank, *positions])
        self._placements |= dict.fromkeys([*blank, *positions], _BY_ROW)
        return len(positions[-1].args) == 1 and self._is(node, _Role.INVERSE)

    def _add_rowwise(self, node: Node) -> bool:
        inside = [each for each in node.all_input_nodes if each in self._roles]
        if any(self._roles[each] not in (_Role.ROWS, _Role.EXPERTS) for each in inside):
            return False
        division = follow(node, {each: self._placements[each] for each in inside})
        if not division or division.operands.keys() != set(inside) or not isinstance(division.result, Share):
            return False
        return self._is(node, _Role.ROWS, division.result)

    def _is(self, node: Node, role: _Role, placement: Placement = _BY_ROW) -> bool:
        """Give ``node`` its role, and report success."""
        self._roles[node], self._placements[node] = role, placement
        return True

    def _is_rows(self, node: Any) -> bool:
        return self._roles.get(node) is _Role.ROWS and self._placements[node] == _BY_ROW


def _is_cast(node: Node) -> bool:
    return op_name(node) in ("to", "_to_copy") and info(node).dtype.itemsize >= 4


def _is_count(node: Node) -> bool:
    """Without a range, ``histc`` would take its bins from the values."""
    return op_name(node) == "histc" and arguments(node)["min"] <= 0 < arguments(node)["max"]


def _made_afresh(node: Node, factories: set[str]) -> list[Node]:
    """The ops that make ``node`` from nothing, for one user. Inside the layer they make a micro-batch of it."""
    made = [node, *node.all_input_nodes] if op_name(node) == "detach" else [node]
    return made if op_name(made[-1]) in factories and all(len(each.users) == 1 for each in made) else []
