"""Copies between devices."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

import torch

from fxsplit import torch_private as private
from fxsplit.remote import transfers as remote


def transfer(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Copy ``tensor`` to ``device``, differentiably. This is the target of a graph's transfer nodes."""
    device = torch.device(device)
    if remote.is_remote_copy(tensor, device):
        return remote.transfer(tensor, device)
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
        else:
            stream = torch.accelerator.current_stream(self.tensor.device)
            stream.wait_event(self.arrival)
            # It was allocated on the side stream, which could otherwise reuse it while this one still reads.
            self.tensor.record_stream(stream)
        return self.tensor


def send(tensor: torch.Tensor, device: torch.device) -> Parcel | remote.Delivery:
    """Start copying ``tensor``, after the work that is queued on its device now. No gradient flows back."""
    if remote.is_remote_copy(tensor, device):
        return remote.send(tensor, device)
    source = tensor.device
    if source == device or "mps" in (source.type, device.type):
        return Parcel(tensor.to(device))
    if tensor.is_cpu:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    streams = _side_streams(source, device)
    if source.type != "cpu":
        streams[0].wait_stream(torch.accelerator.current_stream(source))
        tensor.record_stream(streams[0])
    # A copy occupies the current stream at both ends. On the compute streams it would stall both devices.
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(stream)
        copy = tensor.to(device, non_blocking=True)
    return Parcel(copy, streams[-1].record_event())


@functools.cache
def _side_streams(source: torch.device, target: torch.device) -> list[torch.Stream]:
    """A stream at each end of this direction of a link, so that no other link's copies hold it up."""
    return [torch.Stream(end) for end in (source, target) if end.type != "cpu"]
