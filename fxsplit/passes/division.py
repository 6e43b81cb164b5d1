"""Works out how one op runs on parts of its operands, from its rule in ``dimensions``. None means that it cannot."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.program import Size, arguments, info, infos, op_name, operands_of
from fxsplit.passes.dimensions import Label, addend, dimension_of_part, is_grouped, label
from fxsplit.passes.placements import PART, PARTIAL, WHOLE, Division, Placement, Share

aten = torch.ops.aten

#: Ops that make a tensor from a size, which is their first argument.
FACTORIES = {"empty", "zeros", "arange"}
RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split"}


def follow(node: Node, placements: Mapping[Node, Placement]) -> Division | None:
    """The division that takes the node's operands in their ``placements``. It chooses those of the other operands."""
    given = {each: placements[each] for each in node.all_input_nodes if each in placements}
    first = next(((operand, each) for operand, each in given.items() if isinstance(each, Share)), None)
    division = divide(node, *first) if first else None
    return division if division and all(division.of(operand) == each for operand, each in given.items()) else None


def divide(node: Node, operand: Node, share: Share) -> Division | None:
    """The division that takes this ``share`` of ``operand``."""
    result: Share | None
    if node.target is operator.getitem:
        result = replace(share, dim=dimension_of_part(node, share.dim))
    # A reshape could not work out a part's size from no elements.
    elif not infos(node) or (_is_reshape(node) and 0 in infos(node)[0].example):
        return None
    elif _is_reshape(node):
        result = _reshaped(info(operand).shape, share, info(node).shape)
    elif tiles := _tiles(node, share):
        result = replace(share, outer=tiles * share.outer)
    else:
        name = next((labels[share.dim] for each, labels in label(node) if each is operand), None)
        division = None if name is None else _along(node, name, share, info(operand).shape[share.dim])
        return division if division and division.of(operand) == share else None
    return Division({operand: share}, result) if result else None


def divide_result(node: Node, share: Share) -> Division | None:
    """The division that gives this ``share`` of the result."""
    division = _along(node, share.dim, share, info(node).shape[share.dim])
    return division if division and division.operands else None


def call_of(node: Node, division: Division | None) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The node's target and arguments, rewritten so that they suit a part of any size."""
    share, name = division.result if division else WHOLE, op_name(node)
    if isinstance(share, Share) and name in FACTORIES:
        rows = share.outer * PART * share.inner
        shape = [rows if dim == share.dim else size for dim, size in enumerate(info(node).shape)]
        return node.target, (rows if name == "arange" else shape,), dict(node.kwargs)
    if isinstance(share, Share) and (_is_reshape(node) or name in ("expand", "broadcast_to")):
        shape = [-1 if dim == share.dim else size for dim, size in enumerate(info(node).shape)]
        return aten.reshape.default if _is_reshape(node) else aten.expand.default, (node.args[0], shape), {}
    if isinstance(share, Share) and name in SPLITS and arguments(node)["dim"] % len(infos(node)[0].shape) == share.dim:
        # The start of a `ChunkLoop`: each part is cut into as many chunks as the whole was.
        return aten.tensor_split.sections, (node.args[0], len(infos(node)), share.dim), {}
    # Another device's kernel, or a copy, may lay a tensor out otherwise. Where a view is possible, reshape makes one.
    return aten.reshape.default if node.target is aten.view.default else node.target, node.args, dict(node.kwargs)


def _along(node: Node, name: Label, share: Share, length: Size) -> Division | None:
    """Divide all the dimensions that are labelled ``name``, in the way that ``share`` divides one of ``length``."""

    def share_of(dim: int, size: Size) -> Share | None:
        inner = share.inner if size == length else quotient(share.inner * size, length) if is_grouped(node) else None
        return None if inner is None else Share(dim, share.outer, inner)

    is_summed, labelled, passed = isinstance(name, str), label(node), operands_of(node)
    result = share_of(name, infos(node)[0].shape[name]) if isinstance(name, int) else PARTIAL
    # One node can be several operands, as in `x @ x`, and each use must agree. A use without labels reads it whole.
    uses: dict[Node, set[Placement | None]] = {each: set() for each in passed}
    for each, labels in labelled:
        shape = info(each).shape
        dims = [dim for dim, own in enumerate(labels) if own == name and shape[dim] != 1]
        uses[each].update([share_of(dim, shape[dim]) for dim in dims] or [WHOLE])
        passed.remove(each)
    for each in passed:
        uses[each].add(WHOLE)
    if result is None or any(len(wanted) > 1 or None in wanted for wanted in uses.values()):
        return None
    operands = {each: chosen for each, (chosen,) in uses.items() if chosen and chosen != WHOLE}
    if is_summed and (bias := addend(node)):
        return None if operands_of(node).count(bias) > 1 else Division({**operands, bias: PARTIAL}, result)
    return Division(operands, result)


def _is_reshape(node: Node) -> bool:
    if op_name(node) == "slice":
        return info(node).shape == info(node.all_input_nodes[0]).shape
    return op_name(node) in RESHAPES and node.target is not aten.view.dtype


def _tiles(node: Node, share: Share) -> int:
    """How many times the node repeats the whole divided dimension; 0 if it does something else."""
    if node.target is not aten.repeat.default or len(info(node).shape) != len(info(node.all_input_nodes[0]).shape):
        return 0
    repeats = arguments(node)["repeats"]
    return repeats[share.dim] if all(isinstance(each, int) for each in repeats) else 0


def _reshaped(before: Sequence[Size], share: Share, after: Sequence[Size]) -> Share | None:
    """A reshape keeps the order of elements, so the sizes before and after the units keep their products."""
    leading = math.prod(before[: share.dim]) * share.outer
    trailing = math.prod(before[share.dim + 1 :]) * share.inner
    for dim in range(len(after)):
        outer, inner = quotient(leading, math.prod(after[:dim])), quotient(trailing, math.prod(after[dim + 1 :]))
        if outer is not None and inner is not None:
            return Share(dim, outer, inner)
    return None


@functools.lru_cache(maxsize=4096, typed=True)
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
