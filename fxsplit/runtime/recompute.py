"""Runs a region of a graph without keeping its activations. Backward runs it again."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from fxsplit.runtime.draws import DRAWING, drawing_from, replayable_state


def recompute(
    region: GraphModule, drawing_on: Sequence[torch.device], buffers: Sequence[torch.Tensor], *operands: Any
) -> Any:
    """``region(*buffers, *operands)`` under a checkpoint, which runs it again from the same buffers and random state.

    Args:
        drawing_on: The devices whose own generators the region draws from.
        buffers: What it updates in place, such as batch norm's mean. The second run updates copies.
    """
    if not (drawing_on or buffers):
        return _checkpoint(region.forward, operands)
    found: list[Any] = []

    def run(*operands: Any) -> Any:
        with DRAWING if drawing_on else contextlib.nullcontext():
            if not found:
                found.extend([{at: replayable_state(at) for at in drawing_on}, [each.clone() for each in buffers]])
                return region.forward(*buffers, *operands)
            states, values = found
            with drawing_from(states):
                return region.forward(*(each.clone() for each in values), *operands)

    # The buffers are not passed as arguments, because the checkpoint would raise once those have changed.
    return _checkpoint(run, operands)


def _checkpoint(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    try:
        return checkpoint(function, *operands, use_reentrant=False, preserve_rng_state=False)
    except BaseException as error:
        # Torch 2.11 leaves the checkpoint's hooks on this thread for as long as the error holds its frame.
        traceback.clear_frames(error.__traceback__)
        raise
