"""How long each op takes on each device: measured where it can be, and estimated where it cannot."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch

from cost_models.compute import Kernel
from fxsplit import torch_private as private
from fxsplit.devices import Device
from fxsplit.measure.cache import Kind, Timing, load_kind, save_kind
from fxsplit.measure.cases import Case
from fxsplit.measure.clock import Clock
from fxsplit.measure.footprint import Footprint, footprint
from fxsplit.remote.probes import RemoteTimer
from fxsplit.runtime.workers import run_on

#: An op that would take longer is scaled up from a smaller batch.
_MAX_OP_S = 0.3
#: What Python takes to launch one kernel, assumed for devices that are not here.
_LAUNCH_HOST_S = 8e-6


class Timer(Protocol):
    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        """Timings of those cases that can be measured."""

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        """An estimate for work that was not measured."""


def timers_for(devices: Sequence[Device]) -> list[Timer]:
    """A timer for each device. Devices of one kind share one, so that equal devices get equal times."""
    timers: list[Timer] = []
    for index, device in enumerate(devices):
        # CPU workers are the same cores, and cards are the same figures.
        twins = (timer for other, timer in zip(devices[:index], timers, strict=True) if _same_hardware(device, other))
        timers.append(next(twins, None) or (_Estimator(device) if device.card else _calibrate(device, timers)))
    return timers


def estimate(timer: Timer, work: Footprint, *, asynchronous: bool) -> Timing:
    host_s = _LAUNCH_HOST_S * (len(work.forward) + len(work.backward)) if asynchronous else 0.0
    return Timing(timer.kernels_s(work.forward), timer.kernels_s(work.backward), host_s)


def _same_hardware(a: Device, b: Device) -> bool:
    return (a.location, a.threads, a.card) == (b.location, b.threads, b.card)


def _calibrate(device: Device, earlier: Sequence[Timer]) -> Timer:
    if device.remote:
        return RemoteTimer(device.remote)
    with _probing(device):
        clock = Clock(device)
        kind = Kind(device.label, run_on(device, clock.calibrate), clock.is_exact)
    for timer in earlier:
        if isinstance(timer, _Stopwatch) and timer.kind.matches(kind):
            timer.device = max(timer.device, device, key=Device.free_bytes)
            return timer
    return _Stopwatch(device, load_kind(kind))


class _Estimator:
    def __init__(self, device: Device) -> None:
        assert device.card is not None
        self._location, self._card = device.location, device.card

    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        timings = {}
        for case in cases:
            timings[case] = estimate(self, footprint(case, self._location), asynchronous=True)
            advance()
        return timings

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self._card.time_s(kernels)


class _Stopwatch:
    def __init__(self, device: Device, kind: Kind) -> None:
        self.device, self.kind = device, kind

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self.kind.roofline.time_s(kernels)

    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        known = self.kind.timings
        if new := [case for case in cases if case.key not in known and self._is_affordable(case)]:
            with _probing(self.device):
                clock = run_on(self.device, self._start_clock)
                for case in new:
                    if timing := run_on(self.device, _time, case, clock, self.device):
                        known[case.key] = timing
                    advance()
            save_kind(self.kind)
        return {case: known[case.key] for case in cases if case.key in known}

    def _start_clock(self) -> Clock:
        clock = Clock(self.device)
        clock.calibrate()
        return clock

    def _is_affordable(self, case: Case) -> bool:
        # Without a result there is nothing to time, and an assertion would fail on made-up values.
        if "assert" in case.key:
            return False
        operand_bytes = sum(math.prod(operand.shape) * operand.dtype.itemsize for operand in case.operands)
        if 0 < operand_bytes < 1 << 16:
            return True
        work = footprint(case, self.device.location)
        needed_bytes = 2 * (operand_bytes + work.saved_bytes + work.scratch_bytes)
        return needed_bytes < self.device.free_bytes() and self.kernels_s(work.forward + work.backward) < _MAX_OP_S


def _time(case: Case, clock: Clock, device: Device) -> Timing | None:
    """None if the op does not run on made-up values, or does not fit after all."""
    results: list[torch.Tensor] = []

    def forward() -> None:
        results[:] = run()

    def backward() -> None:
        torch.autograd.grad([results[index] for index in differentiable], wanted, gradients, allow_unused=True)

    def overhead() -> None:
        torch.autograd.grad(wanted[0], wanted[0], wanted[0])

    try:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            operands, run = case.prepare(device.location)
            forward()
            differentiable = [index for index, result in enumerate(results) if result.grad_fn is not None]
            if not differentiable:
                reading = clock.time([forward])
                return Timing(reading.device_s[0], 0.0, reading.host_s)
            wanted = [operand for operand in operands if operand.requires_grad]
            gradients = [torch.ones_like(results[index]) for index in differentiable]
            reading, idle = clock.time([forward, backward]), clock.host_time(overhead)
    except (RuntimeError, IndexError, ValueError):
        return None
    # A stage starts autograd once, not once for each op.
    forward_s, backward_s = reading.device_s
    if device.is_accelerator:
        return Timing(forward_s, backward_s, max(reading.host_s - idle, reading.host_s / 4))
    return Timing(forward_s, max(backward_s - idle, backward_s / 4))


@contextlib.contextmanager
def _probing(device: Device) -> Iterator[None]:
    accelerators = [device.location] if device.is_accelerator else []
    with (
        torch.random.fork_rng(accelerators, device_type=device.location.type),
        private.without_autocast(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
