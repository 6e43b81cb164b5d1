"""Sends a streamed weight's gradient to the host, in two autograd nodes.

The first runs on the device's autograd thread, and only starts the copy. The second gets a CPU tensor, so autograd runs
it on the caller's thread, where it waits for the copy while the device goes on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.devices.torch_copies import Parcel
from fxsplit.runtime.transfers import send, transfer

_HOST = torch.device("cpu")


class GradientSender:
    """Copies one device's gradients to the host, one at a time, which bounds the memory at both ends."""

    def __init__(self) -> None:
        self._under_way: tuple[Parcel, Tensor] | None = None
        self._lock = threading.RLock()

    def linked(self, weight: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """``make()``, as a differentiable function of ``weight``."""
        arriving = _Arrive.apply(weight, self)
        leaving = _Leave.apply(arriving, self, make)
        # Autograd runs the oldest nodes last, and by then all gradients would be waiting on the device.
        private.run_as_soon_as_ready(arriving.grad_fn)
        private.run_as_soon_as_ready(leaving.grad_fn)
        return leaving

    def start(self, gradient: Tensor) -> Tensor:
        """A tensor on the host, which holds ``gradient`` after ``finish``."""
        if torch.is_grad_enabled() or torch.is_anomaly_enabled() or gradient.is_sparse or private.is_vmapped(gradient):
            return transfer(gradient, _HOST)
        with self._lock:
            self.finish()
            try:
                parcel = send(gradient, _HOST)
            except RuntimeError:  # There is no pinned memory left.
                return transfer(gradient, _HOST)
            assert isinstance(parcel, Parcel)
            target = torch.empty_like(gradient, device=_HOST)
            self._under_way = parcel, target
            return target

    def finish(self, target: Tensor | None = None) -> None:
        """Wait for the gradient that is under way, if it is ``target`` or none is named."""
        with self._lock:
            if self._under_way is not None and (target is None or target.is_set_to(self._under_way[1])):
                (parcel, target), self._under_way = self._under_way, None
                target.copy_(parcel.open())


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, sender: GradientSender, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sender = sender
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else ctx.sender.start(gradient), None, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, sender: GradientSender) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sender = sender
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is not None and not gradient.is_sparse and not private.is_vmapped(gradient):
            ctx.sender.finish(gradient)
        return gradient, None
