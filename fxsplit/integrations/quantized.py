"""bitsandbytes' layers, whose packed weights and custom backward stay inside one opaque node."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class OpaqueLayer:
    """A frozen layer that the graph calls as it is. It maps the last dimension, like ``nn.Linear``.

    Its node's operands are the input and then ``tensors()``, which tie the node to their device.
    """

    module: Any = field(compare=False)
    in_features: int
    out_features: int

    def __call__(self, input: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        return self.module.forward(input)

    def tensors(self) -> list[torch.Tensor]:
        return list(self.module.parameters())

    def stand_in(self, input: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """Something with the same result shape and about the same cost, for tracing and timing."""
        return F.linear(input, input.new_zeros(self.out_features, self.in_features)).to(input.dtype)


def opaque_layer(module: nn.Module) -> OpaqueLayer | None:
    bitsandbytes = sys.modules.get("bitsandbytes")
    if bitsandbytes is None or not isinstance(module, bitsandbytes.nn.Linear4bit):
        return None
    if any(parameter.requires_grad for parameter in module.parameters()):
        return None
    return OpaqueLayer(module, module.in_features, module.out_features)


def move_companions(tensor: torch.Tensor, device: torch.device) -> None:
    """Send what belongs to a packed weight, such as its scales, along with it."""
    if (state := getattr(tensor, "quant_state", None)) is not None:
        state.to(device)


def stored_bytes(tensor: torch.Tensor) -> int:
    state = getattr(tensor, "quant_state", None)
    return tensor.numel() * tensor.element_size() + (0 if state is None else state.absmax.nbytes)
