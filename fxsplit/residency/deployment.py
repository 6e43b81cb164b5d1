"""Keeps a model placed, and carries out what ``decision.decide`` asks for before each call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn

from cost_models.memory import Memory
from fxsplit._compat import torch_private as private
from fxsplit.capture.guards import Guard
from fxsplit.capture.observer import Observer
from fxsplit.capture.program import Program
from fxsplit.capture.splicing import spliced
from fxsplit.capture.tracing import Capture, named_tensors
from fxsplit.devices import CPU
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.frontend.overrides import STATE
from fxsplit.integrations import stored_bytes
from fxsplit.interrupts import with_lock
from fxsplit.options import Options
from fxsplit.plans import Plan
from fxsplit.residency import claims
from fxsplit.residency.call_planner import PLANNING, Planner, allocated_bytes, room_in_ensemble
from fxsplit.residency.decision import Action, State, decide, nearest_plan, replaces
from fxsplit.residency.demand import Demand, Fit, Margin, ops_of_python
from fxsplit.residency.moving import held_memory, move, planned_homes, provisional_homes
from fxsplit.residency.optimizer_state import align_at_each_step
from fxsplit.residency.pending import PendingBackward
from fxsplit.residency.relatives import Relatives, WantsRoomError
from fxsplit.residency.request import Request
from fxsplit.residency.streamed_weights import buffer_bytes, shelves_for, streamed_by
from fxsplit.runtime.eager.call import Map
from fxsplit.runtime.streaming.loader import Loader, Streamed
from fxsplit.solve import evaluate

T = TypeVar("T")

_MAX_FITS = 64
#: Weights move for speed alone only if a call then takes at most this share of its time.
_WORTH_MOVING = 0.95


@dataclass(frozen=True)
class Postponed:
    """What a call needs, if that can only be done once it has run, because its trace ``stopped`` early."""

    action: Action
    demand: Demand
    stopped: Program


@dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        plan: What the call runs by; None if the model has not been planned, and this call cannot be planned from.
        traced: A trace of the call, if one had to be made.
        postponed: If it is set, run the call through ``Deployment.observe``.
        fit: How the call fits, if that was worked out.
    """

    plan: Plan | None
    demand: Demand | None = None
    traced: Capture | None = None
    postponed: Postponed | None = None
    fit: Fit | None = None


