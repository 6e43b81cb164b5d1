"""One copy of a weight to a device, on a side stream."""

from __future__ import annotations

import concurrent.futures
import functools
import os

import torch
from torch import Tensor

from fxsplit.devices import made_current
from fxsplit.weights.origins import check_file_of


class Load:
    """An asynchronous copy into memory that is allocated on the compute stream.

    Memory of the side stream could be reused only after the device had finished with it, so its pool would grow as far
    as the host runs ahead. In return, the copy must wait for the queued work, which may still read that memory.
    """

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self._side, self._arrival = side_stream(device), concurrent.futures.Future[torch.Event]()
        self._is_awaited = False
        with made_current(device), torch.inference_mode(False):
            self._stream = torch.accelerator.current_stream()
            self._values = torch.empty_like(weight, device=device)
            room = self._stream.record_event()
        if weight.is_pinned():
            self._arrival.set_result(self._copy(weight, room))
        else:
            # A copy from pageable memory blocks the thread that issues it.
            self._arrival = _thread_of(device).submit(self._copy, weight, room)

    def open(self) -> Tensor:
        """The values, safe to use on their device's current stream."""
        stream = torch.accelerator.current_stream(self._values.device)
        with made_current(self._values.device):
            stream.wait_event(self._arrival.result())
            if stream == self._stream:
                self._is_awaited = True
            else:
                self._values.record_stream(stream)
        return self._values

    def discard(self) -> None:
        """Make it safe to free the memory, even if the values were never used."""
        if not self._is_awaited and not self._arrival.cancel():
            has_failed = self._arrival.exception() is not None
            with made_current(self._values.device):
                self._stream.wait_event(self._side.record_event() if has_failed else self._arrival.result())
        # The copying thread may hold on to this object for a moment.
        del self._values

    def _copy(self, weight: Tensor, room: torch.Event) -> torch.Event:
        check_file_of(weight)
        with made_current(self._values.device):
            own = torch.accelerator.current_stream()
            try:
                torch.accelerator.set_stream(self._side)
                self._side.wait_event(room)
                self._values.copy_(weight, non_blocking=True)
                arrival = self._side.record_event()
            finally:
                torch.accelerator.set_stream(own)
        check_file_of(weight)
        return arrival


@functools.cache
def side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


@functools.cache
def _thread_of(device: torch.device) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, f"fxsplit loads {device}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_of.cache_clear)
