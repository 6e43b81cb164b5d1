"""Quantized weights: bitsandbytes' packed ones, and wrapper subclasses such as torchao's.

A layer of bitsandbytes is one opaque node of a graph. A model with wrapper subclasses runs eagerly.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxsplit.integrations.private_names import loaded_class


@dataclass(frozen=True)
class WeightFormat:
    """How a weight would be quantized, in a model that is only planned for. ``bits`` includes its scales."""

    bits: float
    mixes_samples: bool = False


@dataclass(frozen=True)
class OpaqueLayer:
    """A frozen layer that the graph calls as it is. It maps the last dimension, like ``nn.Linear``.

    Its node's operands are the input and then ``tensors()``, which tie the node to their device.

    Attributes:
        mixes_samples: Set for LLM.int8(), which picks its 16-bit outlier columns from the whole batch.
        packed_bytes: The packed weight's size, if known. A decoding step reads only that, without unpacking it.
    """

    module: Any = field(compare=False)
    in_features: int
    out_features: int
    mixes_samples: bool = False
    packed_bytes: int = 0

    def __call__(self, input: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        own = dict(self.module.named_parameters())
        if all(mine.device == given.device for mine, given in zip(own.values(), tensors, strict=False)):
            return self.module.forward(input)
        # The module's own weight is on the host. Run a shallow copy of it with the streamed weight on the device.
        layer = copy.copy(self.module)
        vars(layer)["_parameters"] = vars(layer)["_parameters"] | dict(zip(own, tensors, strict=True))
        for mine, given in zip(own.values(), tensors, strict=True):
            vars(given).update(vars(mine))
        return layer.forward(input)

    def tensors(self) -> list[torch.Tensor]:
        return list(self.module.parameters())

    def recorded_state(self) -> list[Any] | None:
        """All else that a call reads. None unless a CUDA graph can hold the call, as it can that of a 4-bit layer."""
        forward = self.module.forward
        stock = getattr(loaded_class("bitsandbytes.nn:Linear4bit"), "forward", ())
        if getattr(forward, "__func__", None) is not stock or not has_4_bits(self.module.weight):
            return None
        scales = self.module.weight.quant_state
        return [
            self.module.compute_dtype,
            *vars(scales).values(),
            *(vars(scales.state2).values() if scales.nested else ()),
        ]

    def stand_in(self, input: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """Something with the same result shape and about the same cost, for tracing and timing."""
        kind, shape = input.device.type, (self.out_features, self.in_features)
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else input.dtype
        # The unpacked weight takes memory while the layer runs, but is not kept for backward.
        is_decoding = self.packed_bytes and input.shape[1:-1] == (1,) and not input.requires_grad
        rows = -(-self.packed_bytes // (self.in_features * dtype.itemsize)) if is_decoding else self.out_features
        unpacked = input.new_zeros((rows, self.in_features), dtype=dtype)
        return F.linear(input, unpacked[0].clone().expand(shape)).to(input.dtype)


def opaque_layer(module: nn.Module) -> OpaqueLayer | None:
    """The node for a quantized layer, unless this call would give one of its parameters a gradient."""
    weight = next((each for each in module.parameters(recurse=False) if _assumed(each) and each.dim() == 2), None)
    if weight is not None and (format := _assumed(weight)):
        out_features, in_features = weight.shape if isinstance(module, nn.Linear) else reversed(weight.shape)
        return OpaqueLayer(module, in_features, out_features, format.mixes_samples, stored_bytes(weight))
    if not isinstance(
        module, (loaded_class("bitsandbytes.nn:Linear4bit"), loaded_class("bitsandbytes.nn:Linear8bitLt"))
    ):
        return None
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
        return None
    has_outliers = getattr(getattr(module, "state", None), "threshold", 0.0) > 0
    return OpaqueLayer(module, module.in_features, module.out_features, has_outliers)


def assume_packed(weight: nn.Parameter, format: WeightFormat) -> None:
    """Have plans count a plain weight as a quantized one."""
    vars(weight.requires_grad_(False))["_fxsplit_assumed_format"] = format


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is a weight that bitsandbytes has quantized, or will when it is placed."""
    return has_4_bits(tensor) or _has_8_bits(tensor) or _awaited_bits(tensor) is not None


