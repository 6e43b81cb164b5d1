"""Finds the linear layers that tensor parallelism can divide with one all-reduce in each direction.

    x ─┬─ q ─┐                                 Each rank computes some of the results of the *columns*
       ├─ k ─┼─ attention ─ out ─ all-reduce   q, k and v, and all that follows from just those. The
       └─ v ─┘                                 *row*, out, then gives a partial sum.

The proof that the ops in between keep those parts apart is the one that keeps micro-batches apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch.fx import Node

from fxsplit.capture.program import Program, arguments, info, op_name, writes
from fxsplit.passes.samples import Division, Layout, divide
from fxsplit.ranks.mesh import divisors

#: The names of the input, the weight and the bias, and the dimension of the weight that counts results.
_LINEAR = {"linear": ("input", "weight", "bias", 0), "addmm": ("mat1", "mat2", "self", 1)}


@dataclass(frozen=True)
class Linear:
    """``weight`` and ``bias`` each lead from a parameter, through autocast's casts, to the operand."""

    node: Node
    input: Node
    weight: tuple[Node, ...]
    bias: tuple[Node, ...]
    output_dim: int

    @property
    def name(self) -> str:
        return str(self.weight[0].target)

    @property
    def width(self) -> int:
        return info(self.node).example[-1]


@dataclass(frozen=True)
class Group:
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
        return math.gcd(*(column.width for column in self.columns))

    def sharded(self) -> list[tuple[tuple[Node, ...], int]]:
        """Each weight and bias that is divided, with the dimension. The row's bias is added after the sum."""
        weights = [(column.weight, column.output_dim) for column in self.columns]
        biases = [(column.bias, 0) for column in self.columns if column.bias]
        return [*weights, *biases, (self.row.weight, 1 - self.row.output_dim)]

    def divide(self, parts: int) -> dict[Node, Division] | None:
        """How each op in between runs on one of ``parts``; None if one cannot."""
        if self.width % parts:
            return None
        layouts = {column.node: _last_dim(column.node, parts) for column in self.columns}
        divisions = {}
        for node in self.between:
            if (division := _divide(node, layouts, parts)) is None:
                return None
            divisions[node], layouts[node] = division, division.result
        return divisions if layouts[self.row.input] == _last_dim(self.row.input, parts) else None

    def most_parts(self) -> int:
        """The width or, in attention, the number of heads."""
        return next((parts for parts in divisors(self.width)[:0:-1] if self.divide(parts) is not None), 1)


def find_groups(program: Program, chosen: Callable[[str], bool] = lambda _: True) -> list[Group]:
    """The groups made of layers whose weights are ``chosen``, by name. No layer is in two."""
    linears = {node: linear for node in program.ops if (linear := _linear(program, node))}
    position = {node: index for index, node in enumerate(program.graph.nodes)}
    free = {node for node, linear in linears.items() if chosen(linear.name)}
    groups = []
    for row in linears.values():
        group = _ending_in(row, linears, free, position) if row.node in free else None
        if group and any(group.divide(parts) is not None for parts in sympy.primefactors(group.width)):
            groups.append(group)
            free -= {each.node for each in (*group.columns, group.row)}
    while (kept := _with_own_weights(groups)) != groups:
        groups = kept
    return groups


def sharded_dims(groups: Sequence[Group]) -> dict[str, int]:
    return {str(chain[0].target): dim for group in groups for chain, dim in group.sharded()}


def _linear(program: Program, node: Node) -> Linear | None:
    if op_name(node) not in _LINEAR or not (named := arguments(node)):
        return None
    input_name, weight_name, bias_name, output_dim = _LINEAR[op_name(node)]
    weight, bias = _parameter(program, named[weight_name], 2), _parameter(program, named[bias_name], 1)
    has_plain_bias = info(bias[0]).example == info(node).example[-1:] if bias else named[bias_name] is None
    if weight and has_plain_bias and named.get("alpha", 1) == named.get("beta", 1) == 1:
        return Linear(node, named[input_name], weight, bias, output_dim)
    return None


def _parameter(program: Program, operand: Any, rank: int) -> tuple[Node, ...]:
    if not isinstance(operand, Node) or len(info(operand).shape) != rank:
        return ()
    if operand.op == "call_function" and op_name(operand) in ("to", "_to_copy", "detach"):
        earlier = _parameter(program, operand.args[0], rank)
        return (*earlier, operand) if earlier else ()
    return (operand,) if program.is_parameter(operand) else ()


def _ending_in(
    row: Linear, linears: Mapping[Node, Linear], free: Collection[Node], position: Mapping[Node, int]
) -> Group | None:
    """The nearest linear layers before ``row``, if nothing that they compute goes anywhere else."""
    before, pending = {row.input}, [row.input]
    while pending:
        if (node := pending.pop()) not in linears:
            pending += [operand for operand in node.all_input_nodes if operand not in before]
            before.update(node.all_input_nodes)
        elif node not in free:
            return None
    ordered = sorted(before, key=position.__getitem__)
    columns = [linears[node] for node in ordered if node in linears]
    inside, between = {column.node for column in columns}, []
    for node in ordered:
        if not inside.isdisjoint(node.all_input_nodes):
            between.append(node)
            inside.add(node)
    is_closed = all(user in inside or user is row.node for node in inside for user in node.users)
    if columns and is_closed and not any(node in linears or writes(node) for node in between):
        return Group(tuple(columns), tuple(between), row)
    return None


def _with_own_weights(groups: Sequence[Group]) -> list[Group]:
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


def _last_dim(node: Node, parts: int) -> Layout:
    return Layout(len(info(node).shape) - 1, inner=info(node).example[-1] // parts)


def _divide(node: Node, layouts: Mapping[Node, Layout], parts: int) -> Division | None:
    divided = [operand for operand in node.all_input_nodes if operand in layouts]
    division = _grouped_heads(node, parts) or divide(node, divided[0], layouts[divided[0]])
    if division is None or any(division.operands.get(each) != layouts[each] for each in divided):
        return None
    # An operand that every rank has whole is cut to the rank's own part, which must be one run.
    is_cut_easily = all(
        each in layouts or (layout.outer == 1 and isinstance(info(each).shape[layout.dim], int))
        for each, layout in division.operands.items()
    )
    return division if is_cut_easily else None


def _grouped_heads(node: Node, parts: int) -> Division | None:
    """Attention with fewer heads of keys than of queries: each part of the queries uses one part of the keys."""
    named = arguments(node)
    if op_name(node) != "scaled_dot_product_attention" or not named.get("enable_gqa"):
        return None
    heads = {each: info(each).example[-3] for each in node.all_input_nodes if len(info(each).shape) >= 3}
    operands = {
        each: Layout(len(info(each).shape) - 3, inner=count // parts) for each, count in heads.items() if count > 1
    }
    if named["query"] not in operands or any(heads[each] % parts for each in operands):
        return None
    return Division(operands, operands[named["query"]])
