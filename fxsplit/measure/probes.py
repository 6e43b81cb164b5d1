"""Runs one op on a real device, forward and backward, to time it."""

from __future__ import annotations

import contextlib
import functools
import math
import timeit
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fxsplit._compat import torch_private as private
from fxsplit.devices import Device
from fxsplit.interrupts import signals_deferred
from fxsplit.measure.cases import Case
from fxsplit.measure.clock import Clock
from fxsplit.measure.timing_cache import Timing
from fxsplit.measure.values import made_up
from fxsplit.runtime.carrying import with_earlier_keys
from fxsplit.runtime.workers import run_on

T = TypeVar("T")

#: The timing of an op for which a device has no kernel, forward or backward.
NO_KERNEL = Timing(math.inf)
_LEAST_ROOM_BYTES = 16 << 10
_LATEST: dict[Hashable, Any] = {}


def or_latest(probe: Callable[[], T], *devices: Device, pinned: bool = False) -> T:
    """The result of probing a device or a link. If the memory for that is in use now, the previous result."""
    key = devices, pinned
    if key not in _LATEST:
        _LATEST[key] = probe()
    elif all(device.free_bytes() >= _LEAST_ROOM_BYTES for device in devices):
        with contextlib.suppress(torch.OutOfMemoryError):
            _LATEST[key] = probe()
    return _LATEST[key]


def probing(device: Device, function: Callable[..., T], *args: Any) -> T:
    """Call ``function`` where the device's work runs, apart from the caller's autocast, and before any Ctrl-C."""
    with signals_deferred(), private.without_autocast():
        return run_on(device, function, *args)


def time_case(case: Case, clock: Clock, device: Device) -> Timing | None:
    """None if the op rejects made-up values, or does not fit after all. An error of the device itself is raised."""
    try:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            timing = _time(case, clock, device)
        # Most cards wait for the groups' sizes, and then launch a product for each expert. The device's time includes
        # that, and it holds up only the device's own thread.
        return timing._replace(host_s=0.0) if case.is_expert_product else timing
    except torch.AcceleratorError as error:
        error.add_note(f"fxsplit was timing this op on {device.name}: {case.key}")
        raise
    except Exception as error:
        # cuDNN and cuBLAS report a broken device as a plain RuntimeError. Waiting for it tells the two apart.
        if device.is_accelerator:
            torch.accelerator.synchronize(device.location)
        return NO_KERNEL if isinstance(error, NotImplementedError) else None


def _time(case: Case, clock: Clock, device: Device) -> Timing:
    operands = made_up(case, device.location)
    if case.is_recurrent and device.location.type == "cuda":
        private.pack_for_cudnn(case.target, case.named(operands))
    if case.is_partial_attention and device.location.type == "cuda":
        # As it will run. For plain attention, torch may choose another kernel: on Hopper, cuDNN's.
        case = replace(case, target=with_earlier_keys(case.target))
    run = case.bound_to(operands, device.location)
    drawing: Any = OwnGenerator() if case.is_random else contextlib.nullcontext()
    results: list[torch.Tensor] = []

    def forward() -> None:
        with drawing:
            results[:] = run()

    def backward() -> None:
        torch.autograd.grad([results[index] for index in differentiable], wanted, gradients, allow_unused=True)

    forward()
    differentiable = [index for index, result in enumerate(results) if result.grad_fn is not None]
    if not differentiable:
        reading = clock.time([forward])
        return Timing(reading.device_s[0], 0.0, clock.issue_time([forward], reading))
    wanted = [operand for operand in operands if operand.requires_grad]
    gradients = [torch.ones_like(results[index]) for index in differentiable]
    reading = clock.time([forward, backward])
    (forward_s, backward_s), own_s = reading.device_s, _probe_s(case, operands, wanted[0])
    if device.is_accelerator:
        host_s = clock.issue_time([forward, backward], reading)
        return Timing(forward_s, backward_s, max(host_s - own_s, host_s / 6))
    return Timing(forward_s, max(backward_s - own_s, backward_s / 4))


def _probe_s(case: Case, operands: Sequence[torch.Tensor], leaf: torch.Tensor) -> float:
    """The host's time for a probe of no op. A stage starts autograd and autocast once, not once for each op.

    Autograd takes a short cut through an empty graph, so this is extrapolated from probes of one view and of three.
    """

    def of_views(count: int) -> float:
        def views(*args: Any, **kwargs: Any) -> torch.Tensor:
            return functools.reduce(torch.Tensor.view_as, [leaf] * count, leaf)

        run = replace(case, target=views).bound_to(operands, leaf.device)
        return min(timeit.repeat(lambda: torch.autograd.grad(run(), [leaf], [leaf]), number=1, repeat=3))

    one_s = of_views(1)
    return one_s - max(of_views(3) - one_s, 0.0) / 2


class OwnGenerator(private.TorchDispatchMode):
    """Gives this thread's random ops on the CPU a generator of their own. An op that takes none raises ValueError.

    Saving and restoring the shared generator's state instead would make another thread draw the same numbers twice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Such as `rand`, whose overload `generator` differs from the plain one only in that argument.
            names = [argument.name for argument in private.schema(func).arguments]
            if "generator" not in names and "generator" in func.overloadpacket.overloads():
                func = func.overloadpacket.generator
            elif "generator" not in names[len(args) :]:
                raise ValueError(f"{func} would draw from the shared generator")
            kwargs["generator"] = self._generator
        return func(*args, **kwargs)