def quantize_pending(tensor: Any, device: torch.device) -> None:
    """bitsandbytes quantizes a weight at its first ``.to(device)``. Do that, and leave the weight where it was."""
    if _awaited_bits(tensor):
        origin = tensor.device
        tensor.to(device)
        tensor.data = tensor.data.to(origin)


def move_companions(owner: nn.Module, tensor: Any, device: torch.device) -> None:
    """Send what belongs to a packed weight of ``owner``, such as its scales, to the device that uses the weight."""
    if has_4_bits(tensor):
        tensor.quant_state.to(device)
    elif _has_8_bits(tensor):
        # The layer's first call takes these from the weight into its state. ``CB`` is the weight's own memory.
        holders: tuple[Any, ...] = tensor, getattr(owner, "state", None)
        for holder in holders:
            if getattr(holder, "CB", None) is not None:
                holder.CB = tensor.data
            if getattr(holder, "SCB", None) is not None:
                holder.SCB = holder.SCB.to(tensor.device)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is of a subclass that implements its own ops, usually on tensors that it holds."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold the values of ``tensor``: those that a wrapper subclass declares, or else itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for member in members if isinstance(member, torch.Tensor) for inner in inner_tensors(member)]


def map_inner_tensors(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """A tensor like ``tensor``, in which each of its ``inner_tensors`` is replaced by ``function`` of it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: map_inner_tensors(function, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def streamed_bytes(tensor: torch.Tensor) -> int:
    """What is copied each time that ``tensor`` is streamed. bitsandbytes' scales stay on the device."""
    format = _assumed(tensor)
    if bits := format.bits if format else _awaited_bits(tensor):
        return int(tensor.numel() * bits / 8)
    return sum(each.numel() * each.element_size() for each in inner_tensors(tensor))


def stored_bytes(tensor: Any) -> int:
    """The memory that ``tensor`` takes once it is placed, with its scales if it is quantized."""
    if nn.parameter.is_lazy(tensor):
        return 0
    scales_bytes = 0
    if has_4_bits(tensor):
        scales_bytes = tensor.quant_state.absmax.nbytes
    elif _awaited_bits(tensor) == 4:
        scales_bytes = tensor.numel() // tensor.blocksize * (1 if tensor.compress_statistics else 4)
    elif is_packed(tensor):
        scales_bytes = len(tensor) * torch.float32.itemsize
    return streamed_bytes(tensor) + scales_bytes


def unpacked_bytes(tensor: torch.Tensor) -> int:
    """The scratch memory that an op on a quantized wrapper may need: the values in full precision, cast and scaled."""
    return 2 * tensor.nbytes if hasattr(tensor, "__tensor_flatten__") and streamed_bytes(tensor) < tensor.nbytes else 0


def hidden_bytes(tensor: torch.Tensor) -> int:
    """What a wrapper of an unknown library may hold beyond its inner tensors, if it keeps its values unpacked."""
    is_known = type(tensor).__module__.partition(".")[0] in ("torchao", "bitsandbytes")
    return max(tensor.nbytes - streamed_bytes(tensor), 0) if is_wrapper(tensor) and not is_known else 0


def can_be_streamed(tensor: torch.Tensor) -> bool:
    """Whether its class allows that. The 8-bit layers keep their own references to the weight's memory."""
    is_4_bit = has_4_bits(tensor) or _awaited_bits(tensor) == 4
    return type(tensor) is nn.Parameter or is_4_bit or hasattr(tensor, "__tensor_flatten__")


def _awaited_bits(tensor: torch.Tensor) -> int | None:
    """For a weight that bitsandbytes has yet to quantize, the bits that each value will have."""
    if vars(tensor).get("bnb_quantized") is False:
        return 4
    return 8 if vars(tensor).get("has_fp16_weights") is False and tensor.dtype != torch.int8 else None


def _assumed(tensor: torch.Tensor) -> WeightFormat | None:
    return vars(tensor).get("_fxsplit_assumed_format")


def has_4_bits(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "quant_state", None) is not None


def _has_8_bits(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.int8 and hasattr(tensor, "SCB")
