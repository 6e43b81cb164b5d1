"""Rewrites a program into the one that a rank runs on its own shards of the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.fx import Graph, Node

from fxsplit.capture.program import Program, TensorInfo, copied, info, infos, op_name, origin
from fxsplit.errors import FxsplitError
from fxsplit.passes.division import call_of
from fxsplit.passes.placements import Extent, Share
from fxsplit.ranks.tensor_groups import Linear, TensorGroup, find_groups, sharded_dims

aten = torch.ops.aten


def shard(program: Program, dims: Mapping[str, int], mesh: DeviceMesh) -> tuple[Program, set[str]]:
    """The program for weights that are divided along ``dims``, and the names of its nodes that differ by rank."""
    if not dims:
        return program, set()
    program = copied(program)
    groups = find_groups(program, dims.__contains__)
    found = sharded_dims([group for group in groups if group.divide(mesh.size()) is not None])
    if name := next(
        (name for name in {**dims, **found} if name in program.tensors and found.get(name) != dims.get(name)), ""
    ):
        raise FxsplitError(
            f"This call needs all of {name} or of its results, which tp={mesh.size()} divides. "
            "Compile with example inputs like these, or leave that layer out of tensor_parallel=."
        )
    _Sharder(program.graph, mesh).rewrite(groups)
    return program, {node.name for group in groups for node in group.between}


class _Sharder:
    """Ops run on plain tensors. DTensor does the collectives, and only at the two ends of a group."""

    def __init__(self, graph: Graph, mesh: DeviceMesh) -> None:
        self._graph, rank = graph, mesh.get_local_rank()
        self._extent = Extent(rank, rank + 1, mesh.size())

        def sum_over_ranks(partial: torch.Tensor) -> torch.Tensor:
            return DTensor.from_local(partial.contiguous(), mesh, [Partial()]).full_tensor()

        def sum_gradient_over_ranks(whole: torch.Tensor) -> torch.Tensor:
            return DTensor.from_local(whole, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

        self._sum, self._sum_gradient = sum_over_ranks, sum_gradient_over_ranks

    def rewrite(self, groups: Sequence[TensorGroup]) -> None:
        # Rules go by whole shapes, and a weight may serve several groups, so tensors are narrowed last, and once.
        narrowed = {node: Share(dim) for group in groups for chain, dim in group.sharded() for node in chain}
        for divisions in [group.divide(self._extent.total) or {} for group in groups]:
            entered: dict[Node, Node] = {}
            for node, division in divisions.items():
                if isinstance(division.result, Share):
                    for operand in [each for each in node.all_input_nodes if each not in narrowed]:
                        self._enter(node, operand, division.shares.get(operand), entered)
                    node.target, node.args, node.kwargs = call_of(node, division)
                    narrowed[node] = division.result
        for group in groups:
            self._close(group.row)
        for node, share in narrowed.items():
            tensors = tuple(self._narrowed(each, share) for each in infos(node))
            node.meta.update({"tensor": tensors[0]} if "tensor" in node.meta else {"tensors": tensors})

    def _enter(self, node: Node, operand: Node, share: Share | None, entered: dict[Node, Node]) -> None:
        """``node`` reads a tensor that all ranks have whole, so its gradient is a partial sum, once for each group."""
        own = operand
        with self._graph.inserting_before(node):
            if info(operand).requires_grad:
                own = entered[operand] = entered.get(operand) or self._add(self._sum_gradient, (own,), info(own), node)
                own.meta["alias_of"] = operand
            if share is not None:
                cut = (own, share.dim, self._extent.start * share.inner, share.inner)
                own = self._add(aten.narrow.default, cut, self._narrowed(info(operand), share), node)
                own.meta["alias_of"] = cut[0]
        node.replace_input_with(operand, own)

    def _close(self, row: Linear) -> None:
        """The row's node goes on standing for its result, now the sum over ranks plus the bias."""
        node = row.node
        product = aten.mm.default if op_name(node) == "addmm" else node.target
        with self._graph.inserting_before(node):
            partial = self._add(product, (row.input, row.weight[-1]), info(node), node)
            if row.bias:
                total = self._add(self._sum, (partial,), info(node), node)
                node.target, node.args, node.kwargs = aten.add.Tensor, (total, row.bias[-1]), {}
            else:
                node.target, node.args, node.kwargs = self._sum, (partial,), {}
                node.meta["elementwise"] = True

    def _add(self, target: Any, args: tuple[Any, ...], tensor: TensorInfo, beside: Node) -> Node:
        node = self._graph.call_function(target, args)
        node.meta.update(tensor=tensor, origin=origin(beside), elementwise=target in (self._sum, self._sum_gradient))
        return node

    def _narrowed(self, tensor: TensorInfo, share: Share) -> TensorInfo:
        example, shape = share.shape(tensor.example, self._extent), list(tensor.shape)
        size = shape[share.dim]
        shape[share.dim] = example[share.dim] if isinstance(size, int) else size / self._extent.total
        return replace(tensor, shape=tuple(shape), example=tuple(example))
