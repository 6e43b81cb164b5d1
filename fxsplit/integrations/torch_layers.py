"""Keeps ``nn.TransformerEncoder``'s result, which would change under the function mode that fxsplit runs it in."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import nn


def finish_call(module: nn.Module, result: Any) -> Any:
    """The ``result`` of a call of ``module``, as it would be without the mode.

    In inference, ``nn.TransformerEncoder`` skips padded positions, and its layers give zeros for them. A mode makes it
    take its ordinary path, which computes them like any others.
    """
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return result
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in frames if frame.f_code is nn.TransformerEncoder.forward.__code__), None)
    # The encoder says why it left the fast path. It would have asked about gradients next.
    state = caller.f_locals if caller else {}
    if "has_torch_function" not in state.get("why_not_sparsity_fast_path", ""):
        return result
    if torch.is_grad_enabled() and any(each.requires_grad for each in state["tensor_args"]):
        return result
    padded = state["src_key_padding_mask"].bool().to(result.device)
    if state["do_mask_check"]:
        # A trace cannot check that all padding is at the ends of the sequences, so its graph does.
        padded = padded & (padded[:, 1:] >= padded[:, :-1]).all()
    return result.masked_fill(padded.unsqueeze(-1), 0)
