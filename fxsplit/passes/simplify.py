"""Rewrites a program with fewer ops, since on a fast GPU a step takes as long as the host needs to issue them.

Each rule gives the same values, up to the order in which sums are rounded. None reorders a read and a write, and none
makes a result share memory that it did not share before.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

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
    redirect,
    views_to_base,
    writes,
)
from fxsplit.passes.division import RESHAPES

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
        self._program, self._graph = program, program.graph
        #: The ops that write to each tensor, through any view.
        self._writers: dict[Node, list[Node]] = defaultdict(list)
        for node in program.ops:
            for target in writes(node):
                self._writers[base_of(target)].append(node)
        kept = [*program.output.all_input_nodes, *program.cache_bytes]
        self._returned = {each for node in kept for each in views_to_base(node)}
        #: For each distinct view or cast: its node, its position, and how many nodes it stands for.
        self._seen: dict[Hashable, tuple[Node, int, int]] = {}

    def run(self) -> None:
        for blank in [node for node in self._writers if node.target is aten.empty.memory_format]:
            self._concatenate(blank, self._writers[blank])
        for position, node in enumerate(self._program.ops):
            if self._is_private(node) and (same := self._unchanged_operand(node) or self._earlier(node, position)):
                redirect(node, same)
                self._graph.erase_node(node)
        for softmax in self._graph.find_nodes(op="call_function", target=aten.softmax.int):
            if (shift := _shift_before(softmax)) and self._is_private(shift[-1]):
                softmax.replace_input_with(shift[-1], shift[-1].all_input_nodes[0])
                self._erase(shift)
        for root in self._graph.find_nodes(op="call_function", target=aten.rsqrt.default):
            *inner, last = _rms_norm_around(root) or [root]
            if inner and all(map(self._is_private, inner)) and last not in self._writers:
                eps = arguments(root.all_input_nodes[0])["other"]
                last.target, last.kwargs = aten.rms_norm.default, {}
                last.args = inner[0].args[0], [info(last).shape[-1]], None, float(eps)
                self._erase(inner)

    def _concatenate(self, blank: Node, copies: Sequence[Node]) -> None:
        """Make a ``cat`` of an empty tensor that is filled slice by slice. That can run on micro-batches."""
        # Under a dispatch mode, torch may detach a factory's result before it returns that.
        user, *others = blank.users
        target = user if user.target is aten.detach.default and not others else blank
        if (dim := _filled_dimension(target, copies)) is None:
            return
        slices, sources = ([each.all_input_nodes[at] for each in copies] for at in (0, 1))
        if any(base_of(each) in self._writers for each in sources):
            return
        copies[-1].append(target)
        target.target, target.args, target.kwargs = aten.cat.default, (sources, dim), {}
        tensor = dataclasses.replace(info(target), requires_grad=any(info(each).requires_grad for each in sources))
        target.meta.update(tensor=tensor, origin=origin(copies[-1]), alias_of=None)
        self._erase([*{blank} - {target}, *slices, *copies])
        del self._writers[blank]

    def _is_private(self, node: Node) -> bool:
        """Whether it is an op with one result that the caller never sees, and nothing writes to it or its operands."""
        if node.op != "call_function" or "tensor" not in node.meta or node in self._returned:
            return False
        return self._writers.keys().isdisjoint(map(base_of, (node, *node.all_input_nodes)))

    def _unchanged_operand(self, node: Node) -> Node | None:
        """The operand of an op that does nothing, such as a reshape to the same shape or a product with 1."""
        operand = node.args[0] if node.args else None
        if not isinstance(operand, Node) or "tensor" not in operand.meta or _form(node) != _form(operand):
            return None
        if op_name(node) in _VIEWS:
            return operand
        # A product is a copy, which is needless only if nobody can change the operand before backward.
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

    def _erase(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            self._graph.erase_node(node)


def _filled_dimension(target: Node, copies: Sequence[Node]) -> int | None:
    """The dimension whose slices ``copies`` fill, from its start to its end, before anything reads ``target``."""
    dims, end = set(), 0
    for copy in copies:
        if copy.target is not aten.copy_.default or len(copy.all_input_nodes) != 2 or copy.users:
            return None
        part, source = copy.all_input_nodes
        if _operand_of(part, aten.slice.Tensor) is not target or origin(copy).checkpoint != origin(target).checkpoint:
            return None
        named = arguments(part)
        is_alike = (info(part).shape, info(part).dtype) == (info(source).shape, info(source).dtype)
        if (named["start"] or 0) != end or named["step"] != 1 or not is_alike:
            return None
        dims.add(dim := named["dim"] % len(info(target).shape))
        end += info(source).shape[dim]
    is_unread = sum(user < copies[-1] for user in target.users) == len(copies)
    # The result of `cat` is contiguous, unless all its operands are channels-last.
    sources = (info(copy.all_input_nodes[1]) for copy in copies)
    is_contiguous = info(target).is_row_major and any(each.stride[-1] == 1 < each.example[-1] for each in sources)
    return dim if dims == {dim} and end == info(target).shape[dim] and is_unread and is_contiguous else None


def _shift_before(softmax: Node) -> list[Node]:
    """The ops of ``x - x.max(-1, keepdim=True)``, if they only feed ``softmax``, which needs no such shift."""
    (shifted,) = softmax.all_input_nodes
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or len(shifted.all_input_nodes) != 2:
        return []
    scores, largest = shifted.all_input_nodes
    nodes = [*(largest.all_input_nodes if largest.target is operator.getitem else ()), largest, shifted]
    shape = info(shifted).shape
    is_largest = nodes[0].target in (aten.max.dim, aten.amax.default) and nodes[0].all_input_nodes == [scores]
    is_by_row = arguments(softmax)["dim"] in (-1, len(shape) - 1) and info(largest).shape == (*shape[:-1], 1)
    is_alone = all(len(node.users) == 1 for node in nodes) and info(largest).dtype.is_floating_point
    return nodes if is_largest and is_by_row and is_alone and _form(shifted) == _form(scores) else []


def _rms_norm_around(root: Node) -> list[Node]:
    """The ops of ``x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)``, if nothing else reads the steps between."""
    shifted = _operand_of(root, aten.rsqrt.default)
    mean = _operand_of(shifted, aten.add.Tensor)
    square = _operand_of(mean, aten.mean.dim)
    x = _operand_of(square, aten.pow.Tensor_Scalar)
    if x is None or shifted is None or mean is None or square is None:
        return []
    (product,), rank = root.users, len(info(x).shape)
    is_norm = (
        isinstance(shifted.args[1], int | float)
        and product.target is aten.mul.Tensor
        and set(product.args) == {x, root}
        and square.args[1] == 2
        and list(arguments(mean)["dim"] or ()) in ([-1], [rank - 1])
        and len(info(mean).shape) == rank > 0
        and arguments(shifted)["alpha"] == 1
        and info(x).dtype == info(mean).dtype in (torch.float32, torch.float64)
        and info(x).is_row_major  # As the result of `rms_norm` is.
    )
    nodes = [square, mean, shifted, root, product]
    # `rms_norm` computes half precision in float32 by itself, so it can replace the casts there and back too.
    narrow, user = _operand_of(x, aten.to.dtype, users=2), next(iter(product.users), None)
    if narrow and user and user.target is aten.to.dtype and len(product.users) == 1:
        is_half = info(narrow).dtype == info(user).dtype in (torch.float16, torch.bfloat16)
        nodes = [x, *nodes, user] if is_half and info(x).dtype == torch.float32 and info(user).is_row_major else nodes
    return nodes if is_norm and len({origin(node).checkpoint for node in nodes}) == 1 else []


def _operand_of(node: Node | None, op: Any, users: int = 1) -> Node | None:
    """The first operand of ``node``, if that is a call of ``op`` and has so many users."""
    if node is None or node.target is not op or len(node.users) != users:
        return None
    return node.args[0] if isinstance(node.args[0], Node) else None


def _form(node: Node) -> tuple[Any, ...]:
    """What another tensor must have in common with the node's to stand in for it."""
    return info(node).shape, info(node).dtype, info(node).significant_strides, info(node).requires_grad
