"""Rewrites a program into the one that a rank runs on its own shards of the weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.fx import Graph, Node, map_arg

from fxsplit.capture.program import Program, TensorInfo, alias_of, info, infos, origin, writes
from fxsplit.errors import FxsplitError
from fxsplit.passes.samples import Division, Layout, call_of
from fxsplit.ranks.tensor_groups import Group, Linear, find_groups, sharded_dims

aten = torch.ops.aten


def shard(program: Program, dims: Mapping[str, int], mesh: DeviceMesh) -> tuple[Program, set[str]]:
    """The program for weights that are divided along ``dims``, and the names of its nodes that differ by rank."""
    if not dims:
        return program, set()
    program = _copied(program)
    groups = find_groups(program, dims.__contains__)
    found = sharded_dims([group for group in groups if group.divide(mesh.size()) is not None])
    if name := next(
        (name for name in {**dims, **found} if name in program.tensors and found.get(name) != dims.get(name)), ""
    ):
        raise FxsplitError(
            f"This call needs all of {name} or of its results, which tp={mesh.size()} divides. "
            "Compile with example inputs like these, or leave that layer out of tensor_parallel=."
        )
    _Rewriter(program.graph, mesh).rewrite(groups)
    return program, {node.name for group in groups for node in group.between}


def _copied(program: Program) -> Program:
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(program.graph, copies))
    for node in graph.nodes:
        node.meta["alias_of"], node.meta["writes"] = map_arg((alias_of(node), writes(node)), copies.__getitem__)
    return replace(program, graph=graph, cache_bytes={})


class _Rewriter:
    """Ops run on plain tensors. DTensor does the collectives, and only at the two ends of a group."""

    def __init__(self, graph: Graph, mesh: DeviceMesh) -> None:
        self._graph, self._parts, self._rank = graph, mesh.size(), mesh.get_local_rank()
        self._shared: dict[Node, Node] = {}

        def sum_over_ranks(partial: torch.Tensor) -> torch.Tensor:
            return DTensor.from_local(partial.contiguous(), mesh, [Partial()]).full_tensor()

        def sum_gradient_over_ranks(whole: torch.Tensor) -> torch.Tensor:
            return DTensor.from_local(whole, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

        self._sum, self._sum_gradient = sum_over_ranks, sum_gradient_over_ranks

    def rewrite(self, groups: Sequence[Group]) -> None:
        # A weight may serve several groups, and is narrowed once.
        for node, dim in {node: dim for group in groups for chain, dim in group.sharded() for node in chain}.items():
            self._narrow(node, dim)
        for group in groups:
            self._rewrite_group(group)
            self._close(group.row)

    def _rewrite_group(self, group: Group) -> None:
        divisions = group.divide(self._parts) or {}
        inside = {*group.between, *(column.node for column in group.columns)}
        self._shared = {}
        for column in group.columns:
            self._enter(column.node, column.input, None)
            self._narrow(column.node, len(info(column.node).shape) - 1)
        for node, division in divisions.items():
            for operand in [each for each in node.all_input_nodes if each not in inside]:
                self._enter(node, operand, division.operands.get(operand))
            self._free_of_width(node, division)

    def _enter(self, node: Node, operand: Node, layout: Layout | None) -> None:
        """``node`` reads a tensor that all ranks have whole, and gives it only a part of its gradient."""
        own = operand
        with self._graph.inserting_before(node):
            if info(operand).requires_grad:
                own = self._shared.get(operand) or self._add(self._sum_gradient, (operand,), info(operand), node)
                own.meta["alias_of"] = operand
                self._shared[operand] = own
            if layout is not None:
                cut = (own, layout.dim, self._rank * layout.inner, layout.inner)
                own = self._add(aten.narrow.default, cut, self._narrowed(info(operand), layout.dim), node)
                own.meta["alias_of"] = cut[0]
        node.replace_input_with(operand, own)

    def _free_of_width(self, node: Node, division: Division) -> None:
        node.target, node.args, node.kwargs = call_of(node, division)
        self._narrow(node, division.result.dim)

    def _close(self, row: Linear) -> None:
        """The row's node goes on standing for its result, now the sum over ranks plus the bias."""
        node = row.node
        product = (aten.linear.default, aten.mm.default)[row.output_dim]
        with self._graph.inserting_before(node):
            partial = self._add(product, (row.input, row.weight[-1]), info(node), node)
            if row.bias:
                total = self._add(self._sum, (partial,), info(node), node)
                node.target, node.args, node.kwargs = aten.add.Tensor, (total, row.bias[-1]), {}
            else:
                node.target, node.args, node.kwargs = self._sum, (partial,), {}
                node.meta["elementwise"] = True

    def _add(self, target: Callable[..., Any], args: tuple[Any, ...], tensor: TensorInfo, beside: Node) -> Node:
        node = self._graph.call_function(target, args)
        node.meta.update(tensor=tensor, origin=origin(beside), elementwise=target in (self._sum, self._sum_gradient))
        return node

    def _narrow(self, node: Node, dim: int) -> None:
        narrowed = tuple(self._narrowed(each, dim) for each in infos(node))
        node.meta.update({"tensor": narrowed[0]} if "tensor" in node.meta else {"tensors": narrowed})

    def _narrowed(self, tensor: TensorInfo, dim: int) -> TensorInfo:
        shape, example = list(tensor.shape), list(tensor.example)
        example[dim] //= self._parts
        size = shape[dim]
        shape[dim] = example[dim] if isinstance(size, int) else size / self._parts
        return replace(tensor, shape=tuple(shape), example=tuple(example))
