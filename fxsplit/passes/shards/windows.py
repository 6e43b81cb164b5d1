"""Rules for ops that look along a dimension through a window: convolution, pooling, resizing, padding and slicing."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch.fx import Node

from fxsplit.capture.program import Size, arguments, info, infos, op_name, rank_of
from fxsplit.passes.division import SPLITS, quotient
from fxsplit.passes.placements import Division, Placement, Share, Window

aten = torch.ops.aten

_SPATIAL = re.compile(r"(conv|conv_transpose|max_pool|avg_pool|upsample_(?:nearest|\w*linear|bicubic))([123])d")
#: Up to this factor, a resized row's source is found without a rounding error, wherever the count of rows starts.
_MOST_SCALE = 32


def spatial_dims(node: Node) -> range:
    """The dimensions that a convolution, a pooling or a resizing moves along. Other ops have none."""
    match = _SPATIAL.fullmatch(op_name(node))
    return range(rank_of(node) - int(match[2]), rank_of(node)) if match else range(0)


def windowed(node: Node, operand: Node, dim: int) -> Division | None:
    """The division in which each part makes its share of the result's ``dim``, from nearby slices of ``operand``."""
    name, named = op_name(node), arguments(node)
    if name == "cat" and named["dim"] % rank_of(node) == dim:
        return _joined(node, named["tensors"], dim)
    if operand is not node.args[0] or node.all_input_nodes.count(operand) != 1 or operand in node.args[1:]:
        return None
    if name in SPLITS and named["dim"] % rank_of(node) == dim:
        # The tensor is passed on uncut, and each `getitem` slices it.
        return Division({operand: Share(dim)}, Share(dim))
    window = _window(node, name, named, dim)
    if window is None:
        return None
    is_pointwise = (window.size, window.stride, window.scale, window.before) == (1, 1, 1, 0)
    is_same = is_pointwise and window.length == info(operand).shape[dim]
    return Division({operand: Share(dim) if is_same else window}, Share(dim))


def item_of_split(node: Node, dim: int) -> Division | None:
    """For a ``getitem``, if the op before it cuts the divided dimension."""
    (split,), index = node.all_input_nodes, cast(int, node.args[1])
    if not cuts_along(split, dim):
        return None
    start = sum(each.shape[dim] for each in infos(split)[:index])
    return Division({split: Window(dim, info(node).shape[dim], before=-start, is_exact=True)}, Share(dim))


def cuts_along(node: Node, dim: int) -> bool:
    """Whether the op only picks slices of ``dim``. An exchange does that, and leaves nothing to compute."""
    if node.target is operator.getitem:
        return cuts_along(node.all_input_nodes[0], dim)
    return op_name(node) in ("slice", *SPLITS) and arguments(node)["dim"] % rank_of(node) == dim


def windowed_call(node: Node, window: Placement | None) -> tuple[Any, ...]:
    """The op's arguments for a part that has its ``window`` of the operand."""
    named = arguments(node)
    if isinstance(window, Window) and window.has_zeros:
        dims = spatial_dims(node)
        named["padding"] = [0 if dim == window.dim else _at(named["padding"], at) for at, dim in enumerate(dims)]
    elif named.get("output_size"):
        named |= {"output_size": None, "scale_factors": [float(each or 0) for each in _scales(node)]}
    return tuple(named.values())


def _joined(node: Node, parts: Sequence[Node], dim: int) -> Division | None:
    is_plain = all((info(each).dtype, rank_of(each)) == (info(node).dtype, rank_of(node)) for each in parts)
    if not is_plain or len(set(parts)) < len(parts):
        return None
    starts = accumulate((info(each).shape[dim] for each in parts), initial=0)
    length = info(node).shape[dim]
    windows = {each: Window(dim, length, before=at, is_exact=True) for each, at in zip(parts, starts, strict=False)}
    return Division(windows, Share(dim))


def _window(node: Node, name: str, named: dict[str, Any], dim: int) -> Window | None:
    if "tensor" not in node.meta or rank_of(node) != rank_of(node.all_input_nodes[0]):
        return None
    length, from_end = info(node).shape[dim], rank_of(node) - 1 - dim
    if dim in spatial_dims(node):
        return _spatial(node, name[:-2], named, dim)
    if name == "pixel_shuffle" and from_end < 2:
        return Window(dim, length, scale=named["upscale_factor"])
    if name == "pixel_unshuffle" and from_end < 2:
        return Window(dim, length, size=named["downscale_factor"], stride=named["downscale_factor"])
    if name in ("pad", "constant_pad_nd") and named.get("mode") != "circular":
        amounts = named["pad"][2 * from_end : 2 * from_end + 2]
        if amounts and all(isinstance(each, int) and each >= 0 for each in amounts):
            return Window(dim, length, before=amounts[0], least=max(amounts) + 1)
    if name == "slice" and cuts_along(node, dim) and named["step"] == 1:
        start, total = named["start"] or 0, info(node.all_input_nodes[0]).shape[dim]
        if named["end"] is None or (isinstance(named["end"], int) and named["end"] >= 1 << 62):
            return Window(dim, length, before=length - total, is_exact=True)
        if isinstance(start, int) and start >= 0:
            return Window(dim, length, before=-start, is_exact=True)
    return None


def _spatial(node: Node, kind: str, named: dict[str, Any], dim: int) -> Window | None:
    at, length = spatial_dims(node).index(dim), info(node).shape[dim]
    if kind.startswith("upsample"):
        scales = _scales(node) if "scale_factors" in named and not named.get("align_corners") else [None]
        if not all(scales) or not (scale := scales[at]):
            return None
        margin = scale * (0 if kind.endswith("nearest") else 2 if kind.endswith("cubic") else 1)
        return Window(dim, length, size=2 * margin + 1, before=margin, scale=scale)
    kernel = named.get("kernel_size") or info(named["weight"]).shape[2:]
    size = (_at(kernel, at) - 1) * _at(named.get("dilation", 1), at) + 1
    stride, padding = _at(named["stride"] or kernel, at), named["padding"]
    before: Any = {"same": (size - 1) // 2, "valid": 0}[padding] if isinstance(padding, str) else _at(padding, at)
    if not all(isinstance(each, int) for each in (size, stride, before)):
        return None
    if kind == "conv_transpose":
        is_tiled = (size, before, _at(named["output_padding"], at)) == (stride, 0, 0)
        margin = 0 if is_tiled else stride * ((size + 2 * before) // stride + 2)
        return Window(dim, length, size=2 * margin + 1, before=margin, scale=stride)
    has_zeros = kind == "conv" and not isinstance(padding, str)
    return Window(dim, length, size, stride, before, least=size, is_exact=has_zeros, has_zeros=has_zeros)


def _scales(node: Node) -> list[int | None]:
    """By how much a resizing enlarges each spatial dimension; None unless by a whole number."""
    before, after, dims = info(node.all_input_nodes[0]).shape, info(node).shape, spatial_dims(node)
    scales: Sequence[Size | None] = arguments(node)["scale_factors"] or [quotient(after[at], before[at]) for at in dims]
    return [int(each) if each in range(1, _MOST_SCALE + 1) else None for each in scales]  # type: ignore[arg-type]


def _at(values: Any, index: int) -> Any:
    """One spatial dimension's setting. A single value stands for all."""
    return values[index if len(values) > 1 else 0] if isinstance(values, Sequence) else values
