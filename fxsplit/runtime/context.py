"""What generated code needs besides tensors: this call's sizes, and random numbers that can be drawn again."""

from __future__ import annotations

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fxsplit.capture.sizes import evaluate

# All CPU workers draw from torch's one CPU generator.
_DRAWING = threading.RLock()


@dataclass
class Context:
    """One run of one graph.

    Attributes:
        rows: The number of samples in each micro-batch.
        seed: Fixes a CPU worker's draws, whichever worker reaches the generator first.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    rows: tuple[int, ...] = (1,)
    seed: int | None = None
    _remembered: dict[str, torch.Tensor] = field(default_factory=dict)

    def size(self, source: str) -> Any:
        return evaluate(source, self.sizes)

    def autocast(self, dtype: torch.dtype | None, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return op(*args, **kwargs)
        with torch.autocast(_device_of(args, kwargs).type, dtype, cache_enabled=False):
            return op(*args, **kwargs)

    def draw(self, key: str, dtype: torch.dtype | None, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a random op. With the same ``key`` again, it draws the same numbers."""
        device = _device_of(args, kwargs)
        with _DRAWING:
            if self.seed is not None and device.type == "cpu":
                state = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {key}".encode())).get_state()
            elif key in self._remembered:
                state = self._remembered[key]
            else:
                self._remembered[key] = random_state(device)
                return self.autocast(dtype, op, *args, **kwargs)
            with drawing_from({device: state}):
                return self.autocast(dtype, op, *args, **kwargs)

    def first_time_only(self, key: str, buffer: torch.Tensor) -> torch.Tensor:
        """A buffer to update, such as batch norm's mean. A recomputation gets a copy of it as it was."""
        if key in self._remembered:
            return self._remembered[key].clone()
        self._remembered[key] = buffer.clone()
        return buffer


def recompute(region: torch.nn.Module, context: Context, buffers: Sequence[torch.Tensor], *inputs: torch.Tensor) -> Any:
    """Run ``region`` without keeping its activations. The context repeats its random draws.

    It updates ``buffers``, which therefore bypass the checkpoint's check that its inputs do not change.
    """
    run = functools.partial(region.forward, context, *buffers)
    return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def drawing_from(states: Mapping[torch.device, torch.Tensor]) -> Iterator[None]:
    """Draw from earlier states of the devices' generators, and leave them as they are now."""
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


def _device_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.device:
    operands = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg]))
    return kwargs.get("device") or next(each.device for each in operands if isinstance(each, torch.Tensor))
