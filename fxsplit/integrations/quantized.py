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
        kind, shape = input.device.type, (self.out_features, self.in_features)
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else input.dtype
        # The unpacked weight takes memory while the layer runs, but is not kept for backward.
        unpacked = input.new_zeros(shape, dtype=dtype)
        return F.linear(input, unpacked[0].clone().expand(shape)).to(input.dtype)


def opaque_layer(module: nn.Module) -> OpaqueLayer | None:
    bitsandbytes = sys.modules.get("bitsandbytes")
    if bitsandbytes is None or not isinstance(module, bitsandbytes.nn.Linear4bit):
        return None
    if any(parameter.requires_grad for parameter in module.parameters()):
        return None
    return OpaqueLayer(module, module.in_features, module.out_features)


def is_packed(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "quant_state", None) is not None


def move_companions(tensor: Any, device: torch.device) -> None:
    """Send what belongs to a packed weight, such as its scales, along with it."""
    if is_packed(tensor):
        tensor.quant_state.to(device)


def stored_bytes(tensor: Any) -> int:
    return tensor.numel() * tensor.element_size() + (tensor.quant_state.absmax.nbytes if is_packed(tensor) else 0)
