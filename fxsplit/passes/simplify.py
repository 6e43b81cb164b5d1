"""Rewrites a program with fewer ops, since on a fast GPU a step takes as long as the host needs to issue them.

Each rule gives the same values, up to the order in which sums are rounded. None reorders a read and a write, and none
makes a result share memory that it did not share before.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Hashable

import torch
from torch.fx import Node

from fxsplit.capture.program import (
    Program,
    alias_of,
    arguments,
    base_of,
    copied,
    info,
    op_name,
    origin,
    views_to_base,
    writes,
    written_bases,
)
from fxsplit.passes.division import RESHAPES
from fxsplit.passes.fills import Fill, find_fills
from fxsplit.passes.norms import find_rms_norms

aten = torch.ops.aten

#: Ops that do nothing if their result has their operand's shape.
_VIEWS = {"alias", "detach", "expand", "slice", *RESHAPES}
#: Equal casts are merged only this many ops apart, so that the first is not kept alive for long.
_CAST_WINDOW = 32
#: The gradients of merged casts are added in the lower precision, so only a few are, such as query, key and value.
_MOST_CASTS = 4


def simplified(program: Program) -> Program:
    """A simplified copy of ``program``."""
    _Simplifier(copy := copied(program)).run()
    return copy


class _Simplifier:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._written = written_bases(program.graph)
        kept = [*program.output.all_input_nodes, *program.cache_bytes]
        self._returned = {each for node in kept for each in views_to_base(node)}
        #: For each distinct view or cast: its node, its position, and how many nodes it stands for.
        self._seen: dict[Hashable, tuple[Node, int, int]] = {}

    def run(self) -> None:
        for fill in find_fills(self._program.graph):
            self._concatenate(fill)
        for position, node in enumerate(self._program.ops):
            if self._is_private(node) and (same := self._unchanged_operand(node) or self._earlier(node, position)):
                self._replace(node, same)
        for softmax in self._program.graph.find_nodes(op="call_function", target=aten.softmax.int):
            if (shift := _shift_before(softmax)) and self._is_private(shift[0]):
                softmax.replace_input_with(shift[0], shift[0].all_input_nodes[0])
                for node in shift:
                    self._program.graph.erase_node(node)
        for norm in find_rms_norms(self._program.graph):
            *inner, last = norm.nodes
            if all(map(self._is_private, inner)) and last not in self._written:
                last.target, last.kwargs = aten.rms_norm.default, {}
                last.args = inner[0].args[0], [info(last).shape[-1]], None, norm.eps
                for node in reversed(inner):
                    self._program.graph.erase_node(node)

    def _concatenate(self, fill: Fill) -> None:
        graph, target, blank = self._program.graph, fill.target, base_of(fill.target)
        writers = {node for node in self._program.ops if blank in map(base_of, writes(node))}
        if writers != set(fill.copies) or not self._written.isdisjoint(map(base_of, fill.sources)):
            return
        max(fill.copies).append(target)
        target.target, target.args, target.kwargs = aten.cat.default, (fill.sources, fill.dim), {}
        requires_grad = any(info(each).requires_grad for each in fill.sources)
        target.meta["tensor"] = dataclasses.replace(info(target), requires_grad=requires_grad)
        target.meta.update(origin=origin(max(fill.copies)), alias_of=None)
        for node in (*fill.copies, *(each.all_input_nodes[0] for each in fill.copies), *{blank} - {target}):
            graph.erase_node(node)
        self._written.remove(blank)

    def _is_private(self, node: Node) -> bool:
        """Whether it is an op with one result that the caller never sees, and nothing writes to it or its operands."""
        if node.op != "call_function" or "tensor" not in node.meta or node in self._returned:
            return False
        return self._written.isdisjoint(map(base_of, (node, *node.all_input_nodes)))

    def _unchanged_operand(self, node: Node) -> Node | None:
        """The operand of an op that does nothing, such as a reshape to the same shape or a product with 1."""
        operand = node.args[0] if node.args else None
        if not isinstance(operand, Node) or "tensor" not in operand.meta or not _is_alike(node, operand):
            return None
        if op_name(node) in _VIEWS:
            return operand
        # The other ops make a copy, which is needless only if nobody can change the operand before backward.
        if node.target is aten.clone.default and operand.op == "get_attr":
            return operand if operand.target in self._program.constants else None
        is_scaling = node.target in (aten.mul.Tensor, aten.div.Tensor) and type(node.args[1]) in (int, float)
        is_exact = is_scaling and node.args[1] == 1 and not info(node).dtype.is_complex
        return operand if is_exact and self._is_private(base_of(operand)) else None

    def _earlier(self, node: Node, position: int) -> Node | None:
        """An equal view or cast that has already been made. A reshape that had to copy is neither."""
        is_view = alias_of(node) is not None and getattr(node.target, "is_view", False)
        is_cast = alias_of(node) is None and node.target is aten.to.dtype
        if not (is_view or is_cast) or len(node.all_input_nodes) != 1:
            return None
        # The plan keeps the direct readers of a parameter on its device. Readers of a merged view would lose that.
        if self._program.is_parameter(base_of(node.all_input_nodes[0])):
            return None
        key = node.target, str((node.args, node.kwargs)), info(node).requires_grad, origin(node).checkpoint
        first, made_at, count = self._seen.get(key, (None, 0, 0))
        if first is None or (is_cast and (position - made_at > _CAST_WINDOW or count == _MOST_CASTS)):
            self._seen[key] = node, position, 1
            return None
        self._seen[key] = first, made_at, count + 1
        return first

    def _replace(self, node: Node, same: Node) -> None:
        for user in node.users:
            if alias_of(user) is node:
                user.meta["alias_of"] = same
        node.replace_all_uses_with(same)
        self._program.graph.erase_node(node)


def _shift_before(softmax: Node) -> list[Node]:
    """The ops of ``x - x.max(-1, keepdim=True)``, last first, if they only feed ``softmax``, which needs no shift."""
    (shifted,) = softmax.all_input_nodes
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or len(shifted.all_input_nodes) != 2:
        return []
    scores, largest = shifted.all_input_nodes
    nodes = [shifted, largest, *(largest.all_input_nodes if largest.target is operator.getitem else ())]
    shape = info(shifted).shape
    is_largest = nodes[-1].target in (aten.max.dim, aten.amax.default) and nodes[-1].all_input_nodes == [scores]
    is_by_row = arguments(softmax)["dim"] in (-1, len(shape) - 1) and info(largest).shape == (*shape[:-1], 1)
    is_alone = all(len(node.users) == 1 for node in nodes) and info(largest).dtype.is_floating_point
    return nodes if is_largest and is_by_row and is_alone and _is_alike(shifted, scores) else []


def _is_alike(a: Node, b: Node) -> bool:
    form = operator.attrgetter("shape", "significant_strides", "dtype", "requires_grad")
    return form(info(a)) == form(info(b))
