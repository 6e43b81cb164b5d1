"""Prefetching: which streamed weights are on a device at each moment of a pass."""

from __future__ import annotations

import bisect
import concurrent.futures
import functools
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.devices import made_current
from fxsplit.weights.origins import check_file_of


class LoadWindow:
    """Keeps the next ``size_bytes`` of the ``expected`` order of reads on the device, during one pass.

    A wrong expectation costs only time. A weight that several micro-batches read is loaded once, if all that is read
    between them fits too.

    Attributes:
        seen: The order that the pass has really taken.
    """

    def __init__(self, device: torch.device, size_bytes: int, expected: Sequence[Tensor]) -> None:
        self.seen: list[Tensor] = []
        self._device, self._size_bytes, self._expected = device, size_bytes, expected
        self._positions: dict[Tensor, list[int]] = defaultdict(list)
        for position, weight in enumerate(expected):
            self._positions[weight].append(position)
        self._next = self._furthest = 0
        self._loads: dict[Tensor, _Copy] = {}
        self._in_use: dict[Tensor, None] = {}
        #: Weights that were read out of turn, latest first. A loop over experts will read them again.
        self._strays: dict[Tensor, None] = {}
        self._lock = threading.RLock()

    def take(self, weight: Tensor) -> Tensor:
        with self._lock:
            self.seen.append(weight)
            self._move_past(weight)
            self._in_use[weight] = None
            self.fill()
            return self._loads[weight].open()

    def release(self, weight: Tensor) -> None:
        with self._lock:
            self._in_use.pop(weight, None)
            self.fill()

    def forget(self, weight: Tensor) -> None:
        """Drop a copy that is out of date."""
        with self._lock:
            if weight in self._loads:
                self._loads.pop(weight).discard()

    def fill(self) -> None:
        """Hold what is in use, and then as many of the weights that come next as there is room for."""
        # Loads are no ops of the model, so a dispatch mode that records those must not see them.
        with self._lock, private.without_python_dispatch():
            wanted = dict(self._in_use)
            room_bytes = self._size_bytes - sum(weight.nbytes for weight in wanted)
            for weight in chain(self._strays, islice(self._expected, self._next, None)):
                if weight not in wanted:
                    if (room_bytes := room_bytes - weight.nbytes) < 0:
                        break
                    wanted[weight] = None
            self._strays = {weight: None for weight in self._strays if weight in wanted}
            for weight in self._loads.keys() - wanted.keys():
                self.forget(weight)
            for weight in wanted:
                if weight not in self._loads:
                    self._loads[weight] = _Copy(weight.data, self._device)

    def close(self) -> None:
        """Drop all copies, and wait until none is under way: the caller may write to the weights next."""
        with self._lock:
            for weight in list(self._loads):
                self.forget(weight)
        with made_current(self._device):
            _side_stream(self._device).synchronize()

    def _move_past(self, weight: Tensor) -> None:
        positions = self._positions.get(weight, [])
        if positions:
            self._next = positions[min(bisect.bisect_left(positions, self._next), len(positions) - 1)] + 1
        if positions and self._next > self._furthest:
            self._furthest, self._strays = self._next, {}
        else:
            self._strays = {weight: None} | self._strays


class _Copy:
    """A weight's copy on a side stream, into memory that is allocated on the compute stream.

    Memory of the side stream could be reused only after the device had finished with it, so its pool would grow as far
    as the host runs ahead. In return, the copy must wait for the queued work, which may still read that memory.
    """

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self._side, self._arrival = _side_stream(device), concurrent.futures.Future[torch.Event]()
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
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


@functools.cache
def _thread_of(device: torch.device) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, f"fxsplit loads {device}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_of.cache_clear)
