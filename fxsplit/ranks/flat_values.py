"""How a value travels from one rank of a pipeline to the next.

``torch.distributed.pipelining`` wants contiguous tensors of one shape for all micro-batches, and in torch 2.11 it
wants floating-point ones, each with a gradient. So values travel flat and padded, and masks and indices as raw bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

#: What raw bytes are labelled as. They are only copied, never computed with.
_RAW = torch.float16


@dataclass(frozen=True)
class FlatValue:
    """``elements`` is the value's size in the largest micro-batch."""

    elements: int
    dtype: torch.dtype
    has_gradient: bool

    def described(self) -> torch.Tensor:
        """A meta tensor like those that ``pack`` returns."""
        dtype = _RAW if self._is_raw else self.dtype
        return torch.empty(self._length, dtype=dtype, device="meta", requires_grad=self.has_gradient)

    def pack(self, value: torch.Tensor) -> torch.Tensor:
        flat = (value if self.has_gradient else value.detach()).contiguous().view(-1)
        if self._is_raw:
            return F.pad(flat.view(torch.uint8), (0, self._length * _RAW.itemsize - flat.nbytes)).view(_RAW)
        if flat.requires_grad:
            # Gradients arrive in the same buffer at each step, and autograd may keep one as a .grad.
            flat.register_hook(torch.clone)
        return F.pad(flat, (0, self._length - len(flat))) if len(flat) < self._length else flat

    def unpack(self, flat: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if not self.has_gradient:
            flat = without_gradient(flat)
        if self._is_raw:
            flat = flat.view(self.dtype)
        return (flat if len(flat) == math.prod(shape) else flat[: math.prod(shape)]).view(shape)

    @property
    def _is_raw(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def _length(self) -> int:
        return math.ceil(self.elements * self.dtype.itemsize / _RAW.itemsize) if self._is_raw else self.elements


def without_gradient(received: torch.Tensor) -> torch.Tensor:
    """Detach a received tensor. If torch means to send its gradient back all the same, it finds zeros."""
    if received.requires_grad:
        received.grad = torch.zeros_like(received)
    return received.detach()
