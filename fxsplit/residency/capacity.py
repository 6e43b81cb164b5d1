"""How many bytes each device, and the host, has for one model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from fxsplit.backends.local import HOST
from fxsplit.devices import Device
from fxsplit.options import Options

#: Bytes by the ``torch.device`` that holds them.
Bytes = Mapping[torch.device, int]

#: The host's memory beside cards from the catalogue, unless ``max_memory`` says.
_UNLIMITED_BYTES = 1 << 50


def capacities(options: Options, own: Bytes, claimed: Bytes, shared: Bytes) -> list[int]:
    """What a plan may fill on each device: its free memory less a reserve, within ``max_memory``.

    Args:
        own: What the model holds now. A new plan can use that memory again.
        claimed: What is free now, but must be left for other models.
        shared: What other models take of the same ``max_memory``.
    """
    limits = []
    for device in options.devices:
        usable, location = float(device.free_bytes()), device.location
        sharers = sum(other.location == location for other in options.devices)
        if device.card is None:
            usable = (usable + own.get(location, 0) - claimed.get(location, 0)) / sharers
        allowed = options.max_memory.get(device.name, math.inf) - shared.get(location, 0) / sharers
        limits.append(max(int(min(allowed, device.less_reserve(max(usable, 0)))), 0))
    return limits


def host_capacity_bytes(options: Options, held_bytes: int) -> int:
    """The host's share for a model that holds ``held_bytes`` there now."""
    is_here = options.devices[0].card is None
    usable_bytes = int(HOST.less_reserve(HOST.free_bytes() + held_bytes)) if is_here else _UNLIMITED_BYTES
    return usable_bytes if options.host_bytes is None else min(options.host_bytes, usable_bytes)


def free_on_accelerators(devices: Sequence[Device]) -> dict[torch.device, int]:
    """The reading that each call takes. The host's free memory swings too much, and another machine's is too slow."""
    return {device.location: device.free_bytes() for device in devices if device.takes_loads}
