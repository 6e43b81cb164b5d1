"""Makes ``GradScaler`` safe when some gradients, or the loss, are on the host.

It and the fused optimizers copy the scale and the overflow flag to each gradient's device with ``non_blocking=True``.
A device's stream waits for such a copy, but the host reads it before it has arrived.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@functools.cache
def make_scalers_wait() -> None:
    """From now on, in this process, each copy to the host that a scaler or its optimizer makes is awaited."""
    for name in ("unscale_", "step", "update"):
        setattr(torch.amp.GradScaler, name, _waiting(getattr(torch.amp.GradScaler, name)))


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
