"""Captures functions as the graphs of one device."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fxsplit._compat.features import find
from fxsplit.devices import Device, made_current

T = TypeVar("T")

#: Before this release, a capture makes random ops fail on all other threads.
RECORDS_BESIDE_THREADS = torch.__version__ >= "2.14"
_end_pool = find("torch:_C._cuda_endAllocateToPool", otherwise=lambda *_: None)
_IDLE_STREAMS: defaultdict[torch.device, list[torch.Stream]] = defaultdict(list)


def can_record(device: Device) -> bool:
    """CUDA has a class of its own, and does not implement ``torch.accelerator.Graph``."""
    return device.takes_loads and (device.location.type == "cuda" or hasattr(torch.accelerator, "Graph"))


class DeviceGraphs:
    """Graphs that are replayed in the order of their capture, and so can share their temporaries' memory.

    They have a stream to themselves, because destroying a graph frees the cuBLAS workspace of the stream that
    captured it, which other graphs from that stream would go on using.
    """

    def __init__(self, location: torch.device) -> None:
        self._location, idle = location, _IDLE_STREAMS[location]
        self._stream = idle.pop() if idle else torch.Stream(location)
        self._pool: Any = torch.cuda.graph_pool_handle() if location.type == "cuda" else None
        weakref.finalize(self, idle.append, self._stream)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What replays ``function``, and the tensors that each replay fills. ``function`` also runs once."""
        with made_current(self._location), contextlib.ExitStack() as stack:
            own = torch.accelerator.current_stream()
            self._stream.wait_stream(own)
            stack.callback(own.wait_stream, self._stream)
            stack.callback(torch.accelerator.set_stream, own)
            torch.accelerator.set_stream(self._stream)
            # Libraries set themselves up at their first use on a stream, which a capture does not allow.
            function()
            # Nor does it allow another graph to be destroyed.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            try:
                graph, results = self._capture(function)
            except Exception:
                self._recover()
                raise
        self._pool = graph.pool()
        return graph.replay, results

    def _capture(self, function: Callable[[], T]) -> tuple[Any, T]:
        settings: dict[str, Any] = {"pool": self._pool, "capture_error_mode": "thread_local"}
        is_cuda = self._location.type == "cuda"
        graph: Any = torch.cuda.CUDAGraph() if is_cuda else torch.accelerator.Graph(**settings)
        # The generator's tensors are made here, and later captures write to them in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(**settings if is_cuda else {})
        try:
            results = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph, results

    def _recover(self) -> None:
        """Older releases leave CUDA's allocator in a capture that failed, and its generator until one succeeds."""
        if self._location.type == "cuda":
            with contextlib.suppress(RuntimeError):
                _end_pool(self._location.index, self._pool)
            self._pool = None
            with contextlib.suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._location))
