"""How many bytes each device, and the host, has for one model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fxsplit.backends.local import HOST
from fxsplit.options import Options
from fxsplit.planning.conditions import home_index

#: The host's memory beside cards from the catalogue, unless ``max_memory`` says.
_UNLIMITED_BYTES = 1 << 50


@dataclass(frozen=True)
class Situation:
    """What the devices' free memory does not show.

    Attributes:
        home: Where the inputs are.
        resident_bytes: What the model itself already holds on each device, and would give back.
        optimized_input_bytes: The size of inputs that are parameters, such as an image being painted.
        claimed_bytes: What other compiled models have planned to allocate on each device.
        shared_bytes: What other models hold or have claimed of the same ``max_memory``.
    """

    home: torch.device | None = None
    resident_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    optimized_input_bytes: int = 0
    claimed_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    shared_bytes: Mapping[torch.device, int] = field(default_factory=dict)


def device_limits(options: Options, situation: Situation) -> list[tuple[int, int]]:
    """For each device, the bytes that it has for this model, and as many of them as ``max_memory`` allows."""
    limits, home = [], home_index(options, situation.home)
    for index, device in enumerate(options.devices):
        usable, location = float(device.free_bytes()), device.location
        sharers = sum(other.location == location for other in options.devices)
        if device.card is None:
            usable += situation.resident_bytes.get(location, 0) - situation.claimed_bytes.get(location, 0)
            usable /= sharers
        usable = device.less_reserve(max(usable, 0))
        allowed = options.max_memory.get(device.name, math.inf) - situation.shared_bytes.get(location, 0) / sharers
        capacity = min(allowed, usable)
        optimized = situation.optimized_input_bytes * (1 + options.optimizer.state + options.optimizer.update)
        taken = optimized if index == home else 0
        limits.append((max(int(usable - taken), 0), max(int(capacity - taken), 0)))
    return limits


def host_capacity_bytes(options: Options, held_bytes: int) -> int:
    """The host's share for a model that holds ``held_bytes`` there now."""
    is_here = options.devices[0].card is None
    usable_bytes = int(HOST.less_reserve(HOST.free_bytes() + held_bytes)) if is_here else _UNLIMITED_BYTES
    return usable_bytes if options.host_bytes is None else min(options.host_bytes, usable_bytes)