class Deployment:
    """Where one model's weights are, and which calls are known to fit there.

    Attributes:
        callers: The thread of each call that is running.
        failed: The latest call that ran out of memory, until there is a plan for it.
    """

    def __init__(
        self, model: nn.Module, options: Options, plan: Plan | None, relatives: Relatives, on_placed: Callable[[], None]
    ) -> None:
        self.model, self.options, self.plan, self._relatives = model, options, plan, relatives
        self.streamed = Streamed()
        self.pending = PendingBackward()
        self.callers: dict[object, int] = {}
        self.failed: Demand | None = None
        self._on_placed = on_placed
        self._is_tentative = False
        self._has_observed = False
        #: A better plan, made while the weights could not move.
        self._next_plan: Plan | None = None
        self._fits: list[Fit] = []
        self._tuned: list[tuple[Demand, Plan]] = []
        self._has_moved_back = False
        self._members: Guard | None = None
        self._modules: list[nn.Module] = []
        self._parameters: list[torch.Tensor] = []
        self._major: dict[nn.Module, bool] = {}
        self._homes: dict[int, str] = {}
        self._map: Map | None = None
        claims.register(self)

    # ---- the weights -----------------------------------------------------------------------------

    def follow_changes(self, *, place_unplanned: bool) -> None:
        """Place the model if it has not been, or if its layers or parameters have changed since."""
        if self._members is None or not self._members.holds():
            self._survey()
            if self.plan is not None or place_unplanned:
                self._place(self.plan)

    def move_to(self, plan: Plan) -> None:
        """Take the placement of another model's plan."""
        if self.plan is None or self.plan.weights != plan.weights:
            self._survey()
            self._place(plan)

    def step_aside(self) -> None:
        """Leave the devices and drop the plan."""
        self._members = None
        move(self.model, {name: CPU for name, _ in named_tensors(self.model)})
        self.plan, self._next_plan, self.streamed, self._map = None, None, Streamed(), None
        self._on_placed()

    def forget_fits(self) -> None:
        self._fits = []

    def map(self) -> Map:
        if self._map is None or not self._map.guard.holds():
            self._map = Map(self.model, self._homes, self.streamed)
        return self._map

    def loader(self, plan: Plan | None, module: nn.Module, kind: Hashable) -> Loader | None:
        """For one call of ``module`` that runs by ``plan``. None if nothing is streamed."""
        if not self.streamed.devices:
            return None
        return Loader(self.streamed, buffer_bytes(self.streamed, plan, self.options), module, kind)

    def claim(self, optimizers: Sequence[torch.optim.Optimizer]) -> claims.Claim:
        # A model that has been restored, or compiled again, no longer runs by this plan.
        if self.plan is None or vars(vars(self.model).get(STATE) or self).get("deployment") is not self:
            return claims.Claim()
        # A copy has its original's plan, but neither gradients nor an optimizer.
        if self._relatives.is_copy and self.plan.solution.problem.training:
            return claims.Claim()
        planned = defaultdict[torch.device, Memory](Memory)
        solution = self.plan.solution
        for device, memory in zip(
            self.options.devices, evaluate(solution.problem, solution.stages).memory, strict=True
        ):
            planned[device.location] += memory
        return claims.Claim.of(
            self.plan.model, planned, held_memory(self.model, optimizers), is_pending=bool(self.pending)
        )

    def _survey(self) -> None:
        self._modules = list(self.model.modules())
        self._parameters = list(self.model.parameters())
        self._major, self._fits, self._tuned = {}, [], []

    def _place(self, plan: Plan | None) -> None:
        model, options = self.model, self.options
        if empty := next((name for name, tensor in named_tensors(model) if tensor.is_meta), None):
            raise FxsplitError(f"{empty} is on the meta device and has no values. Pass weights= with a checkpoint.")
        room = None if plan else room_in_ensemble(model, options, self._relatives)
        homes = planned_homes(model, plan, options.devices) if plan else provisional_homes(model, options, room)
        # If this is interrupted, the next call places the model again.
        self._members = None
        streamed = streamed_by(plan, model, homes, options)
        targets = {name: device.location for name, device in homes.items()}
        move(model, targets, shelves_for(streamed, plan, model, options))
        self.plan, self._next_plan, self.streamed, self._map = plan, None, streamed, None
        self._homes = {id(tensor): homes[name].name for name, tensor in named_tensors(model)}
        align_at_each_step(model)
        self._on_placed()
        tables = [vars(module)[table] for module in model.modules() for table in ("_parameters", "_modules")]
        # TorchScript keeps its members in C++, where they cannot be replaced.
        tables = [table for table in tables if isinstance(table, dict)]
        # module.compile() takes the place of a module's route.
        routes = [functools.partial(vars(module).get, private.CALL_OVERRIDE) for module in model.modules()]
        # Not requires_grad, which adapters switch twice in each step of DPO.
        self._members = Guard(tables, routes, tensors=model.parameters(), metadata=("shape", "dtype", "device"))

    # ---- the calls -------------------------------------------------------------------------------

    def is_planned_for(self, module: nn.Module) -> bool:
        """Whether calls of ``module`` get a plan and a check. Some trainers call only the backbone."""
        if module not in self._major:
            ours, whole = (sum(map(stored_bytes, each.parameters())) for each in (module, self.model))
            # A pipeline calls the two halves of its autoencoder, and either may need more memory than all else.
            self._major[module] = module is self.model or (8 if self._relatives.ensemble() else 2) * ours > whole
        return self._major[module]

    def admit(self, request: Request, ops: Hashable | None, known: Program | None) -> Outcome:
        """See to it that ``request`` fits, or raise DoesNotFitError.

        Args:
            ops: The fingerprint of the call's graph, if it has one.
            known: That graph, if it was traced at this call's sizes.
        """
        if self._next_plan is not None and self._can_move():
            self._fits, self._tuned = [], []
            self._place(self._next_plan)
        demand = self._demand(request, ops)
        if demand.training:
            self._relatives.stop_following()
        state = State(
            plan=self.plan,
            is_tentative=self._is_tentative and request.module is self.model and request.lengths is None,
            can_move=self._can_move(),
            fits=self._fits,
            tuned=self._tuned,
            failed=self.failed,
            allocated_bytes=allocated_bytes(self.options.devices),
        )
        decision = decide(state, demand)
        if isinstance(decision, Fit):
            return Outcome(decision.plan, demand, fit=decision)
        # A checkpoint is repeating a call, and must get what that call got.
        if private.running_backward_node() is not None and self.plan is not None:
            same = (fit.plan for fit in self._fits if demand.growth_over(fit.demand) == 1)
            return Outcome(next(same, self.plan))
        planner = Planner(self.model, self.options, request, known, relatives=self._relatives)
        # The real call is about to raise, and nothing can be learnt from it.
        if planner.program is not None and planner.program.rejected:
            return Outcome(self.plan, traced=planner.traced)
        is_local = not any(device.remote for device in self.options.devices)
        if planner.program is None or planner.program.error is None or demand.is_generation or not is_local:
            fit = self._settle(decision, planner, demand)
            return Outcome(fit.plan, demand, planner.traced, fit=fit)
        if self.plan is None:
            self._settle(Action.PLAN, planner, demand)
            self._fits = []
        assert self.plan is not None
        if request.is_train_step:
            # Its Python calls the model, and that call is observed.
            self._fits.append(Fit(demand, self.plan, ()))
            return Outcome(self.plan, demand, planner.traced)
        postponed = Postponed(decision if self._has_observed else Action.PLAN, demand, planner.program)
        return Outcome(self.plan, demand, planner.traced, postponed)

    def observe(self, request: Request, postponed: Postponed, action: Callable[[], T]) -> T:
        """Run a call whose trace stopped early. Then do what was postponed, with the ops that really ran."""
        devices = self.options.devices
        observer, before = Observer(self.model, request.inputs, postponed.stopped), allocated_bytes(devices)
        result = observer.run(action)
        self.pending.watch(result)
        held = {
            at.location: now - then for at, now, then in zip(devices, allocated_bytes(devices), before, strict=True)
        }
        planner = Planner(self.model, self.options, request, call_bytes=held, relatives=self._relatives)
        planner.known = planner.guarded(lambda: spliced(postponed.stopped, observer.program(result)))
        if planner.fault is not None:
            warn(f"fxsplit could not work out what the model's call costs, because it {planner.fault.reason}.")
        self._has_observed = True
        self._settle(postponed.action, planner, postponed.demand)
        return result

    def identify(self, outcome: Outcome, request: Request, ops: Hashable) -> Outcome:
        """A call that was admitted before its graph was known has turned out to run ``ops``."""
        demand = self._demand(request, ops)
        self._fits = [replace(fit, demand=demand) if fit.demand is outcome.demand else fit for fit in self._fits]
        return Outcome(outcome.plan, demand, fit=outcome.fit)

    def _demand(self, request: Request, ops: Hashable | None) -> Demand:
        trainable = [each for each in self._parameters if each.requires_grad]
        return Demand.of(request, ops or ops_of_python(self._modules, self._parameters, request), trainable)

    def _can_move(self) -> bool:
        is_alone = set(self.callers.values()) <= {threading.get_ident()}
        return self.options.plan is None and is_alone and not self.pending and not self._relatives.is_following

    def _settle(self, action: Action, planner: Planner, demand: Demand) -> Fit:
        fit = with_lock(PLANNING, lambda: self._carry_out(action, planner, demand))
        self._fits = [*self._fits[1 - _MAX_FITS :], fit]
        return fit

    def _carry_out(self, action: Action, planner: Planner, demand: Demand) -> Fit:
        if action is Action.CHECK:
            nearest = nearest_plan(self._tuned, demand) or self.plan
            assert nearest is not None
            margins = planner.margins(nearest)
            if all(margin.spare_bytes >= 0 for margin in margins):
                return Fit(demand, nearest, margins)
        try:
            plan, shortest = self._plan(action, planner, demand), None
        except DoesNotFitError:
            if (shortest := planner.until_first_stop()) is None:
                raise
            plan = shortest.plan(None if self._can_move() else self.plan, leanest=True)
        if action is Action.PLAN_LEANEST:
            self.failed, self._fits, self._tuned = None, [], []
        self._adopt(plan, planner.request, demand)
        margins = planner.margins(plan)
        if shortest is not None:
            margins = tuple(map(Margin.until_full, shortest.margins(plan), margins))
        # The planner has just said that it fits, whatever has been allocated since.
        margins = tuple(map(Margin.at_least_enough, margins, planner.allocated_bytes))
        return Fit(demand, plan, margins, must_stop_early=shortest is not None)

    def _adopt(self, plan: Plan, request: Request, demand: Demand) -> None:
        old = self.plan
        if old is None or plan.weights != old.weights:
            self._fits, self._tuned = [], []
            self._place(plan)
        elif replaces(plan, old, is_generating=demand.is_generation):
            self.plan = plan
        self._tuned = [*self._tuned[1 - _MAX_FITS :], (demand, plan)]
        if old is None or request.module is self.model:
            self._is_tentative = request.module is not self.model

    def _plan(self, action: Action, planner: Planner, demand: Demand) -> Plan:
        """Moving weights is slow, so a call that merely needs more memory first tries the present cuts."""
        leanest = action is Action.PLAN_LEANEST
        has_run = bool(planner.call_bytes) and self.options.plan is None
        if self.plan is not None and not (self._can_move() or has_run):
            return planner.plan(self.plan, leanest=leanest)
        if action in (Action.CHECK, Action.TUNE):
            with contextlib.suppress(DoesNotFitError):
                kept = planner.plan(self.plan)
                return self._faster_than(kept, planner, demand) if action is Action.TUNE else kept
        has_precedence, self._relatives.has_precedence = self._relatives.has_precedence, False
        plan = planner.plan(leanest=True) if leanest else planner.fastest()
        if has_precedence and planner.time_alone_s() < _WORTH_MOVING * planner.time_s(plan):
            raise WantsRoomError("The other models of the pipeline take room that this one needs for its speed.")
        if self.plan is None or not has_run or plan.weights == self.plan.weights:
            return plan
        # The call's backward is still to come, so the weights move before the next call.
        self._next_plan = plan
        with contextlib.suppress(DoesNotFitError):
            return planner.plan(self.plan)
        return self.plan

    def _faster_than(self, kept: Plan, planner: Planner, demand: Demand) -> Plan:
        """A plan that moves weights, if that pays. Short prompts have the last word, or weights would go to and fro."""
        assert self.plan is not None
        is_smaller = any(other.elements > demand.elements for other, _ in self._tuned)
        if not self._can_move() or self.plan.solution.problem.training > demand.training:
            return kept
        if self._has_moved_back and not is_smaller:
            return kept
        if planner.time_s(moved := planner.fastest()) > _WORTH_MOVING * planner.time_s(kept):
            return kept
        self._has_moved_back |= is_smaller
        return moved
