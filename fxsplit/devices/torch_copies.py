"""Copies between the devices that torch drives in this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit._compat import torch_private as private


def made_current(location: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make an accelerator this thread's current device for a while. For the CPU, do nothing."""
    return torch.accelerator.device_index(None if location.type == "cpu" else location.index)


def transfer(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy ``tensor`` to ``device``, differentiably."""
    if private.is_transformed(tensor) and tensor.device != device:
        # Autograd cannot hand the gradient of such a tensor straight from one accelerator's stream to another's.
        return tensor.cpu().to(device)
    # The host must wait for a copy to its own memory, and for one from memory that it could overwrite first.
    waits = device.type == "cpu" or (tensor.is_cpu and tensor.is_pinned())
    return tensor.to(device, non_blocking=not waits)


@dataclass(frozen=True)
class Parcel:
    """A tensor that may still be on its way."""

    tensor: torch.Tensor
    arrival: torch.Event | None = None

    def open(self) -> torch.Tensor:
        """The tensor, safe to use on its device's current stream."""
        if self.arrival is None:
            return self.tensor
        if self.tensor.is_cpu:
            self.arrival.synchronize()
            return self.tensor
        with made_current(self.tensor.device):
            stream = torch.accelerator.current_stream()
            stream.wait_event(self.arrival)
            # It was allocated on the side stream, which could otherwise reuse it while this one still reads.
            self.tensor.record_stream(stream)
        return self.tensor


def send(tensor: torch.Tensor, device: torch.device) -> Parcel:
    """Start copying ``tensor``, after the work that is queued on its device now. No gradient flows back."""
    source = tensor.device
    if source == device or "mps" in (source.type, device.type):
        return Parcel(tensor.to(device))
    if tensor.is_cpu:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    streams = _side_streams(source, device)
    own = [torch.accelerator.current_stream(stream.device) for stream in streams]
    # Setting a stream also selects its device. `with stream:` would then select the earlier one in a way that
    # creates a CUDA context on it, even if that is a GPU 0 which the user left out.
    with made_current(streams[0].device):
        if not tensor.is_cpu:
            streams[0].wait_stream(own[0])
            tensor.record_stream(streams[0])
        try:
            # A copy occupies the current stream at both ends. On the compute streams it would stall both devices.
            for stream in streams:
                torch.accelerator.set_stream(stream)
            return Parcel(tensor.to(device, non_blocking=True), streams[-1].record_event())
        finally:
            for stream in own:
                torch.accelerator.set_stream(stream)


def wait_for_sends(locations: Sequence[torch.device]) -> None:
    """Make later work on each of these devices wait for the copies that it is sending to the others."""
    for source, target in itertools.permutations(dict.fromkeys(locations), 2):
        if source.type != "cpu" and "mps" not in (source.type, target.type):
            with made_current(source):
                torch.accelerator.current_stream().wait_stream(_side_streams(source, target)[0])


@functools.cache
def _side_streams(source: torch.device, target: torch.device) -> list[torch.Stream]:
    """A stream at each end of this direction of a link, so that no other link's copies hold it up."""
    return [torch.Stream(end) for end in (source, target) if end.type != "cpu"]
