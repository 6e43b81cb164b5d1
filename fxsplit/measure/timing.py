"""How long each op takes on each device: measured where it can be, and estimated where it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from cost_models.compute import Kernel
from fxsplit.devices import Device
from fxsplit.measure.cases import Case
from fxsplit.measure.clock import Clock
from fxsplit.measure.footprint import Footprint, footprint
from fxsplit.measure.probes import NO_KERNEL, or_latest, probing, time_case
from fxsplit.measure.random_ops import draws, without_dropout
from fxsplit.measure.timing_cache import Kind, Timing, load_kind, save_kind
from fxsplit.measure.values import can_make_up

#: An op that would take longer is scaled up from a smaller batch.
_MAX_OP_S = 0.3
#: What Python takes to launch one kernel, assumed for work that was not measured.
LAUNCH_HOST_S = 8e-6


class Timer(Protocol):
    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        """Timings of those cases that can be measured, and ``NO_KERNEL`` for those that the device lacks."""

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        """An estimate for work that was not measured."""


def timers_for(devices: Sequence[Device]) -> list[Timer]:
    """A timer for each device. Devices of one kind share one, so that equal devices get equal times."""
    timers: list[Timer] = []
    for index, device in enumerate(devices):
        # CPU workers share the same cores, and equal cards of the catalogue have the same figures.
        twins = (timer for other, timer in zip(devices[:index], timers, strict=True) if _same_hardware(device, other))
        timers.append(next(twins, None) or device.backend.timer(device, timers))
    return timers


def estimate(timer: Timer, work: Footprint, *, asynchronous: bool) -> Timing:
    host_s = LAUNCH_HOST_S * (len(work.forward) + len(work.backward)) if asynchronous else 0.0
    return Timing(timer.kernels_s(work.forward), timer.kernels_s(work.backward), host_s)


def _same_hardware(a: Device, b: Device) -> bool:
    return (a.location, a.threads, a.card) == (b.location, b.threads, b.card)


def calibrated(device: Device, earlier: Sequence[Timer]) -> Timer:
    """A timer that measures on a device of this machine."""
    clock = Clock(device)
    kind = Kind(device.label, *or_latest(lambda: (probing(device, clock.calibrate), clock.is_exact), device))
    for timer in earlier:
        if isinstance(timer, _Stopwatch) and timer.kind.matches(kind):
            if device.free_bytes() > timer.device.free_bytes():
                timer.device, timer.clock = device, clock
            return timer
    return _Stopwatch(device, clock, load_kind(kind))


class Estimator:
    """A timer that goes by a card's published figures."""

    def __init__(self, device: Device) -> None:
        assert device.card is not None
        self._device, self._card = device, device.card

    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        timings = {}
        for case in cases:
            timings[case] = estimate(self, footprint(case, self._device), asynchronous=True)
            advance()
        return timings

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self._card.time_s(kernels)


class _Stopwatch:
    def __init__(self, device: Device, clock: Clock, kind: Kind) -> None:
        self.device, self.clock, self.kind = device, clock, kind

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self.kind.roofline.time_s(kernels)

    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        timings, count = {}, len(self.kind.timings)
        for case in cases:
            if timing := self.kind.timings.get(case.key) or self._measure(case):
                timings[case] = timing
                if timing != NO_KERNEL:
                    self.kind.timings[case.key] = timing
            advance()
        if len(self.kind.timings) > count:
            save_kind(self.kind)
        return timings

    def _measure(self, case: Case) -> Timing | None:
        if case.lacks_kernel(self.device.location):
            return NO_KERNEL
        if draws(case) and self.device.is_accelerator:
            return self._with_dropout_estimated(case)
        if not (can_make_up(case) and self._is_affordable(case)):
            return None
        return probing(self.device, time_case, case, self.clock, self.device)

    def _with_dropout_estimated(self, case: Case) -> Timing | None:
        """Time the op without dropout, and add an estimate for that. Real dropout would use the user's generator."""
        if (plain := without_dropout(case)) is None or (timing := self._measure(plain)) in (None, NO_KERNEL):
            return None
        assert timing is not None
        full, less = (estimate(self, footprint(each, self.device), asynchronous=True) for each in (case, plain))
        return Timing(*(own + max(a - b, 0.0) for own, a, b in zip(timing, full, less, strict=True)))

    def _is_affordable(self, case: Case) -> bool:
        operand_bytes = sum(operand.size_bytes for operand in case.operands)
        free_bytes = self.device.free_bytes()
        # No op on such small operands is expensive, so skip the run on fake tensors.
        if 0 < operand_bytes < min(1 << 16, math.isqrt(free_bytes)):
            return True
        work = footprint(case, self.device)
        # The probe also holds a gradient for the result, and the previous run's result.
        needed_bytes = 2 * (operand_bytes + work.saved_bytes + work.forward_bytes) + work.scratch_bytes
        return needed_bytes < free_bytes and self.kernels_s(work.forward + work.backward) < _MAX_OP_S
