"""Finds tensors that overlap in memory, and gives them new memory in which they still do."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fxsplit._compat import torch_private as private
from fxsplit.integrations.quantized import is_wrapper

#: A copy of part of a storage starts at a multiple of this, so that views of any dtype stay aligned.
_ALIGNMENT_BYTES = 16


def by_storage(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Those of ``tensors`` that are dense and have memory of their own, grouped by storage."""
    groups = defaultdict[int, list[Tensor]](list)
    for tensor in tensors:
        is_special = is_wrapper(tensor) or is_lazy(tensor) or private.is_transformed(tensor)
        if not is_special and private.has_storage(tensor) and not (tensor.is_nested or tensor.is_quantized):
            groups[private.storage_id(tensor)].append(tensor)
    return groups


def overlapping(tensors: Iterable[Tensor]) -> dict[Tensor, Sequence[Tensor]]:
    """For each tensor that overlaps another, its whole group, in the order of ``tensors``.

    Disjoint slices of one storage, such as an RNN's flattened weights, do not overlap unless a third tensor spans them.
    """
    groups: dict[Tensor, Sequence[Tensor]] = {}
    for sharers in by_storage(dict.fromkeys(tensors)).values():
        runs: list[set[Tensor]] = []
        reached = 0
        for tensor in sorted(filter(Tensor.numel, sharers), key=_byte_range) if len(sharers) > 1 else ():
            start, end = _byte_range(tensor)
            if start >= reached:
                runs.append(set())
            runs[-1].add(tensor)
            reached = max(reached, end)
        for run in runs:
            if len(run) > 1:
                group = tuple(each for each in sharers if each in run)
                groups |= dict.fromkeys(group, group)
    return groups


def rebind(group: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> None:
    """Point one tensor, or a group of overlapping ones, at ``copy(memory)``. The Python objects stay the same."""
    first = group[0]
    if len(group) == 1:
        with torch.inference_mode(first.is_inference()):
            first.data = copy(first.data)
        return
    starts, ends = zip(*map(_byte_range, group), strict=True)
    start = min(starts) - min(starts) % _ALIGNMENT_BYTES
    old = first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage(), start, [max(ends) - start], [1])
    if (new := copy(old)) is old:
        return
    if not old.untyped_storage().resizable() and old.is_cpu:
        # A NumPy array may point to the old memory, and it keeps only one of these tensors alive.
        for tensor in (each for each in group if type(each) is Tensor):
            weakref.finalize(tensor, id, old)
    for tensor, own_start in zip(group, starts, strict=True):
        layout = (own_start - start) // tensor.element_size(), tensor.shape, tensor.stride()
        with torch.inference_mode(tensor.is_inference()):
            view = new.new_empty(0, dtype=tensor.dtype).set_(new.untyped_storage(), *layout)
            tensor.data = view.conj() if tensor.is_conj() else view


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()
