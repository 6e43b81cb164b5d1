"""Finds tensors that are made empty and then filled slice by slice.

That is a concatenation. As one op it writes to nothing, so it can run on micro-batches.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from fxsplit.capture.program import arguments, info, origin

aten = torch.ops.aten


class Fill(NamedTuple):
    """``copies`` write to slices of ``target`` along ``dim``, from its start to its end, before anything reads it."""

    target: Node
    copies: tuple[Node, ...]
    dim: int

    @property
    def sources(self) -> list[Node]:
        return [arguments(each)["src"] for each in self.copies]


def find_fills(graph: Graph) -> list[Fill]:
    blanks = graph.find_nodes(op="call_function", target=aten.empty.memory_format)
    return list(filter(None, (_fill_of(_after_detach(blank)) for blank in blanks)))


def _after_detach(blank: Node) -> Node:
    """Under a dispatch mode, torch may detach a factory's result before it returns that."""
    users = list(blank.users)
    return users[0] if len(users) == 1 and users[0].target is aten.detach.default else blank


def _fill_of(target: Node) -> Fill | None:
    slices = [user for user in target.users if user.target is aten.slice.Tensor and _copy_into(user)]
    copies = tuple(filter(None, map(_copy_into, slices)))
    dims = {arguments(each)["dim"] % len(info(target).shape) for each in slices}
    if len(dims) != 1 or len({origin(node).checkpoint for node in (target, *copies)}) != 1:
        return None
    fill, end = Fill(target, copies, dims.pop()), 0
    for part, source in zip(slices, fill.sources, strict=True):
        named, tensor = arguments(part), info(source)
        is_next = (named["start"] or 0) == end and named["step"] == 1
        if not is_next or (tensor.shape, tensor.dtype) != (info(part).shape, info(part).dtype):
            return None
        end += tensor.shape[fill.dim]
    is_read_early = any(user < max(copies) for user in target.users if user not in slices)
    # The result of `cat` is contiguous, unless all its operands are channels-last.
    is_contiguous = info(target).is_row_major and any(
        info(each).stride[-1] == 1 < info(each).example[-1] for each in fill.sources
    )
    return fill if end == info(target).shape[fill.dim] and is_contiguous and not is_read_early else None


def _copy_into(part: Node) -> Node | None:
    """The copy into ``part``, if nothing else uses either."""
    (user, *others) = part.users or [part]
    is_copy = user.target is aten.copy_.default and user.args[0] is part and isinstance(user.args[1], Node)
    return user if is_copy and not others and not user.users else None
