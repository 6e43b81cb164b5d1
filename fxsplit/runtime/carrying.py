"""What a part of a sequence needs from the parts before it: their keys and values, and in backward, their gradients.

All parts write their keys into one buffer, and each reads the start of it. So a sequence keeps its keys once, however
many parts save them for backward. A stage takes the view that the previous part left, and returns a longer one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fxsplit.runtime.tapes import Gradients, Tape

#: The layers of a stage share a part's mask, for as long as any has saved it for backward.
_MASKS: weakref.WeakValueDictionary[tuple[Any, ...], torch.Tensor] = weakref.WeakValueDictionary()


def carry(
    earlier: torch.Tensor, new: torch.Tensor, dim: int, start: int, total: int, padded: bool, repeats: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Append ``new``, which begins at token ``start`` of ``total``. Return what to pass on, and what to read.

    See ``passes.placements.Prefix`` for the other arguments.
    """
    if new.shape[dim] == total:
        return new, new
    state = _Append.apply(earlier, new[:, ::repeats] if repeats > 1 else new, dim, start, total, padded)
    return state, state.repeat_interleave(repeats, 1) if repeats > 1 else state


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, earlier: torch.Tensor, new: torch.Tensor, dim: int, start: int, total: int, padded: bool
    ) -> torch.Tensor:
        ctx.dim, ctx.start, ctx.length, ctx.padded = dim, start, new.shape[dim], padded
        shape = [total if at == dim else size for at, size in enumerate(new.shape)]
        # Through `.data`, autograd does not take the write for a change to what earlier parts have saved.
        if start:
            buffer = earlier.data.as_strided(shape, earlier.stride())
        else:
            buffer = new.new_zeros(shape) if padded else new.new_empty(shape)
        buffer.narrow(dim, start, ctx.length).copy_(new)
        return buffer.data if padded else buffer.narrow(dim, 0, start + ctx.length).data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        earlier = None if not ctx.start else gradient if ctx.padded else gradient.narrow(ctx.dim, 0, ctx.start)
        return earlier, gradient.narrow(ctx.dim, ctx.start, ctx.length), None, None, None, None


def with_earlier_keys(attention: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Causal ``scaled_dot_product_attention``, for the queries of the last tokens that have keys."""

    def run(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        queries, keys = query.shape[-2], key.shape[-2]
        if attn_mask is not None:
            return attention(query, key, value, attn_mask[..., :keys], dropout_p, **options)
        if queries == keys:
            return attention(query, key, value, None, dropout_p, is_causal, **options)
        if query.is_cuda and _has_fused_kernel(query, key, value, dropout_p, options.get("enable_gqa", False)):
            # Imported late, because it imports torch's compiler.
            from torch.nn.attention.bias import causal_lower_right

            # The bias is a tensor of which only these attributes are read, but it allocates the sizes it is made with.
            bias = causal_lower_right(0, 0)
            bias.seq_len_q, bias.seq_len_kv = queries, keys
            return F.scaled_dot_product_attention(query, key, value, bias, dropout_p, **options)
        return attention(query, key, value, _mask(query, keys), dropout_p, **options)

    return run


def _has_fused_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, gqa: bool) -> bool:
    cuda = torch.backends.cuda
    parameters = cuda.SDPAParams(query, key, value, None, dropout, False, gqa)
    return cuda.can_use_flash_attention(parameters) or cuda.can_use_efficient_attention(parameters)


def _mask(query: torch.Tensor, keys: int) -> torch.Tensor:
    """``is_causal`` would line the queries up with the first keys. This lines them up with the last."""
    shape = query.shape[-2], keys
    key = shape, query.dtype, query.device, torch.is_inference_mode_enabled()
    mask = _MASKS.get(key)
    if mask is None:
        mask = _MASKS[key] = query.new_full(shape, -torch.inf).triu_(keys - shape[0] + 1)
    return mask


class Carried:
    """The state of one stage during one call. Forward passes it from first part to last, and backward the other way."""

    def __init__(self, count: int, parts: int) -> None:
        self._count, self._parts = count, parts
        self._state = [(torch.empty(0, device="cpu"), False)] * count
        self._gradients: Gradients = [None] * count

    def take(self, tape: Tape, anchor: torch.Tensor) -> list[torch.Tensor]:
        """The state, as inputs of ``tape``. Their keys are negative, unlike those of the values between stages."""
        state, self._state = self._state, []
        return [tape.watch(each, ~at, anchor) if watched else each for at, (each, watched) in enumerate(state)]

    def keep(self, outputs: Sequence[torch.Tensor], microbatch: int) -> None:
        """Keep the last of a stage's ``outputs``, which are its new state."""
        if microbatch + 1 < self._parts:
            self._state = [(each.detach(), each.requires_grad) for each in outputs[len(outputs) - self._count :]]

    def take_gradients(self) -> Gradients:
        gradients, self._gradients = self._gradients, [None] * self._count
        return gradients

    def keep_gradients(self, tape: Tape) -> None:
        self._gradients = [tape.gradients.pop(~at, None) for at in range(self._count)]
