"""Losses, written as one value per sample and then a reduction, so that the costly part can be pipelined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

_BY_CLASS = (F.cross_entropy, F.nll_loss)
_BY_ELEMENT = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


def is_reduced_loss(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether ``unfuse`` applies. A function mode gets all but a loss's first two arguments by name."""
    return (
        (function in _BY_CLASS or (function in _BY_ELEMENT and kwargs.get("weight") is None))
        and kwargs.get("reduction") in ("mean", "sum")
        and kwargs.get("size_average") is None
        and kwargs.get("reduce") is None
        and len(args) == 2
    )


def unfuse(loss: Callable[..., torch.Tensor], scores: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    each = loss(scores, target, **options | {"reduction": "none"})
    # The fused kernels sum in single precision at least; in half, the sum alone could overflow.
    total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
    if options["reduction"] == "sum":
        return total.to(each.dtype)
    if loss not in _BY_CLASS or target.is_floating_point():
        return (total / each.numel()).to(each.dtype)
    counted = target != options["ignore_index"]
    weights = counted if options["weight"] is None else options["weight"][target.long() * counted] * counted
    return (total / weights.sum()).to(each.dtype)
