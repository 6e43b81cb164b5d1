"""The gradients of linear layers' weights, computed apart from autograd.

Autograd would make a new matrix for each micro-batch, and then add it to ``.grad``. Here the product goes straight into
``.grad``. And since no other stage waits for it, it can be put off until the input's gradient has been sent.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fxsplit import torch_private as private

_RECEIVER = "_fxsplit_products"


class Product(NamedTuple):
    """One micro-batch's part of a weight's gradient, still to be multiplied out."""

    weight: torch.Tensor
    input: torch.Tensor
    gradient: torch.Tensor

    def accumulate(self) -> None:
        weight, (outputs, inputs) = self.weight, self.weight.shape
        left, right = self.gradient.reshape(-1, outputs).t(), self.input.reshape(-1, inputs)
        if (total := weight.grad) is None:
            weight.grad = torch.mm(left, right)
        else:
            total.addmm_(left, right)


def divert(weight: torch.Tensor, receiver: Callable[[Product], None]) -> None:
    """Have ``linear`` give ``receiver`` the products for ``weight``, which is a stand-in that lasts for one call."""
    setattr(weight, _RECEIVER, receiver)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """``F.linear``. If ``weight`` has been diverted, its gradient is left to the receiver."""
    receiver = getattr(weight, _RECEIVER, None)
    if receiver is None or not input.requires_grad:
        return F.linear(input, weight, bias)
    result = F.linear(input, weight.detach(), bias)
    saved = [input, private.version(input)]

    def on_gradient(gradients: Sequence[torch.Tensor | None]) -> None:
        if not saved:
            return  # Autograd is about to say that this graph has been freed.
        input, version = saved
        if private.version(input) != version:
            raise RuntimeError("The input of a linear layer is needed for its gradient, and was modified in place.")
        if not private.backward_retains_graph():
            saved.clear()
        if gradients[0] is not None:
            receiver(Product(weight, input, gradients[0]))

    result.grad_fn.register_prehook(on_gradient)  # type: ignore[union-attr]
    return result
