"""Plans for a call of a live model, in the memory that this process has left for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from cost_models.compute import Kernel
from fxsplit import compiler
from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.program import Program
from fxsplit.capture.tracing import Capture, capture_costliest, named_tensors
from fxsplit.devices import CPU, Device, trace_device
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.integrations import is_packed, stored_bytes
from fxsplit.interrupts import with_lock
from fxsplit.measure.timing import timers_for
from fxsplit.options import Options
from fxsplit.planning.conditions import Conditions
from fxsplit.plans import Plan
from fxsplit.residency.capacity import Situation, device_limits, host_capacity_bytes
from fxsplit.residency.claims import Claim, claims_besides, growing_bytes
from fxsplit.residency.demand import Margin
from fxsplit.residency.moving import held_memory
from fxsplit.residency.optimizer_state import live_optimizers
from fxsplit.residency.relatives import Relatives, weights_bytes
from fxsplit.residency.request import Request
from fxsplit.solve import evaluate

T = TypeVar("T")

#: Models plan in turn, so that each sees the others' plans, and has the devices' clocks to itself.
PLANNING = threading.RLock()
#: Calibrations of equal devices' memory can differ by this factor.
_UNEQUAL = 1.15


@dataclass
class Planner:
    """Plans and checks for one call. An error inside fxsplit gives a plan from the weights alone.

    Attributes:
        known: A program of this very call, if there is one. Otherwise the call is traced when that is needed.
        call_bytes: What the call still holds on each device, if it has already run.
        copies: Those of the model's copies whose weights the plan counts.
        advises: Whether a refusal names options that would help.
    """

    model: nn.Module
    options: Options
    request: Request
    known: Program | None = None
    call_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    relatives: Relatives = field(default_factory=Relatives)
    copies: Sequence[nn.Module] = ()
    traced: Capture | None = None
    fault: Fallback | None = None
    advises: bool = True

    @cached_property
    def program(self) -> Program | None:
        """None if capture itself failed."""
        if self.known is not None and not self.known.symbols:
            return self.known
        function, inputs, device = self.request.function, self.request.inputs, trace_device(self.options.devices)
        self.traced = self.guarded(lambda: capture_costliest(self.model, function, inputs, device))
        program = self.traced.program if self.traced else None
        if program is not None and program.error and any(each.requires_grad for each in self.model.parameters()):
            # The trace may have stopped before the first weight.
            return dataclasses.replace(program, training=torch.is_grad_enabled())
        return program

    @property
    def allocated_bytes(self) -> list[int]:
        """What the process has allocated on each device, apart from the call."""
        pairs = zip(allocated_bytes(self.options.devices), self.options.devices, strict=True)
        return [allocated - self.call_bytes.get(device.location, 0) for allocated, device in pairs]

    @cached_property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return live_optimizers()

    def plan(self, keep: Plan | None = None, *, leanest: bool = False) -> Plan:
        """With ``keep``, its cuts stay. Otherwise the model's copies get room beside it, if that is possible."""
        plan = self._among_others(keep, leanest)
        copies = [] if keep else [each.model for each in self.relatives.copies()]
        if copies and not (with_copies := self._but(copies=copies))._has_room_for_copies(plan):
            with contextlib.suppress(DoesNotFitError):
                return with_copies._among_others(None, leanest)
        return plan

    def time_alone_s(self) -> float:
        """The call's time if the rest of the ensemble left the devices."""
        held = weights_bytes([each.model for each in self.relatives.ensemble()])
        with contextlib.suppress(DoesNotFitError):
            if held and self.options.objective == "time":
                given_back = {device: -size_bytes for device, size_bytes in held.items()}
                return self.time_s(self._but(relatives=Relatives())._plan(given_back, None, False))
        return math.inf

    def _has_room_for_copies(self, plan: Plan) -> bool:
        situation = self._situation(claims_besides(self.model, self._optimizers).lasting)
        planned = evaluate(plan.solution.problem, plan.solution.stages).memory
        return all(
            memory.peak_bytes + len(self.copies) * memory.weights <= usable_bytes
            for memory, (usable_bytes, _) in zip(planned, device_limits(self.options, situation), strict=True)
        )

    def _taking_turns(self, claims: Claim, keep: Plan | None, leanest: bool) -> Plan:
        """Calls in an ensemble do not overlap, so one's working memory can be another's. Only weights stay."""
        with contextlib.suppress(DoesNotFitError):
            return self._plan(claims.lasting + claims.largest_call, keep, leanest)
        frugal = self._but(options=dataclasses.replace(self.options, objective="memory"))
        plan, working = frugal._plan(claims.lasting, keep, leanest), Counter[torch.device]()
        planned = evaluate(plan.solution.problem, plan.solution.stages).memory
        for device, memory in zip(self.options.devices, planned, strict=True):
            working[device.location] += growing_bytes(memory)
        with contextlib.suppress(DoesNotFitError):
            return self._plan(claims.lasting + (claims.largest_call - working), keep, leanest)
        return plan

    def _among_others(self, keep: Plan | None, leanest: bool) -> Plan:
        """Leave room for the other models' calls if that is possible, and always for their optimizers."""
        claims = claims_besides(self.model, self._optimizers)
        if self.relatives.ensemble():
            return self._taking_turns(claims, keep, leanest)
        if any(claims.peak[device.location] for device in self.options.devices):
            with contextlib.suppress(DoesNotFitError):
                return self._plan(claims.peak, keep, leanest)
        try:
            return self._plan(claims.lasting, keep, leanest)
        except DoesNotFitError:
            # Models that were dropped hold memory and claims until they are collected.
            before = claims.lasting, allocated_bytes(self.options.devices)
            del self._optimizers
            gc.collect()
            claims = claims_besides(self.model, self._optimizers)
            if before == (claims.lasting, allocated_bytes(self.options.devices)) and not claims.models:
                raise
        try:
            return self._plan(claims.lasting, keep, leanest)
        except DoesNotFitError as error:
            if not any(claims.lasting[device.location] for device in self.options.devices):
                raise
            raise DoesNotFitError(
                f"{error} Room is also kept for the gradients and optimizer state of {', '.join(claims.models)}, "
                "compiled on the same devices. Freeze a model that is not trained, or call it under torch.no_grad().",
                error.needed_bytes,
                error.available_bytes,
            ) from None

    def fastest(self) -> Plan:
        """A prompt is fastest on all devices at once, but each token after it on the fastest one. Weigh both."""
        plan = self.plan()
        if self.request.lengths and plan.solution.problem.microbatches > 1 and self.options.split_at is None:
            speeds = self._read_s_per_byte if self.request.lengths.expected > 1 else [1.0]
            if max(speeds) > _UNEQUAL * min(speeds):
                serial = self._but(options=dataclasses.replace(self.options, microbatches=1))
                with contextlib.suppress(DoesNotFitError):
                    plan = min(plan, self.plan(serial.plan()), key=self.time_s)
        # For one token, computing a layer on the CPU can take less time than copying it.
        if plan.streams and self.request.lengths and any(not each.takes_loads for each in self.options.devices):
            with contextlib.suppress(DoesNotFitError):
                resident = self._but(options=dataclasses.replace(self.options, offload=False)).fastest()
                plan = min(plan, resident, key=self.time_s)
        return plan

    def time_s(self, plan: Plan) -> float:
        """The predicted time of the call. Each further token of a generation reads every weight once."""
        predicted = evaluate(plan.solution.problem, plan.solution.stages)
        if not (steps := self.request.lengths.expected - 1 if self.request.lengths else 0):
            return predicted.step_time_s
        reads = zip(predicted.memory, self._read_s_per_byte, strict=True)
        reads_s = sum(memory.weights * speed for memory, speed in reads)
        return predicted.step_time_s + steps * (reads_s + sum(load.time_s for load in predicted.loading.loads))

    def until_first_stop(self) -> Planner | None:
        """For the shortest answer, if the call is a generation that may stop early."""
        lengths = self.request.lengths
        if lengths is None or lengths.fewest == lengths.most or lengths.is_cache_static:
            return None
        shortest = dataclasses.replace(lengths, most=lengths.fewest)
        return self._but(request=dataclasses.replace(self.request, lengths=shortest))

    def _but(self, **changes: Any) -> Planner:
        return dataclasses.replace(self, known=self.program, **changes)

    @cached_property
    def _read_s_per_byte(self) -> list[float]:
        read = Kernel(0, 1 << 30, "float32")
        timers = self._probing(lambda _: timers_for(self.options.devices)) or ()
        return [timer.kernels_s([read]) / read.moved_bytes for timer in timers] or [0.0] * len(self.options.devices)

    def margins(self, plan: Plan) -> tuple[Margin, ...]:
        """How closely the call fits on each device when it runs by ``plan``; empty if that cannot be worked out."""
        program = self.program
        situation = self._situation(claims_besides(self.model, self._optimizers).lasting)
        needs = program and self._probing(compiler.assess, program, self.options, self._conditions(situation), plan)
        limits = device_limits(self.options, situation)
        devices, held = self.options.devices, held_memory(self.model, self._optimizers)
        return tuple(
            Margin(
                growing_bytes(memory),
                capacity_bytes - memory.peak_bytes,
                # The optimizer's state may appear before a later call, and its room is already in the peak.
                allocated
                + max(memory.optimizer - held[device.location].optimizer, 0)
                + situation.claimed_bytes.get(device.location, 0)
                + usable_bytes
                - memory.peak_bytes,
                memory.cache + max(capacity_bytes - memory.peak_bytes, 0),
            )
            for memory, (usable_bytes, capacity_bytes), device, allocated in zip(
                needs or (), limits, devices, self.allocated_bytes, strict=False
            )
        )

    def _plan(self, claimed: Mapping[torch.device, int], keep: Plan | None, leanest: bool) -> Plan:
        program, conditions = self.program, self._conditions(self._situation(claimed), leanest)
        plan = self._probing(compiler.plan_for, program, self.options, conditions, keep) if program else None
        if plan is not None:
            return plan
        assert self.fault is not None
        if self.options.mode == "graph":
            raise FxsplitError(f'The model {self.fault.reason}, so it cannot run as a graph. Use mode="auto".')
        warn(f"fxsplit placed the model by the sizes of its weights alone, because it {self.fault.reason}.")
        reason = f"the model {self.fault.reason}"
        return keep or compiler.plan_by_weights(self.model, self.options, conditions, torch.is_grad_enabled(), reason)

    def _conditions(self, situation: Situation, leanest: bool = False) -> Conditions:
        return Conditions(
            capacities=lambda: [capacity_bytes for _, capacity_bytes in device_limits(self.options, situation)],
            host_capacity=lambda: host_capacity_bytes(self.options, situation.resident_bytes.get(CPU, 0)),
            home=situation.home,
            interleaves=self.request.is_train_step,
            cache_growth=self.request.lengths.cache_growth if self.request.lengths else 1.0,
            copies=len(self.copies),
            leanest=leanest,
            advises=self.advises,
        )

    def _situation(self, claimed: Mapping[torch.device, int]) -> Situation:
        inputs, optimizer = self.request.inputs, self.options.optimizer
        is_training = self.program.training if self.program else torch.is_grad_enabled()
        trainable = Counter[torch.device]()
        for parameter in self.model.parameters():
            trainable[parameter.device] += parameter.nbytes * parameter.requires_grad
        # Gradients and state that the plan does not count stay where they are, like anyone else's memory.
        resident = {
            device: held.weights
            + is_training * (held.gradients + min(held.optimizer, int(optimizer.state * trainable[device])))
            for device, held in held_memory(self.model, self._optimizers).items()
        }
        return Situation(
            home=inputs.device,
            resident_bytes=Counter(resident) + Counter(self.call_bytes) + weights_bytes(self.copies),
            optimized_input_bytes=sum(
                each.nbytes for each in inputs.tensors if isinstance(each, nn.Parameter) and each.requires_grad
            ),
            claimed_bytes=claimed,
            shared_bytes=_shared_bytes(self.relatives, claimed),
        )

    def _probing(self, function: Callable[..., T], *args: Any) -> T | None:
        """Probes need gradients and no autocast. A checkpoint around the call must not save their tensors."""
        hooks: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if private.saved_tensor_hooks() is not None:
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(False), torch.enable_grad(), private.without_autocast(), hooks:
            return self.guarded(functools.partial(function, self.model, *args))

    def guarded(self, work: Callable[[], T]) -> T | None:
        """The result of ``work``, or None after an error inside fxsplit."""
        try:
            return with_lock(PLANNING, work)
        except Exception as error:
            self.fault = Fallback.after(error)
            return None


