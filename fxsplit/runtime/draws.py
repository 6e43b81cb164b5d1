"""Random numbers that can be drawn again: from a seed, or from a generator's earlier state."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fxsplit._compat.torch_private import new_generator

#: Held by a thread that swaps or records a generator's state. All CPU workers share torch's one CPU generator.
DRAWING = threading.RLock()


def new_seed() -> int:
    """A seed from torch's CPU generator, so that ``torch.manual_seed`` governs all that is drawn from it."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def seeded(op: Callable[..., Any], device: torch.device, seed: int, key: str) -> Callable[..., Any]:
    """``op`` as a function whose random numbers depend on ``seed`` and ``key`` alone, whenever and wherever it runs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        generator = new_generator(device).manual_seed(zlib.crc32(f"{seed} {key}".encode()))
        with DRAWING, drawing_from({device: generator.get_state()}):
            return op(*args, **kwargs)

    return run


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def drawing_from(states: Mapping[torch.device, torch.Tensor]) -> Iterator[None]:
    """Draw from earlier states of the devices' generators, and then put back the present ones."""
    now = {device: random_state(device) for device in states}
    try:
        _set_random_states(states)
        yield
    finally:
        _set_random_states(now)


def _set_random_states(states: Mapping[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
