"""Plans for a call of a live model, in the memory that the ledger leaves for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from cost_models.memory import Memory
from fxsplit import compiler
from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.generalizing import likely_shapes, most_general
from fxsplit.capture.program import Program
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.specialize import at_sizes
from fxsplit.capture.tracing import Capture, capture_costliest, named_tensors
from fxsplit.devices import CPU, trace_device
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.integrations import is_packed
from fxsplit.interrupts import with_lock
from fxsplit.measure.timing import timers_for
from fxsplit.options import Options
from fxsplit.planning.conditions import Conditions, home_index
from fxsplit.plans import Plan
from fxsplit.progress import phase
from fxsplit.residency.capacity import Bytes, capacities, free_on_accelerators, host_capacity_bytes
from fxsplit.residency.demand import Budget, Demand
from fxsplit.residency.ledger import LEDGER, Claims, by_location, weights_bytes, working_bytes
from fxsplit.residency.moving import held_memory
from fxsplit.residency.optimizer_state import live_optimizers
from fxsplit.residency.request import Request
from fxsplit.solve import Decoding

T = TypeVar("T")

#: A plan for ``generate`` leaves room for a KV cache of this many more tokens, or for this many more of its own size,
#: but at most this share of a device. Otherwise each turn of a conversation would move weights off the fastest one.
_ROOM_TOKENS, _ROOM_CACHES, _ROOM_SHARE = 4096, 3, 0.04
#: A plan is reviewed when a device has gained this share of the memory that the plan found there.
_CLEARLY_MORE = 0.1


@dataclass
class CallPlanner:
    """Plans and budgets for one call. An error inside fxsplit gives a plan from the weights alone.

    Attributes:
        known: A program that is true for this call, if there is one. Otherwise the call is traced when that is needed.
        later: The shapes of other calls that the trace is to serve too. By default, those that are likely to come.
        has_run: Whether the call is over, and its results still hold ``call_bytes``.
        copies: Those of the model's copies whose weights the plan counts.
        advises: Whether a refusal names options that would help.
        traced: The trace that was made, if one was.
        made: The plans that were made for this call, and so know its memory.
        fault: The error inside fxsplit, if there was one.
    """

    model: nn.Module
    options: Options
    request: Request
    known: Program | None = None
    later: Sequence[Shapes] | None = None
    has_run: bool = False
    call_bytes: Bytes = field(default_factory=dict)
    copies: Sequence[nn.Module] = ()
    advises: bool = True
    traced: Capture | None = None
    made: list[Plan] = field(default_factory=list)
    fault: Fallback | None = None

    @cached_property
    def program(self) -> Program | None:
        """None if capture itself failed."""
        if self.known is not None:
            return at_sizes(self.known, self.request.inputs.shapes)
        function, inputs, device = self.request.function, self.request.inputs, trace_device(self.options.devices)
        trace = functools.partial(capture_costliest, self.model, function, device=device)
        later = likely_shapes(self.model, inputs) if self.later is None else self.later
        self.traced = self.guarded(lambda: most_general(inputs, trace, later))
        program = at_sizes(self.traced.program, inputs.shapes) if self.traced else None
        if program is not None and program.error and any(each.requires_grad for each in self.model.parameters()):
            # The trace may have stopped before the first weight.
            return dataclasses.replace(program, training=torch.is_grad_enabled())
        return program

    def refresh(self) -> None:
        """Read the ledger and the model again, after weights have moved or before garbage is collected."""
        for name in ("_optimizers", "_claims", "_held", "_own", "_peers_weights"):
            vars(self).pop(name, None)

    def guarded(self, work: Callable[[], T]) -> T | None:
        """The result of ``work``, or None after an error inside fxsplit."""
        try:
            return with_lock(LEDGER.lock, work)
        except Exception as error:
            self.fault = Fallback.after(error)
            return None

    # ---- plans -----------------------------------------------------------------------------------

    def plan(self, keep: Plan | None = None, *, leanest: bool = False) -> Plan:
        """With ``keep``, its cuts stay. Otherwise the model's copies get room beside it, if that is possible."""
        plan = self._beside_others(keep, leanest)
        copies = [] if keep else [each.model for each in LEDGER.copies_of(self.model)]
        if copies and not (with_copies := self._but(copies=copies))._has_room_for_copies(plan):
            with contextlib.suppress(DoesNotFitError):
                return with_copies._beside_others(None, leanest)
        return plan

    def for_shortest_answer(self) -> CallPlanner | None:
        """None unless the call is a generation that may stop early."""
        lengths = self.request.lengths
        if lengths is None or lengths.fewest == lengths.most or lengths.is_cache_static:
            return None
        shortest = dataclasses.replace(lengths, most=lengths.fewest)
        return self._but(request=dataclasses.replace(self.request, lengths=shortest), made=[])

    def time_s(self, plan: Plan) -> float:
        """The predicted time of the call, with its further tokens if it generates."""
        steps = self.request.lengths.expected - 1 if self.request.lengths else 0
        return plan.evaluation.with_answer_s(Decoding(steps, tuple(self._read_s_per_byte)) if steps else None)

    def time_without_peers_s(self) -> float:
        """The call's time if the other models of its pipeline left the devices."""
        with contextlib.suppress(DoesNotFitError):
            if self._peers_weights and self.options.objective == "time":
                return self.time_s(self._solve({at: -size for at, size in self._peers_weights.items()}, None, False))
        return math.inf

    def _beside_others(self, keep: Plan | None, leanest: bool) -> Plan:
        """Leave room for the other models' calls if that is possible, and always for their optimizers."""
        lasting, working, models = self._claims
        working = working if keep or leanest else working + self._room_to_converse()
        if any(working[device.location] for device in self.options.devices):
            with contextlib.suppress(DoesNotFitError):
                return self._solve(lasting + working, keep, leanest)
            if self._peers_weights:
                # A pipeline's calls do not overlap, so the others can use this one's working memory in their turn.
                frugal = self._with(objective="memory")._solve(lasting, keep, leanest)
                own = Counter({at: working_bytes(memory) for at, memory in self._planned(frugal).items()})
                with contextlib.suppress(DoesNotFitError):
                    return self._solve(lasting + (working - own), keep, leanest)
                return frugal
        try:
            return self._solve(lasting, keep, leanest)
        except DoesNotFitError as error:
            if self._capacities(lasting) == self._capacities({}):
                raise
            names = ", ".join(dict.fromkeys(models))
            raise DoesNotFitError(
                f"{error} Room is also kept for the gradients and optimizer state of {names}, "
                "compiled on the same devices. Freeze a model that is not trained, or call it under torch.no_grad().",
                error.needed_bytes,
                error.available_bytes,
            ) from None

    def _room_to_converse(self) -> Counter[torch.device]:
        lengths, program, options = self.request.lengths, self.program, self.options
        if not (lengths and program) or lengths.most == 1 or options.offload or len(options.devices) == 1:
            return Counter()
        caches = max(_ROOM_TOKENS / (self._rows * lengths.prompt), _ROOM_CACHES * lengths.cache_growth)
        wanted_bytes = caches * sum(program.cache_bytes.values())
        free = free_on_accelerators([device for device in options.devices if device.card is None])
        return Counter({at: int(min(wanted_bytes, _ROOM_SHARE * (free[at] + self._own[at]))) for at in free})

    def _solve(self, claimed: Bytes, keep: Plan | None, leanest: bool) -> Plan:
        program, conditions = self.program, self._conditions(claimed, leanest)
        with phase(f"planning {type(self.model).__name__}"):
            plan = self._probing(compiler.plan_for, program, self.options, conditions, keep) if program else None
        if plan is not None:
            self.made += [] if self.copies else [plan]
            return plan
        assert self.fault is not None
        if self.options.mode == "graph":
            raise FxsplitError(f'The model {self.fault.reason}, so it cannot run as a graph. Use mode="auto".')
        warn(f"fxsplit placed the model by the sizes of its weights alone, because it {self.fault.reason}.")
        reason = f"the model {self.fault.reason}"
        return keep or compiler.plan_by_weights(self.model, self.options, conditions, torch.is_grad_enabled(), reason)

    def _has_room_for_copies(self, plan: Plan) -> bool:
        """``max_memory`` is for the model alone, so only the devices' own memory limits its copies."""
        room = self._with(max_memory={})._capacities(self._claims.lasting)
        planned = plan.evaluation.memory
        return all(
            memory.peak_bytes + len(self.copies) * memory.weights <= room_bytes
            for memory, room_bytes in zip(planned, room, strict=True)
        )

    # ---- budgets ---------------------------------------------------------------------------------

    def check(self, demand: Demand, plan: Plan) -> Budget | None:
        """The call's budget under ``plan``, or None if it does not fit. Nothing is timed or solved."""
        needs = self._needs(plan)
        pairs = zip(needs, self._capacities(self._claims.lasting), strict=False)
        return self._budget(demand, plan, needs) if all(need.peak_bytes <= room for need, room in pairs) else None

    def budget(self, demand: Demand, plan: Plan, shortest: CallPlanner | None) -> Budget:
        """Under a plan made for this call, or for its ``shortest`` answer, which may then grow until memory is full."""
        return self._budget(demand, plan, self._needs(plan), shortest._needs(plan) if shortest else ())

    def _budget(self, demand: Demand, plan: Plan, needs: Sequence[Memory], shorter: Sequence[Memory] = ()) -> Budget:
        working, spare, cache_room = (Counter[torch.device]() for _ in range(3))
        free, least_free = self._free(), {}
        rows = zip(self.options.devices, self._capacities(self._claims.lasting), needs, shorter or needs, strict=False)
        for index, (device, capacity_bytes, memory, least) in enumerate(rows):
            at = device.location
            working[at] += working_bytes(memory) + self._caller_bytes[index]
            spare[at] += max(capacity_bytes - memory.peak_bytes, 0)
            cache_room[at] += _cache_room_bytes(least, memory, capacity_bytes)
            if at in free:
                # Later calls may find half of the reserve gone: the driver takes some after the first one.
                usable_bytes = free[at] + self._own[at]
                slack_bytes = int(usable_bytes - device.less_reserve(usable_bytes)) // 2
                needed_bytes = working[at] + (memory - self._held[at]).gradients
                # The weights may be about to move.
                leaving_bytes = max(self._held[at].weights - memory.weights, 0) * self.has_run
                least_free[at] = min(needed_bytes + slack_bytes, free[at] + leaving_bytes - slack_bytes)
        return Budget(demand, plan, working, spare, least_free, cache_room, bool(shorter), is_observed=self.has_run)

    def review_above(self, plan: Plan) -> Bytes:
        """For each accelerator whose memory may have held ``plan`` back, how much must be free to plan again."""
        whole_bytes = sum(memory.peak_bytes for memory in self._planned(plan).values())
        free, in_flight, above = self._free(), LEDGER.in_flight(), {}
        for device in self.options.devices:
            if (at := device.location) in free:
                usable_bytes = free[at] + self._own[at]
                if device.less_reserve(usable_bytes) < min(
                    2 * whole_bytes, self.options.max_memory.get(device.name, math.inf)
                ):
                    passing_bytes = self._held[at].gradients + in_flight[at]
                    above[at] = free[at] + passing_bytes + int(_CLEARLY_MORE * max(usable_bytes, whole_bytes))
        return above

    def _needs(self, plan: Plan) -> Sequence[Memory]:
        """Each device's memory in this call under ``plan``; empty if that cannot be worked out."""
        if any(plan is each for each in self.made):
            return plan.evaluation.memory
        conditions = self._conditions(self._claims.lasting)
        if (program := self.program) is None:
            return ()
        with phase("checking memory"):
            return self._probing(compiler.assess, program, self.options, conditions, plan) or ()

    # ---- what the ledger and the devices say -----------------------------------------------------

    @cached_property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """Finding them takes a while, and their state counts only in a training call or in another model's claims."""
        is_needed = torch.is_grad_enabled() or LEDGER.has_others(self.model)
        return live_optimizers() if is_needed and self.options.devices[0].card is None else []

    @cached_property
    def _claims(self) -> Claims:
        return LEDGER.claims(self.model, self._optimizers)

    @cached_property
    def _held(self) -> dict[torch.device, Memory]:
        return held_memory(self.model, self._optimizers)

    @cached_property
    def _peers_weights(self) -> Counter[torch.device]:
        return weights_bytes([each.model for each in LEDGER.peers_of(self.model)])

    @cached_property
    def _own(self) -> Counter[torch.device]:
        """What the plan counts, of what is allocated. Other gradients and state stay, like anyone else's memory."""
        is_training = self.program.training if self.program else torch.is_grad_enabled()
        state, own = Counter[torch.device](), Counter(self.call_bytes) + weights_bytes(self.copies)
        for parameter in self.model.parameters():
            state[parameter.device] += int(self.options.optimizer.state * parameter.nbytes * parameter.requires_grad)
        for at, held in self._held.items():
            own[at] += held.weights + is_training * (held.gradients + min(held.optimizer, state[at]))
        return own

    @cached_property
    def _caller_bytes(self) -> Counter[int | None]:
        """What the caller needs, by device index: the state of inputs that it optimizes, or copies of the logits."""
        inputs, lengths, optimizer = self.request.inputs, self.request.lengths, self.options.optimizer
        optimized = sum(each.nbytes for each in inputs.tensors if isinstance(each, nn.Parameter) and each.requires_grad)
        needed = Counter(
            {home_index(self.options, inputs.device): int(optimized * (1 + optimizer.state + optimizer.update))}
        )
        if lengths:
            needed[home_index(self.options, lengths.device or inputs.device)] += int(
                lengths.logits_copies * self._logits_bytes
            )
        return needed

    @property
    def _logits_bytes(self) -> int:
        return self._rows * self.request.lengths.logits_bytes if self.request.lengths else 0

    @property
    def _rows(self) -> int:
        """How many sequences a step of ``generate`` has. Beams and samples have multiplied the prompts by then."""
        return max([1, *(len(each) for each in self.request.inputs.own_tensors if each.dim() > 1)])

    def _free(self) -> Bytes:
        """As before the call."""
        free = free_on_accelerators(self.options.devices)
        return {at: size_bytes + self.call_bytes.get(at, 0) for at, size_bytes in free.items()}

    def _capacities(self, claimed: Bytes) -> list[int]:
        shared = self._peers_weights + Counter(claimed) if self._peers_weights else {}
        limits = capacities(self.options, self._own, claimed, shared)
        # The first step's logits come back before generate has made all its copies, so they always find room.
        least_bytes = int(1.1 * self._logits_bytes)
        left = (limit - self._caller_bytes[index] for index, limit in enumerate(limits))
        return [0 if room < 0 else max(room, min(limit, least_bytes)) for room, limit in zip(left, limits, strict=True)]

    def _conditions(self, claimed: Bytes, leanest: bool = False) -> Conditions:
        return Conditions(
            capacities=functools.partial(self._capacities, claimed),
            host_capacity=lambda: host_capacity_bytes(self.options, self._own[CPU]),
            home=self.request.inputs.device,
            interleaves=self.request.is_train_step,
            cache_growth=self.request.lengths.cache_growth if self.request.lengths else 1.0,
            further_tokens=self.request.lengths.expected - 1 if self.request.lengths else 0,
            copies=len(self.copies),
            leanest=leanest,
            advises=self.advises,
        )

    def _planned(self, plan: Plan) -> dict[torch.device, Memory]:
        return by_location(self.options.devices, plan.evaluation.memory)

    def _but(self, **changes: Any) -> CallPlanner:
        return dataclasses.replace(self, known=self.program, **changes)

    def _with(self, **options: Any) -> CallPlanner:
        return self._but(options=dataclasses.replace(self.options, **options))

    @cached_property
    def _read_s_per_byte(self) -> list[float]:
        timers = self._probing(lambda _: timers_for(self.options.devices)) or ()
        return [timer.read_s_per_byte for timer in timers] or [0.0] * len(self.options.devices)

    def _probing(self, function: Callable[..., T], *args: Any) -> T | None:
        """Probes need gradients and no autocast. A checkpoint around the call must not save their tensors."""
        hooks: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if private.saved_tensor_hooks() is not None:
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with torch.inference_mode(False), torch.enable_grad(), private.without_autocast(), hooks:
            return self.guarded(functools.partial(function, self.model, *args))


def _cache_room_bytes(shortest: Memory, longest: Memory, capacity_bytes: int) -> int:
    """How large the KV cache is when the device is full. Other memory grows with it, from one answer to the other."""
    if longest.peak_bytes <= capacity_bytes:
        return longest.cache + capacity_bytes - longest.peak_bytes
    share = max(capacity_bytes - shortest.peak_bytes, 0) / max(longest.peak_bytes - shortest.peak_bytes, 1)
    return int(shortest.cache + share * (longest.cache - shortest.cache))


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
