"""The fixed memory of one tensor of a KV cache."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.replay.padding import TOKENS


class CacheBuffer:
    """The cache holds views of it while steps are replayed. No token that a view shows is ever overwritten.

    Attributes:
        memory: It is zero after the last token.
        users: How many of the recording's own tensors share that memory.
    """

    def __init__(self, like: Tensor, shape: Sequence[int]) -> None:
        self.memory, self._is_dense = like.new_zeros(shape), like.is_contiguous()
        self.users, self._end = 1, 0
        self._lent: list[weakref.ref[Tensor]] = []

    def start_of(self, tensor: Tensor) -> int | None:
        """Where ``tensor`` begins, if it is a view that ends with the last token."""
        start, strides = self._end - tensor.shape[TOKENS], self.memory.stride()
        address = self.memory.data_ptr() + start * strides[TOKENS] * tensor.itemsize
        return start if tensor.data_ptr() == address and tensor.stride() == strides else None

    def load(self, tensor: Tensor) -> bool:
        """Copy ``tensor`` to the front. Returns False instead if someone would see that."""
        if not self.reclaim():
            return False
        end, self._end = self._end, tensor.shape[TOKENS]
        self.memory.narrow(TOKENS, 0, self._end).copy_(tensor)
        if end > self._end:
            self.memory[..., self._end :, :].zero_()
        return True

    def lend(self, length: int, end: int) -> Tensor:
        """A view of the ``length`` tokens before ``end``, which is now the last."""
        # Unlike the view, its ``data`` does not refer to ``memory``.
        view, self._end = self.memory.narrow(TOKENS, end - length, length).data, end
        self._lent = [weakref.ref(view), *(each for each in self._lent if each() is not None)]
        return view

    def reclaim(self) -> bool:
        """Give the views that are still in use their own memory. Returns False if views of those remain."""
        with contextlib.suppress(torch.OutOfMemoryError):
            for view in (each() for each in self._lent):
                if view is not None and private.storage_id(view) == private.storage_id(self.memory):
                    with torch.inference_mode(view.is_inference()):
                        view.data = self._copy_of(view)
            self._lent = []
        return private.tensors_on_storage(self.memory) <= self.users

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A tensor with no meaningful values, laid out as ``tensor`` would be without this buffer."""
        if self._is_dense:
            return self.memory.view(-1)[: tensor.numel()].view(tensor.shape)
        return self.memory.narrow(TOKENS, 0, tensor.shape[TOKENS])

    def _copy_of(self, view: Tensor) -> Tensor:
        """A full window is a slice of a longer tensor. With other strides, it would need another trace."""
        if self._is_dense:
            return view.detach().clone()
        return torch.cat([view.narrow(TOKENS, 0, 1), view], TOKENS).narrow(TOKENS, 1, view.shape[TOKENS]).data