def room_in_ensemble(model: nn.Module, options: Options, relatives: Relatives) -> list[int] | None:
    """What each device has for the model's weights beside the others' calls; None if the model is in no ensemble."""
    if not relatives.ensemble():
        return None
    claims = claims_besides(model, live_optimizers())
    claimed = claims.lasting + claims.largest_call
    situation = Situation(
        resident_bytes=weights_bytes([model]), claimed_bytes=claimed, shared_bytes=_shared_bytes(relatives, claimed)
    )
    room = [capacity_bytes for _, capacity_bytes in device_limits(options, situation)]
    needed_bytes = sum(stored_bytes(tensor) for _, tensor in named_tensors(model))
    if needed_bytes > sum(room) and not options.offload:
        message = f"{type(model).__name__} would run out of memory. Pass offload=True, or add a device."
        raise DoesNotFitError(message, needed_bytes, sum(room))
    return room


def _shared_bytes(relatives: Relatives, claimed: Mapping[torch.device, int]) -> Counter[torch.device]:
    others = [each.model for each in relatives.ensemble()]
    return weights_bytes(others) + Counter(claimed) if others else Counter()


def allocated_bytes(devices: tuple[Device, ...]) -> list[int]:
    """What this process has allocated on each accelerator; 0 for other devices."""
    return [torch.accelerator.memory_allocated(each.location) if each.is_accelerator else 0 for each in devices]


def check_plan(plan: Plan, model: nn.Module, options: Options) -> None:
    """Refuse a plan that was made for other devices or another model."""
    planned = plan.solution.problem.devices
    if len(planned) != len(options.devices):
        names = ", ".join(device.name for device in planned)
        raise FxsplitError(
            f"The plan is for {len(planned)} devices ({names}), but devices names {len(options.devices)}."
        )
    have, want = (
        {name: tuple(each.shape) for name, each in named_tensors(model)},
        {name: each.shape for name, each in plan.weights.items()},
    )
    # A plan from ``fxsplit explain --quantize`` has the shapes from before packing.
    have |= {name: want[name] for name, each in named_tensors(model) if name in want and is_packed(each)}
    if name := next((name for name in have | want if have.get(name) != want.get(name)), None):
        theirs, ours = (f"of shape {list(shapes[name])}" if name in shapes else "missing" for shapes in (want, have))
        raise FxsplitError(
            f"The plan was made for another model, a {plan.model}: {name} is {theirs} in the plan and {ours} in "
            f"this {type(model).__name__}. Make a new plan, or leave out plan=."
        )
