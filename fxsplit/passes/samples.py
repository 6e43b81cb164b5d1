"""Proves, one op at a time, that running it on parts of the batch gives the parts of its result."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.program import Size, arguments, info, infos, op_name, operands_of
from fxsplit.passes.dimensions import dimension_of_part, label

aten = torch.ops.aten

#: In a formula for a size: the number of samples or tokens in the micro-batch that is running, and in those before it.
PART, START = sympy.symbols("part start", integer=True, nonnegative=True)
#: Ops that make a tensor from a size, which is their first argument.
FACTORIES = {"empty", "zeros", "arange"}

_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}


@dataclass(frozen=True)
class Layout:
    """Where the samples are in a tensor: dimension ``dim`` has size ``outer * samples * inner``."""

    dim: int
    outer: Size = 1
    inner: Size = 1


#: For a tensor that each micro-batch makes at full size, such as an expert layer's counts. It cannot leave its stage.
FULL_SIZE = Layout(-1)


@dataclass(frozen=True)
class Carry:
    """An operand of which ``node`` also reads the earlier micro-batches, such as attention's keys.

    Attributes:
        dim: Where the operand's tokens are.
        padded: Whether the node reads it at full length, and ignores the tokens that are yet to come.
        repeats: How many neighbours along dimension 1 are copies of each other, so that only one is kept.
    """

    node: Node
    operand: Node
    dim: int
    padded: bool = False
    repeats: int = 1

    @property
    def size_bytes(self) -> int:
        return info(self.operand).size_bytes // self.repeats


@dataclass(frozen=True)
class Division:
    """How to run a node on a micro-batch. Operands that have no layout are read whole."""

    operands: Mapping[Node, Layout]
    result: Layout
    carried: tuple[Carry, ...] = ()

    @property
    def is_fused_attention(self) -> bool:
        return any(not each.padded for each in self.carried)


def divide(node: Node, operand: Node, layout: Layout) -> Division | None:
    """How ``node`` keeps apart the samples of ``operand``; None if it mixes them, or if that is not known."""
    if node.target is operator.getitem:
        return Division({operand: layout}, replace(layout, dim=dimension_of_part(node, layout.dim)))
    # A reshape could not work out a micro-batch's size from no elements.
    if not infos(node) or (_is_reshape(node) and 0 in infos(node)[0].example):
        return None
    if _is_reshape(node):
        result = _reshaped(info(operand).shape, layout, info(node).shape)
        return Division({operand: layout}, result) if result else None
    if _joins_only_empty(node, operand, layout):
        return Division({operand: layout}, layout)
    if repeats := _repeats_in_place(node, layout):
        return Division({operand: layout}, replace(layout, inner=layout.inner * repeats))
    if tiles := _tiles(node, layout):
        return Division({operand: layout}, replace(layout, outer=tiles * layout.outer))
    labelled = label(node)
    dim = next((labels[layout.dim] for each, labels in labelled if each is operand), None)
    size = info(operand).shape[layout.dim]
    if dim is None or infos(node)[0].shape[dim] != size:
        return None

    # One node can be several operands, as in `x @ x`, and each use must divide it the same way.
    uses: dict[Node, set[Layout | None]] = {}
    for each, labels in labelled:
        dims = [own for own, becomes in enumerate(labels) if becomes == dim and info(each).shape[own] != 1]
        if len(dims) > 1 or any(info(each).shape[own] != size for own in dims):
            return None
        uses.setdefault(each, set()).add(replace(layout, dim=dims[0]) if dims else None)
    if any(len(layouts) > 1 for layouts in uses.values()) or _has_unlabelled_use(node, [each for each, _ in labelled]):
        return None
    operands = {each: chosen for each, (chosen,) in uses.items() if chosen is not None}
    return Division(operands, replace(layout, dim=dim)) if operands.get(operand) == layout else None


def call_of(node: Node, division: Division | None) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The node's target and arguments, freed of the batch size if it has a division."""
    layout = division.result if division else None
    if layout and op_name(node) in FACTORIES:
        rows = layout.outer * PART * layout.inner
        shape = [rows if dim == layout.dim else size for dim, size in enumerate(info(node).shape)]
        return node.target, (rows if op_name(node) == "arange" else shape,), dict(node.kwargs)
    if layout and (_is_reshape(node) or op_name(node) in ("expand", "broadcast_to")):
        shape = [-1 if dim == layout.dim else size for dim, size in enumerate(info(node).shape)]
        return aten.reshape.default if _is_reshape(node) else aten.expand.default, (node.args[0], shape), {}
    # Another device's kernel, or a copy, may lay a tensor out otherwise. Where a view is possible, reshape makes one.
    return aten.reshape.default if node.target is aten.view.default else node.target, node.args, dict(node.kwargs)


def _is_reshape(node: Node) -> bool:
    if op_name(node) == "slice":
        return info(node).shape == info(node.all_input_nodes[0]).shape
    return op_name(node) in _RESHAPES and node.target is not aten.view.dtype


def _joins_only_empty(node: Node, operand: Node, layout: Layout) -> bool:
    """Whether the node joins ``operand`` to nothing, as the first update of a KV cache does."""
    if op_name(node) != "cat":
        return False
    shapes = [info(each).shape for each in operands_of(node) if each is not operand]
    along = arguments(node)["dim"] % len(info(node).shape) == layout.dim
    return len(shapes) == len(operands_of(node)) - 1 and all(
        shape == (0,) or (along and shape[layout.dim] == 0) for shape in shapes
    )


def _repeats_in_place(node: Node, layout: Layout) -> int:
    """How many times the node repeats each sample next to itself; 0 if it does something else."""
    named = arguments(node) if node.target is aten.repeat_interleave.self_int else {}
    is_along = named.get("dim") is not None and named["dim"] % len(info(node).shape) == layout.dim
    return named["repeats"] if is_along and isinstance(named["repeats"], int) and not named["output_size"] else 0


def _tiles(node: Node, layout: Layout) -> int:
    """How many times the node repeats all the samples, one run after another; 0 if it does something else."""
    if node.target is not aten.repeat.default or len(info(node).shape) != len(info(node.all_input_nodes[0]).shape):
        return 0
    repeats = arguments(node)["repeats"]
    return repeats[layout.dim] if all(isinstance(each, int) for each in repeats) else 0


def _has_unlabelled_use(node: Node, labelled: list[Node]) -> bool:
    """Whether a labelled operand is also passed where the op reads it whole, as in ``linear(x, x)``."""
    passed = operands_of(node)
    return any(passed.count(each) > labelled.count(each) for each in labelled)


def _reshaped(before: Sequence[Size], layout: Layout, after: Sequence[Size]) -> Layout | None:
    """A reshape keeps the order of elements, so as many lie before and after the samples' index as did."""
    leading = math.prod(before[: layout.dim]) * layout.outer
    trailing = math.prod(before[layout.dim + 1 :]) * layout.inner
    for dim in range(len(after)):
        outer, inner = quotient(leading, math.prod(after[:dim])), quotient(trailing, math.prod(after[dim + 1 :]))
        if outer is not None and inner is not None:
            return Layout(dim, outer, inner)
    return None


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is whole for every value of the symbols."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if dividend % divisor == 0 else None
    ratio = sympy.sympify(dividend) / divisor
    if ratio.as_numer_denom()[1] != 1:
        ratio = sympy.cancel(ratio)
    if ratio.as_numer_denom()[1] != 1:
        return None
    return int(ratio) if ratio.is_Integer else ratio
