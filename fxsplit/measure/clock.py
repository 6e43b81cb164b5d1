"""Times work on a device, apart from the time that the host takes to issue it."""

from __future__ import annotations

import functools
import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from cost_models.compute import Roofline
from fxsplit.devices import Device

#: Long enough to dwarf the noise of a clock, short enough to repeat for every op.
_ENOUGH_S = 2e-3
_MAX_SIDE = 4096
_MAX_BACKLOG = 64
_MAX_REPEATS = 6
#: An idle GPU lowers its clocks. They count as back up once it has worked for this long without getting faster.
_STEADY_S = 0.05
_MAX_WARM_UP_S = 1.0
#: Readings this close count as equal.
_SAME = 1.03

#: The latest steady time of a product, by device and size. A device that matches it needs no warming up.
_steady_s: dict[tuple[torch.device, int], float] = {}

Steps = Sequence[Callable[[], object]]


@dataclass(frozen=True)
class Reading:
    """The device's time for each step, and the Python thread's for issuing them all."""

    device_s: tuple[float, ...]
    host_s: float = 0.0


class Clock:
    """Use it on the thread that runs the device's work, with the device current."""

    def __init__(self, device: Device) -> None:
        self._location = device.location
        self._asynchronous = device.is_accelerator
        # A probe keeps three such tensors, and must fit in what is free.
        self._max_side = max(16, min(_MAX_SIDE, math.isqrt(device.free_bytes() // 64)))
        # Queued before a measurement, this gives the device a backlog: each call takes it `_lead_s` more than the host.
        self._occupy: Callable[[], object] = lambda: None
        self._lead_s = 0.0

    @property
    def is_exact(self) -> bool:
        """Whether readings are free of the host's time, and so of its noise."""
        return self._lead_s > 0

    def calibrate(self) -> Roofline:
        """The device's speed at arithmetic and at memory traffic, and its cost for any kernel."""
        side = min(128, self._max_side)
        while True:
            matrix = torch.ones(side, side, dtype=torch.float32, device=self._location)
            multiply = functools.partial(torch.mm, matrix, matrix)
            product = self.time([multiply])
            is_last = product.device_s[0] >= _ENOUGH_S or 2 * side > self._max_side
            # A device that is hardly slower than the host cannot be given a backlog.
            if not self.is_exact and product.device_s[0] > (2 * product.host_s if is_last else 10 * product.host_s):
                self._occupy, self._lead_s = multiply, product.device_s[0] - product.host_s
            if is_last:
                break
            side *= 2
        product_s = self._warm_up(multiply, side) if self.is_exact else self.time([multiply]).device_s[0]

        large, small = matrix.new_ones(min(4 * side, self._max_side) * side), matrix[0, :1]
        add_s = self.time([lambda: large + large]).device_s[0]
        launch_s = self.time([lambda: small + small]).device_s[0]
        return Roofline(2 * side**3 / product_s, 3 * large.nbytes / max(add_s - launch_s, 0.1 * add_s), launch_s)

    def time(self, steps: Steps) -> Reading:
        """The best of a few runs of ``steps``. The first run pays for kernel selection, and is not counted."""
        best = self._run(steps, 0.0)
        for run in range(5):
            began = time.perf_counter()
            again = self._run(steps, best.host_s)
            best = Reading(tuple(map(min, best.device_s, again.device_s)), min(best.host_s, again.host_s))
            # With a backlog, one reading is exact. The host's clock is noisy, and needs several.
            is_long = time.perf_counter() - began > 10 * _ENOUGH_S
            if (is_long or run > 0) if self.is_exact else (is_long and run > 0):
                break
        return Reading(tuple(max(each, 1e-9) for each in best.device_s), best.host_s)

    def issue_time(self, steps: Steps, reading: Reading) -> float:
        """The host's time to issue ``steps`` in a steady loop. In ``reading`` it had just waited, and was slower."""
        if not self._asynchronous:
            return 0.0
        repeats = min(_MAX_REPEATS, math.ceil(10 * _ENOUGH_S / sum(reading.device_s)))
        times_s = timeit.repeat(lambda: [step() for step in steps], number=1, repeat=repeats)
        torch.accelerator.synchronize(self._location)
        return min(reading.host_s, *times_s)

    def _warm_up(self, multiply: Callable[[], object], side: int) -> float:
        """The time of ``multiply`` once the device's clocks have risen."""
        best_s = self.time([multiply]).device_s[0]
        if 1 / _SAME < best_s / _steady_s.get((self._location, side), math.inf) < _SAME:
            return best_s
        began = improved = time.perf_counter()
        while (now := time.perf_counter()) < min(improved + _STEADY_S, began + _MAX_WARM_UP_S):
            again_s = self.time([multiply]).device_s[0]
            if _SAME * again_s < best_s:
                improved = now
            best_s = min(best_s, again_s)
        _steady_s[self._location, side] = best_s
        return best_s

    def _run(self, steps: Steps, expected_host_s: float) -> Reading:
        if not self._asynchronous:
            moments = [time.perf_counter()]
            for step in steps:
                step()
                moments.append(time.perf_counter())
            return Reading(tuple(end - start for start, end in pairwise(moments)))

        # With earlier work still queued, events see the device's time and none of the host's.
        if expected_host_s and self.is_exact:
            for _ in range(min(math.ceil((2 * expected_host_s + 1e-4) / self._lead_s), _MAX_BACKLOG)):
                self._occupy()
        stream = torch.accelerator.current_stream(self._location)
        events = [torch.Event(self._location, enable_timing=True) for _ in range(len(steps) + 1)]
        events[0].record(stream)
        host_s = 0.0
        for step, event in zip(steps, events[1:], strict=True):
            began = time.perf_counter()
            step()
            host_s += time.perf_counter() - began
            event.record(stream)
        events[-1].synchronize()
        return Reading(tuple(start.elapsed_time(end) / 1e3 for start, end in pairwise(events)), host_s)
