"""Brings a call's results to the caller's device, so that the copies behave as the originals would.

Results that share memory are copied once, and share the copy.

A model may also return a tensor that it computes another result from, such as a hidden state. The other result's
gradient goes straight to the original, so a hook on the copy would miss it. So that result gets an edge to the copy:

    features ──────▶ logits ──▶ copy of logits
        └──▶ copy of features ┄┄┄┄┄┘

The edge carries nothing unless someone looks at the copy's gradient. Then the missing part is computed and sent along
it, and is taken out again behind the copy, because the original receives it anyway.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.runtime.cpu_results import is_kept_on_cpu
from fxsplit.runtime.gradient_observers import GradientObserver, observed
from fxsplit.runtime.tapes import Gradients, add_gradient
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import map_tensors

#: For each parameter or buffer that a call has returned a copy of: a count of the writes to it, and its first value.
_COPIED = WeakIdKeyDictionary()


def results_to(device: torch.device | None, results: Any, staying: Collection[int] = ()) -> Any:
    """``results`` on ``device``, except for the tensors whose ``id`` is in ``staying``."""
    brought: dict[Tensor, Tensor] = {}
    map_tensors(
        lambda each: each if id(each) in staying or is_kept_on_cpu(each) else brought.setdefault(each, each), results
    )
    if device is None or all(tensor.device == device for tensor in brought):
        return results
    bases = _common_bases(brought)
    tensors = list(dict.fromkeys([*bases.values(), *brought]))
    sources, detours = _sources(tensors, device), _Detours()
    observers: dict[Tensor, GradientObserver] = {}
    consumed = {source for each in sources.values() for source in each}
    # A tensor comes after those that it was computed from, and a detached one after its base.
    for tensor in dict.fromkeys([*(each for each in bases.values() if each not in sources), *sources, *tensors]):
        # The model may have turned gradients on for itself.
        with torch.set_grad_enabled(tensor.requires_grad):
            if (base := bases.get(tensor, tensor)) is not tensor:
                copy = tensor if brought[base] is base else _same_view(tensor, brought[base])
            else:
                copy = tensor if tensor.device == device else transfer(tensor, device)
                if earlier := {observers[each]: brought[each] for each in sources.get(tensor, ()) if each in observers}:
                    copy = _AfterCopies.apply(detours, list(earlier), copy, *earlier.values())
        if copy is not tensor:
            vars(copy).update(vars(tensor) if type(tensor) is Tensor else {})
            if tensor.retains_grad:
                copy.retain_grad()
            if tensor in consumed:
                observers[tensor] = detours.add(tensor, copy)
        brought[tensor] = copy
    return map_tensors(lambda tensor: brought.get(tensor, tensor), results)


def as_copy_of(state: Tensor, copy: Tensor) -> Tensor:
    """Return ``copy``, a result that stands for the model's ``state``. Raise if the last such copy was written to."""
    counter, version = _COPIED.pop(state, (copy, private.version(copy)))
    if private.version(counter) != version:
        raise FxsplitError(
            f"The model returns a parameter or buffer of shape {list(state.shape)} as a copy, because it is on "
            f"{state.device}. That copy was changed in place, which did not reach the model. Change the model's own "
            "tensor instead, or a .clone() of the result."
        )
    if type(copy) is Tensor and copy.layout == torch.strided and not (copy.is_inference() or private.is_transforming()):
        # A detached tensor shares the count, even once it has let go of the memory.
        counter = copy.detach()
        counter.data = copy.new_empty(0)
        _COPIED[state] = counter, private.version(counter)
    return copy


# ---- results that share memory -------------------------------------------------------------------


