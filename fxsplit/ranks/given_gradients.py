"""Hands autograd gradients that were computed elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def deliver(
    tensors: Sequence[torch.Tensor], gradients: list[torch.Tensor | None], device: torch.device
) -> torch.Tensor:
    """A scalar whose backward gives ``tensors`` whatever is in ``gradients`` by then.

    It empties the list, which lets autograd keep a gradient without copying it.
    """
    return _Deliver.apply(gradients, torch.zeros((), device=device, requires_grad=True), *tensors)


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor | None], anchor: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, None, *gradients
