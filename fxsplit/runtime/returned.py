"""Refuses to give a hook on a result only part of its gradient.

A model may return a tensor that it also computes another result from, such as a hidden state. What the
caller gets is often a copy, brought from another device or joined from micro-batches. The other result's
gradient does not pass through the copy, so a hook or ``retain_grad`` on it would miss that part.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.runtime.cpu_results import is_kept_on_cpu
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import map_tensors, tensors_in


@dataclass(frozen=True)
class _Check:
    """A hook on a result. ``is_upstream`` tells whether the original of one of ``copies`` leads to that result."""

    copies: Sequence[weakref.ref[torch.Tensor]]
    is_upstream: Callable[[weakref.ref[torch.Tensor]], bool]

    #: Spares torch.save a warning that this hook is not saved.
    __torch_unserializable__ = True

    def __call__(self, gradient: torch.Tensor | None) -> None:
        for weak in self.copies if gradient is not None else ():
            copy = weak()
            if copy is not None and _is_watched(copy) and self.is_upstream(weak):
                raise FxsplitError(
                    f"A result of shape {list(copy.shape)} has a hook or retains its gradient, but it is a copy of a "
                    "tensor inside the split model, and the gradient from the model's other results goes past it. "
                    "Get the tensor with register_forward_hook on the layer that makes it, and hook that."
                )


def protect(result: torch.Tensor, copies: Sequence[torch.Tensor]) -> None:
    """``result`` was computed from the originals of ``copies``."""
    if result.grad_fn is not None:
        result.register_hook(_Check([weakref.ref(copy) for copy in copies], lambda _: True))


def results_to(device: torch.device | None, results: Any) -> Any:
    """An eager call's results on ``device``. Which of them lead to which is looked up only if it matters."""
    copies: dict[torch.Tensor, torch.Tensor] = {}

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if device is None or tensor.device == device or is_kept_on_cpu(tensor):
            return tensor
        if tensor not in copies:
            # The model may have turned gradients on for itself.
            with torch.set_grad_enabled(tensor.requires_grad):
                copies[tensor] = transfer(tensor, device)
        return copies[tensor]

    results = map_tensors(bring, results)
    marks = []
    for original, copy in copies.items():
        if original.grad_fn is not None:
            marks.append(weakref.ref(copy))
            cast(Any, original.grad_fn).metadata[id(marks[-1])] = None
    for result in tensors_in(results) if marks else ():
        if result.grad_fn is not None and (others := [mark for mark in marks if mark() is not result]):
            result.register_hook(_Check(others, _is_behind_running_node))
    return results


def _is_watched(tensor: torch.Tensor) -> bool:
    return tensor.retains_grad or any(not isinstance(hook, _Check) for hook in private.tensor_hooks(tensor))


def _is_behind_running_node(mark: weakref.ref[torch.Tensor]) -> bool:
    seen = set()
    pending: list[Any] = [private.running_backward_node()]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if id(mark) in node.metadata:
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False
