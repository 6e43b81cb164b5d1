"""How long each op takes on each device: measured where it can be, and estimated where it cannot."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch

from cost_models.catalogue import Card
from cost_models.compute import Kernel, Roofline
from cost_models.link import Link
from fxsplit.devices import Device
from fxsplit.measure.cases import Case
from fxsplit.measure.clock import Clock
from fxsplit.measure.footprint import footprint
from fxsplit.measure.probes import NO_KERNEL, or_latest, probing, time_case
from fxsplit.measure.timing_cache import Kind, Timing, load_kind, save_kind
from fxsplit.measure.values import can_make_up

#: An op that would take longer is scaled up from a smaller batch.
_MAX_OP_S = 0.3
#: What Python takes to launch one kernel, assumed for work that was not measured.
LAUNCH_HOST_S = 8e-6


class Timer:
    """Gives the times of ops on a device. This class only estimates them, and its subclasses measure.

    Attributes:
        figures: A card's published figures, or the first calibration of this kind of device.
    """

    def __init__(self, device: Device, figures: Card | Roofline) -> None:
        self.device, self.figures = device, figures

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self.figures.time_s(kernels)

    @property
    def read_s_per_byte(self) -> float:
        return self.kernels_s([Kernel(0, 1 << 30, "float32")]) / (1 << 30)

    def time(self, cases: Sequence[Case]) -> Iterator[Timing | None]:
        """Each case's timing: None if it cannot be measured, and ``NO_KERNEL`` if the device lacks its op."""
        return map(self.estimate, cases)

    def estimate(self, case: Case) -> Timing:
        work = footprint(case, self.device)
        launches = len(work.forward) + len(work.backward) if self.device.is_accelerator or self.device.card else 0
        return Timing(self.kernels_s(work.forward), self.kernels_s(work.backward), LAUNCH_HOST_S * launches)


class MeasuredElsewhere(ABC):
    """A backend whose device this process cannot time by running ops on it."""

    @abstractmethod
    def timer(self, device: Device) -> Timer: ...

    @abstractmethod
    def link(self, source: Device, target: Device) -> Link:
        """Measure a link with this device at one end."""


def timers_for(devices: Sequence[Device]) -> list[Timer]:
    """A timer for each device. Devices of one kind share one, so that equal devices get equal times."""
    # CPU workers share the same cores, and equal cards of the catalogue have the same figures.
    hardware = [(device.location, device.threads, device.card) for device in devices]
    timers: dict[object, Timer] = {}
    for key, device in zip(hardware, devices, strict=True):
        timers[key] = timers.get(key) or _timer(device, timers.values())
    release_probes(devices)
    return [timers[key] for key in hardware]


def release_probes(devices: Iterable[Device]) -> None:
    """The model's small tensors would otherwise pin the large blocks that probes leave in the allocator's cache."""
    if any(device.is_accelerator for device in devices):
        torch.accelerator.empty_cache()


def _timer(device: Device, earlier: Iterable[Timer]) -> Timer:
    """One of the ``earlier`` timers if its device is as fast, or else a new one."""
    if device.card:
        return Timer(device, device.card)
    if isinstance(device.backend, MeasuredElsewhere):
        return device.backend.timer(device)
    clock = Clock(device)
    kind = Kind(_label(device), *or_latest(lambda: (probing(device, clock.calibrate), clock.is_exact), device))
    for timer in earlier:
        if isinstance(timer, _Stopwatch) and timer.kind.matches(kind):
            if device.free_bytes() > timer.device.free_bytes():
                timer.device, timer.clock = device, clock
            return timer
    return _Stopwatch(device, clock, load_kind(kind))


def _label(device: Device) -> str:
    """The hardware's name, which alone does not tell its speed."""
    if not device.is_accelerator:
        return f"{torch.backends.cpu.get_cpu_capability()} cpu, {device.threads} threads"
    name_of = getattr(torch.get_device_module(device.location), "get_device_name", None)
    return name_of(device.location) if name_of else device.location.type


class _Stopwatch(Timer):
    """Runs ops on a device of this machine, unless their timings are in the cache on disk."""

    def __init__(self, device: Device, clock: Clock, kind: Kind) -> None:
        super().__init__(device, kind.roofline)
        self.clock, self.kind = clock, kind

    def time(self, cases: Sequence[Case]) -> Iterator[Timing | None]:
        count = len(self.kind.timings)
        for case in cases:
            timing = self.kind.timings.get(case.key) or self._measure(case)
            if timing and timing != NO_KERNEL:
                self.kind.timings[case.key] = timing
            yield timing
        if len(self.kind.timings) > count:
            save_kind(self.kind)

    def _measure(self, case: Case) -> Timing | None:
        if case.lacks_kernel(self.device.location):
            return NO_KERNEL
        if case.is_random and self.device.is_accelerator:
            return self._with_dropout_estimated(case)
        if not (can_make_up(case) and self._is_affordable(case)):
            return None
        return probing(self.device, time_case, case, self.clock, self.device)

    def _with_dropout_estimated(self, case: Case) -> Timing | None:
        """Time the op without dropout, and add an estimate for that. Real dropout would use the user's generator."""
        if not (plain := case.without_dropout()) or not (timing := self._measure(plain)) or timing == NO_KERNEL:
            return None
        parts = zip(timing, self.estimate(case), self.estimate(plain), strict=True)
        return Timing(*(own + max(full - less, 0.0) for own, full, less in parts))

    def _is_affordable(self, case: Case) -> bool:
        operand_bytes = sum(operand.size_bytes for operand in case.operands)
        free_bytes = self.device.free_bytes()
        # No op on such small operands is expensive, so skip the run on fake tensors.
        if 0 < operand_bytes < min(1 << 16, math.isqrt(free_bytes)):
            return True
        if case.whole is not None and self._is_affordable(case.whole):
            return True
        work = footprint(case, self.device)
        # The probe also holds a gradient for the result, and the previous run's result.
        needed_bytes = 2 * (operand_bytes + work.saved_bytes + work.forward_bytes)
        needed_bytes += max(work.forward_bytes, work.backward_bytes)
        return needed_bytes < free_bytes and self.kernels_s(work.forward + work.backward) < _MAX_OP_S
