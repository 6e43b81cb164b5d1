"""How a value travels from one rank of a pipeline to the next.

``torch.distributed.pipelining`` wants contiguous tensors of one shape for all micro-batches, and in torch 2.11 it
wants floating-point ones, each with a gradient. So values travel flat and padded, and masks and indices as raw bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

#: What raw bytes are labelled as. They are only copied, never computed with.
_RAW = torch.float16


class FlatValue:
    """``shapes`` has the value's shape in each micro-batch. The first is the largest."""

    def __init__(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, has_gradient: bool) -> None:
        self._shapes, self._dtype, self._has_gradient = shapes, dtype, has_gradient
        self._is_raw = not (dtype.is_floating_point or dtype.is_complex)
        sent = _RAW if self._is_raw else dtype
        self._length = math.ceil(math.prod(shapes[0]) * dtype.itemsize / sent.itemsize)
        #: A meta tensor like those that ``pack`` returns.
        self.described = torch.empty(self._length, dtype=sent, device="meta", requires_grad=has_gradient)

    def pack(self, value: torch.Tensor) -> torch.Tensor:
        flat = (value if self._has_gradient else value.detach()).contiguous().view(-1)
        if self._is_raw:
            return F.pad(flat.view(torch.uint8), (0, self._length * _RAW.itemsize - flat.nbytes)).view(_RAW)
        if flat.requires_grad:
            # Gradients arrive in the same buffer at each step, and autograd may keep one as a .grad.
            flat.register_hook(torch.clone)
        return F.pad(flat, (0, self._length - len(flat))) if len(flat) < self._length else flat

    def unpack(self, flat: torch.Tensor, microbatch: int) -> torch.Tensor:
        flat, shape = flat if self._has_gradient else without_gradient(flat), self._shapes[microbatch]
        flat = flat.view(self._dtype) if self._is_raw else flat
        return (flat if len(flat) == math.prod(shape) else flat[: math.prod(shape)]).view(shape)


def without_gradient(received: torch.Tensor) -> torch.Tensor:
    """Detach a received tensor. If torch means to send its gradient back all the same, it finds zeros."""
    if received.requires_grad:
        received.grad = torch.zeros_like(received)
    return received.detach()
