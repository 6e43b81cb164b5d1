"""The kernels that CUDA would choose for an op, for cards that are only in the catalogue.

Such cards are costed on fake CPU tensors, since without a driver fake CUDA tensors have no backward pass and get
no fused attention. Most ops run like kernels on both kinds of device. Those that do not are replaced here.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from cost_models.catalogue import Card
from fxsplit._compat import torch_private as private
from fxsplit.measure.cases import Case

aten = torch.ops.aten

_MAX_FLASH_WIDTH = 256
_EFFICIENT_TAKES_GROUPED_HEADS = torch.__version__ >= "2.14"


def as_on(card: Card, case: Case) -> Case:
    """``case``, with an op that has the kernels which ``card`` would run."""
    # Flash attention and bfloat16 both came with Ampere.
    since_ampere = card.bfloat16_tflops is not None
    stand_ins: dict[Any, Any] = {
        aten.scaled_dot_product_attention.default: functools.partial(_attention, since_ampere),
        aten.dropout.default: _dropout,
        aten.rms_norm.default: _rms_norm,
    }
    if case.target not in stand_ins:
        return case
    return replace(case, key=f"{case.key} on a card, {since_ampere=}", target=stand_ins[case.target])


def _attention(
    since_ampere: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()).detach(), -torch.inf)
    dtypes = torch.float32, torch.float16, *([torch.bfloat16] if since_ampere else [])
    if query.dim() == key.dim() == 4 and query.dtype in dtypes:
        fits_flash = query.dtype.itemsize == 2 and query.shape[-1] == value.shape[-1] <= _MAX_FLASH_WIDTH
        if since_ampere and fits_flash and attn_mask is None:
            return private.flash_attention(query, key, value, dropout_p, is_causal)[0]
        if query.shape[:2] == key.shape[:2] or (enable_gqa and _EFFICIENT_TAKES_GROUPED_HEADS):
            bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
            return private.efficient_attention(query, key, value, bias, query.requires_grad, dropout_p, is_causal)[0]
    return private.plain_attention(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa)[0]


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """One kernel, which keeps a mask of one byte for each element."""
    return torch.native_dropout(input, p, train)[0] if train and p > 0 else input


def _rms_norm(
    input: torch.Tensor, normalized_shape: list[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    """CUDA runs it with layer norm's kernels."""
    return torch.layer_norm(input, normalized_shape, weight)
