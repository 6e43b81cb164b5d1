"""Keeps the KV cache of a running ``generate`` within the room that its first step was given."""

from __future__ import annotations

from collections import Counter

import torch

from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.errors import DoesNotFitError
from fxsplit.residency.demand import Budget


def lack_of_room(budget: Budget, inputs: Inputs) -> Fallback | None:
    """A graph holds the old cache until it has made all of the new one. The model's Python holds one layer's."""
    held, room = Counter[torch.device](), budget.cache_room
    for tensor in inputs.cached_tensors:
        held[tensor.device] += tensor.nbytes
    full = next((device for device in room if held[device] > room[device]), None)
    if full is not None and budget.must_stop_early:
        tokens = max(tensor.shape[-2] for tensor in inputs.cached_tensors)
        raise DoesNotFitError(
            f"The answer had not ended after {tokens:,} tokens with the prompt, and {full} has no room for "
            "a longer KV cache. Lower max_new_tokens, generate for fewer prompts at a time, or add a device.",
            held[full],
            room[full],
        )
    if any(2 * held[device] > room[device] for device in room):
        return Fallback("has a KV cache that takes over half of the memory that is left", is_chosen=True)
    return None
