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

from fxsplit.capture.program import Size, info, infos, op_name, operands_of
from fxsplit.passes.dimensions import dimension_of_part, label

aten = torch.ops.aten

_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}


@dataclass(frozen=True)
class Layout:
    """Where the samples are in a tensor: dimension ``dim`` has size ``outer * samples * inner``."""

    dim: int
    outer: Size = 1
    inner: Size = 1


@dataclass(frozen=True)
class Division:
    """How to run a node on a micro-batch. Operands that have no layout are read whole."""

    operands: Mapping[Node, Layout]
    result: Layout


def divide(node: Node, operand: Node, layout: Layout) -> Division | None:
    """How ``node`` keeps apart the samples of ``operand``; None if it mixes them, or if that is not known."""
    if node.target is operator.getitem:
        return Division({operand: layout}, replace(layout, dim=dimension_of_part(node, layout.dim)))
    if not infos(node) or 0 in infos(node)[0].example:
        return None
    if _is_reshape(node):
        result = _reshaped(info(operand).shape, layout, info(node).shape)
        return Division({operand: layout}, result) if result else None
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
    if division is not None and (_is_reshape(node) or op_name(node) in ("expand", "broadcast_to")):
        shape = [-1 if dim == division.result.dim else size for dim, size in enumerate(info(node).shape)]
        return aten.reshape.default if _is_reshape(node) else aten.expand.default, (node.args[0], shape), {}
    # Another device's kernel, or a copy, may lay a tensor out otherwise. Where a view is possible, reshape makes one.
    return aten.reshape.default if node.target is aten.view.default else node.target, node.args, dict(node.kwargs)


def _is_reshape(node: Node) -> bool:
    if op_name(node) == "slice":
        return info(node).shape == info(node.all_input_nodes[0]).shape
    return op_name(node) in _RESHAPES and node.target is not aten.view.dtype


def _has_unlabelled_use(node: Node, labelled: list[Node]) -> bool:
    """Whether a labelled operand is also passed where the op reads it whole, as in ``linear(x, x)``."""
    passed = operands_of(node)
    return any(passed.count(each) > labelled.count(each) for each in labelled)


def _reshaped(before: Sequence[Size], layout: Layout, after: Sequence[Size]) -> Layout | None:
    """A reshape keeps the order of elements, so as many lie before and after the samples' index as did."""
    leading = math.prod(before[: layout.dim]) * layout.outer
    trailing = math.prod(before[layout.dim + 1 :]) * layout.inner
    for dim in range(len(after)):
        outer, inner = _quotient(leading, math.prod(after[:dim])), _quotient(trailing, math.prod(after[dim + 1 :]))
        if outer is not None and inner is not None:
            return Layout(dim, outer, inner)
    return None


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is whole for every value of the symbols."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if dividend % divisor == 0 else None
    ratio = sympy.sympify(dividend) / divisor
    if ratio.as_numer_denom()[1] != 1:
        ratio = sympy.cancel(ratio)
    if ratio.as_numer_denom()[1] != 1:
        return None
    return int(ratio) if ratio.is_Integer else ratio