def _common_bases(tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """For each tensor that shares memory with another, one tensor that spans all that memory."""
    groups = defaultdict(list)
    for each in tensors if len(tensors) > 1 and not private.is_transforming() else ():
        if type(each) is Tensor and each.layout == torch.strided and not (each.is_nested or each.is_conj()):
            groups[private.storage_id(each), each.dtype].append(each)
    bases: dict[Tensor, Tensor] = {}
    for group in (each for each in groups.values() if len(each) > 1):
        base = max(map(private.view_base, group), key=lambda each: (each.requires_grad, each.numel()))
        size = base.untyped_storage().nbytes() // base.element_size()
        if base.numel() != size and not base.requires_grad:
            base = base.as_strided([size], [1], 0)
        if base.numel() == size and base.dtype == group[0].dtype:
            bases |= {each: base for each in group if _is_plain_view(each, base)}
    return bases


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    """Whether its gradient would reach ``base`` unchanged, and not through a hook or a custom function."""
    if view is base or not view.requires_grad:
        return True
    node: Any = view.grad_fn
    while node is not None and node is not base.grad_fn and not isinstance(node, private.CustomFunctionNode):
        node = node.next_functions[0][0] if node.next_functions else None
    return private.view_base(view) is base and node is base.grad_fn and not private.tensor_hooks(view)


def _same_view(view: Tensor, base: Tensor) -> Tensor:
    return (base if view.requires_grad else base.detach()).as_strided(view.shape, view.stride(), view.storage_offset())


# ---- results that others were computed from ------------------------------------------------------


def _sources(tensors: Sequence[Tensor], device: torch.device) -> dict[Tensor, Collection[Tensor]]:
    """For each tensor with a history, the nearest others that it was computed from. Those come before it."""
    edges = {(each.grad_fn, each.output_nr): each for each in tensors if each.grad_fn is not None}
    copied = [private.view_base(each).grad_fn or each.grad_fn for each in edges.values() if each.device != device]
    if len(edges) < 2 or not copied or private.is_transforming():
        return {}
    oldest = min(map(private.creation_order, copied))
    behind: dict[Any, dict[Tensor, None]] = {}
    pending: list[Any] = [node for node, _ in edges]
    while pending:
        earlier = [edge for edge in pending[-1].next_functions if edge[0] and private.creation_order(edge[0]) >= oldest]
        if unvisited := [node for node, _ in earlier if node not in behind]:
            pending += unvisited
        else:
            found = ([edges[edge]] if edge in edges else behind[edge[0]] for edge in earlier)
            behind[pending.pop()] = {tensor: None for each in found for tensor in each}
    order = {node: index for index, node in enumerate(behind)}
    return {edges[edge]: behind[edge[0]] for edge in sorted(edges, key=lambda edge: order[edge[0]])}


@dataclass
class _Detoured:
    """One backward pass's gradients for the copies that are ``observed``: those still to be sent, and those sent."""

    observed: set[GradientObserver]
    due: dict[GradientObserver, Tensor] = field(default_factory=dict)
    sent: dict[GradientObserver, Tensor] = field(default_factory=dict)


class _Detours:
    """Shows one call's copies the gradients that go past them."""

    def __init__(self) -> None:
        self._originals: dict[GradientObserver, GradientEdge] = {}
        self._passes: dict[int, _Detoured] = {}

    def __len__(self) -> int:
        return len(self._originals)

    def add(self, original: Tensor, copy: Tensor) -> GradientObserver:
        self._originals[observer := GradientObserver(copy)] = get_gradient_edge(original)
        get_gradient_edge(copy).node.register_prehook(functools.partial(self._take_out, observer))
        return observer

    def send(
        self, result: GradientEdge, gradient: Tensor | None, count: int, copies: Sequence[GradientObserver]
    ) -> Gradients:
        """Follow a result's gradient to the observed ones among the first ``count`` copies. Return that of ``copies``.

        What is due to the others waits for a result that has an edge to them.
        """
        if (state := self._passes.get(key := private.backward_pass_id())) is None:
            state = self._passes[key] = _Detoured(set(observed(self._originals)))
            private.after_backward(functools.partial(self._passes.pop, key))
        wanted = [each for each in list(self._originals)[:count] if each in state.observed] if state.observed else []
        if gradient is not None and wanted:
            edges, keeps_history = [self._originals[each] for each in wanted], torch.is_grad_enabled()
            found = torch.autograd.grad(
                [result], edges, [gradient], retain_graph=True, create_graph=keeps_history, allow_unused=True
            )
            for observer, part in zip(wanted, found, strict=True):
                add_gradient(state.due, observer, None if part is None else transfer(part, gradient.device))
        due = [state.due.pop(each, None) for each in copies]
        for observer, sent in zip(copies, due, strict=True):
            add_gradient(state.sent, observer, sent)
        return due

    def _take_out(self, observer: GradientObserver, gradients: Gradients) -> Gradients | None:
        state = self._passes.get(private.backward_pass_id())
        if state is None or (sent := state.sent.pop(observer, None)) is None or gradients[0] is None:
            return None
        return (None if gradients[0] is sent else gradients[0] - sent,)


class _AfterCopies(torch.autograd.Function):
    """Gives a result an edge to the copies of the results that it was computed from."""

    @staticmethod
    def forward(
        ctx: Any, detours: _Detours, observers: Sequence[GradientObserver], result: Tensor, *copies: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.detours, ctx.count, ctx.observers, ctx.result = detours, len(detours), observers, get_gradient_edge(result)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None, None, gradient, *ctx.detours.send(ctx.result, gradient, ctx.count, ctx.observers)
