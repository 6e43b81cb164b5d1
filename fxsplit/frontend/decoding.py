"""What the steps of one ``generate`` share: the first step's plan, and the room that it left for the KV cache."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.devices import Device
from fxsplit.errors import DoesNotFitError
from fxsplit.integrations import Lengths
from fxsplit.plans import Plan
from fxsplit.residency.demand import Fit


class Generation(threading.local):
    """This thread's running ``generate``. ``first_step`` is the module whose next call is that."""

    is_on = False
    first_step: nn.Module | None = None
    lengths: Lengths | None = None
    plan: Plan | None = None
    fit: Fit | None = None

    def lack_of_room(self, inputs: Inputs, devices: Sequence[Device]) -> Fallback | None:
        """A graph holds the old cache until it has made all of the new one. The model's Python holds one layer's."""
        if self.fit is None or not self.fit.margins:
            return None
        held, room = Counter[torch.device](), Counter[torch.device]()
        for tensor in inputs.cached_tensors:
            held[tensor.device] += tensor.nbytes
        for device, margin in zip(devices, self.fit.margins, strict=True):
            room[device.location] += margin.cache_room_bytes
        full = next((device for device in room if held[device] > room[device]), None)
        if full is not None and self.fit.must_stop_early:
            tokens = max(tensor.shape[-2] for tensor in inputs.cached_tensors)
            raise DoesNotFitError(
                f"The answer had not ended after {tokens:,} tokens with the prompt, and {full} has no room for "
                "a longer KV cache. Lower max_new_tokens, generate for fewer prompts at a time, or add a device.",
                held[full],
                room[full],
            )
        if any(2 * held[device] > room[device] for device in room):
            return Fallback("has a KV cache that takes over half of the memory that is left", saves_memory=True)
        return None
