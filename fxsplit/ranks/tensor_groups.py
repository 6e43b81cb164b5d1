"""Finds the linear layers that tensor parallelism can divide with one all-reduce in each direction.

    x ─┬─ q ─┐                                 Each rank computes some of the results of the *columns*
       ├─ k ─┼─ attention ─ out ─ all-reduce   q, k and v, and all that follows from just those. The
       └─ v ─┘                                 *row*, out, then gives a partial sum.

The ranks are the axis of ``passes.placements``. The columns' results are shares, and the same rules that follow
micro-batches then give the placement of everything else, the weights included.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
from torch.fx import Node

from fxsplit.capture.program import Program, arguments, info, op_name, writes
from fxsplit.passes.dimensions import addend
from fxsplit.passes.division import divide_result, follow
from fxsplit.passes.placements import PARTIAL, Division, Placement, Share

#: The names of the input and the weight.
_LINEAR = {"linear": ("input", "weight"), "addmm": ("mat1", "mat2")}


@dataclass(frozen=True)
class Linear:
    """``weight`` and ``bias`` each lead from a parameter, through autocast's casts, to the operand."""

    node: Node
    input: Node
    weight: tuple[Node, ...]
    bias: tuple[Node, ...]

    @property
    def name(self) -> str:
        return str(self.weight[0].target)


@dataclass(frozen=True)
class TensorGroup:
    """``between`` are the ops on the paths from the columns to the row, in order."""

    columns: tuple[Linear, ...]
    between: tuple[Node, ...]
    row: Linear

    def __str__(self) -> str:
        return ", ".join(self.layers)

    @property
    def layers(self) -> list[str]:
        return [each.name.removesuffix(".weight") for each in (*self.columns, self.row)]

    @property
    def width(self) -> int:
        return math.gcd(*(info(column.node).example[-1] for column in self.columns))

    @cached_property
    def fewest_parts(self) -> int | None:
        return next((parts for parts in sympy.primefactors(self.width) if self.divide(parts)), None)

    def sharded(self) -> list[tuple[tuple[Node, ...], int]]:
        """Each weight and bias that is divided, with the dimension. The row's bias is added after the sum."""
        divisions = self.divide(self.fewest_parts or 1) or {}
        return [
            (chain, share.dim)
            for layer in (*self.columns, self.row)
            for chain in (layer.weight, layer.bias)
            if chain and (share := divisions[layer.node].shares.get(chain[-1]))
        ]

    def divide(self, parts: int) -> dict[Node, Division] | None:
        """How each of its ops runs on one of ``parts`` ranks; None if one cannot."""
        if self.width % parts:
            return None
        columns = {each.node: info(each.node).example for each in self.columns}
        divisions, placements = {}, dict[Node, Placement]()
        for node in (*columns, *self.between, self.row.node):
            if shape := columns.get(node):
                division = divide_result(node, Share(len(shape) - 1, inner=shape[-1] // parts))
            else:
                division = follow(node, placements)
            if division is None or (division.result == PARTIAL) != (node is self.row.node):
                return None
            # A rank cuts its share from an operand that all have whole, so the share must be one run of a fixed size.
            cut = ((info(each).shape, share) for each, share in division.shares.items() if each not in placements)
            if not all(share.outer == 1 and isinstance(sizes[share.dim], int) for sizes, share in cut):
                return None
            divisions[node], placements[node] = division, division.result
        return divisions

    def most_parts(self) -> int:
        """The width or, in attention, the number of heads."""
        return next((parts for parts in sympy.divisors(self.width)[:0:-1] if self.divide(parts) is not None), 1)


def find_groups(program: Program, chosen: Callable[[str], bool] = lambda _: True) -> list[TensorGroup]:
    """The groups made of layers whose weights are ``chosen``, by name. No layer is in two."""
    linears = {node: linear for node in program.ops if (linear := _linear(program, node))}
    free = {node for node, linear in linears.items() if chosen(linear.name)}
    groups = []
    for row in linears.values():
        group = _ending_in(row, linears, free) if row.node in free else None
        if group and group.fewest_parts:
            groups.append(group)
            free -= {each.node for each in (*group.columns, group.row)}
    while (kept := _with_own_weights(groups)) != groups:
        groups = kept
    return groups


def sharded_dims(groups: Sequence[TensorGroup]) -> dict[str, int]:
    return {str(chain[0].target): dim for group in groups for chain, dim in group.sharded()}


def _linear(program: Program, node: Node) -> Linear | None:
    if op_name(node) not in _LINEAR or not (named := arguments(node)):
        return None
    input_name, weight_name = _LINEAR[op_name(node)]
    weight, bias = _parameter(program, named[weight_name], 2), _parameter(program, addend(node), 1)
    has_plain_bias = info(bias[0]).example == info(node).example[-1:] if bias else addend(node) is None
    if weight and has_plain_bias and named.get("alpha", 1) == named.get("beta", 1) == 1:
        return Linear(node, named[input_name], weight, bias)
    return None


def _parameter(program: Program, operand: Any, rank: int) -> tuple[Node, ...]:
    if not isinstance(operand, Node) or len(info(operand).shape) != rank:
        return ()
    if operand.op == "call_function" and op_name(operand) in ("to", "_to_copy", "detach"):
        earlier = _parameter(program, operand.args[0], rank)
        return (*earlier, operand) if earlier else ()
    return (operand,) if program.is_parameter(operand) else ()


def _ending_in(row: Linear, linears: Mapping[Node, Linear], free: Collection[Node]) -> TensorGroup | None:
    """The nearest linear layers before ``row``, if nothing that they compute goes anywhere else."""
    before, pending = {row.input}, [row.input]
    while pending:
        if (node := pending.pop()) not in linears:
            pending += [operand for operand in node.all_input_nodes if operand not in before]
            before.update(node.all_input_nodes)
        elif node not in free:
            return None
    ordered = sorted(before)
    columns = [linears[node] for node in ordered if node in linears]
    inside, between = {column.node for column in columns}, []
    for node in ordered:
        if not inside.isdisjoint(node.all_input_nodes):
            between.append(node)
            inside.add(node)
    is_closed = all(user in inside or user is row.node for node in inside for user in node.users)
    if columns and is_closed and not any(node in linears or writes(node) for node in between):
        return TensorGroup(tuple(columns), tuple(between), row)
    return None


def _with_own_weights(groups: Sequence[TensorGroup]) -> list[TensorGroup]:
    """A weight that is divided for one use must be divided alike for all."""
    chains = [(chain, dim) for group in groups for chain, dim in group.sharded()]
    layers = {each.node for group in groups for each in (*group.columns, group.row)}
    known = layers | {node for chain, _ in chains for node in chain}
    dims = {(chain[0], dim) for chain, dim in chains}
    whole = {group.row.bias[0] for group in groups if group.row.bias}

    def is_own(chain: Sequence[Node], dim: int) -> bool:
        users = (user for node in chain for user in node.users)
        return (chain[0], 1 - dim) not in dims and chain[0] not in whole and known.issuperset(users)

    return [group for group in groups if all(is_own(*each) for each in group.sharded())]
