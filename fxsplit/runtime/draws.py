"""Random numbers that can be drawn again: from a seed, or from a generator's earlier state.

To repeat a call's dropout, ``checkpoint`` and the like restore the generators of the CPU and of the inputs' device. So
all that a call draws on its other devices has to follow from those.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from fxsplit._compat.torch_private import new_generator
from fxsplit.devices import CPU

#: Held by a thread that swaps or records a generator's state. All CPU workers share torch's one CPU generator.
DRAWING = threading.RLock()


def fingerprint(device: torch.device) -> int:
    """A number that stands for the present state of a device's generator. The host does not wait for the device."""
    state = random_state(device)
    return _digest(ctypes.string_at(state.data_ptr(), state.numel()))


def new_seed(device: torch.device = CPU) -> int:
    """A seed that follows from the state of a device's generator, which then moves on."""
    with DRAWING:
        seed = fingerprint(device)
        # A dropout, because that is sure to draw on the device itself.
        torch.native_dropout(torch.zeros(1, dtype=torch.float32, device=device), 0.5, True)
    return seed


@contextlib.contextmanager
def following(home: torch.device | None, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seed the accelerators among ``devices`` from ``home``'s generator, which moves on only if one of them draws."""
    home = home_generator(home)
    if others := [device for device in devices if device.type != "cpu" and device != home]:
        start = fingerprint(home)
        with drawing_from({device: _seeded_state(device, f"{start} {device}") for device in others}):
            # A backend may have one generator for all its devices, which then needs no help.
            if are_separate := fingerprint(home) == start:
                before = list(map(fingerprint, others))
                yield
                if list(map(fingerprint, others)) != before:
                    new_seed(home)
        if are_separate:
            return
    yield


def home_generator(device: torch.device | None) -> torch.device:
    """The device whose generator a caller saves, if its inputs are on ``device``."""
    return CPU if device is None or device.type in ("cpu", "meta") else device


def seeded(op: Callable[..., Any], device: torch.device, seed: int, key: str) -> Callable[..., Any]:
    """``op`` as a function whose random numbers depend on ``seed`` and ``key`` alone, whenever and wherever it runs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with DRAWING, drawing_from({device: _seeded_state(device, f"{seed} {key}")}):
            return op(*args, **kwargs)

    return run


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def replayable_state(device: torch.device) -> torch.Tensor:
    """The generator's state, for work that is about to run and will be repeated under ``drawing_from``."""
    state = random_state(device)
    # cuDNN keeps a state of its own for an RNN's dropout, and takes a new one from the generator only once that is set.
    if device.type != "cpu":
        _set_random_states({device: state})
    return state


@contextlib.contextmanager
def drawing_from(states: Mapping[torch.device, torch.Tensor]) -> Iterator[None]:
    """Draw from earlier states of the devices' generators, and then put back the present ones."""
    now = {device: random_state(device) for device in states}
    try:
        _set_random_states(states)
        yield
    finally:
        _set_random_states(now)


def _seeded_state(device: torch.device, text: str) -> torch.Tensor:
    return new_generator(device).manual_seed(_digest(text.encode())).get_state()


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def _set_random_states(states: Mapping[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
