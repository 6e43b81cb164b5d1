"""Makes ``GradScaler`` safe for gradients that are on several devices, or on the host.

It and the fused optimizers copy the scale and the overflow flag to each gradient's device with ``non_blocking=True``.
A device's stream waits for such a copy, but the host would read it before it has arrived.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxsplit.runtime.optimizer_steps import Moment, at_every_step


@functools.cache
def patch_grad_scaler() -> None:
    """This lasts until the process ends, and changes nothing for a model on one device."""
    at_every_step(Moment.START, _make_overflow_a_flag)
    for name in ("unscale_", "step", "update"):
        setattr(torch.amp.GradScaler, name, _waiting(getattr(torch.amp.GradScaler, name)))


def _make_overflow_a_flag(optimizer: Any) -> None:
    """The scaler adds up the devices' flags, but fused kernels skip a step only if the sum is exactly 1."""
    if isinstance(found_inf := vars(optimizer).get("found_inf"), Tensor):
        optimizer.found_inf = found_inf.clamp(max=1)


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def waiting(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return method(scaler, *args, **kwargs)
        with _AwaitHostCopies():
            return method(scaler, *args, **kwargs)

    return waiting


class _AwaitHostCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and kwargs.get("non_blocking") and torch.device("cpu") in (*args[1:], *kwargs.values()):
            kwargs = kwargs | {"non_blocking": False}
        return func(*args, **kwargs)
