"""Keeps a model placed: plans at its first call, plans again when it must, and follows changes to its layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fxsplit import torch_private as private
from fxsplit.capture.guards import Guard
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import Capture, capture, named_tensors
from fxsplit.compiled.demand import Allowance, Demand, PendingBackward
from fxsplit.compiled.eager import Map
from fxsplit.compiled.placement import move, planned_homes, provisional_homes, resident_bytes
from fxsplit.devices import trace_device
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.options import Options
from fxsplit.planning import Situation, plan_for
from fxsplit.plans import Plan


def make_plan(
    model: nn.Module, traced: Capture, inputs: Inputs, options: Options, keep: Plan | None = None, **situation: Any
) -> Plan:
    optimized = sum(
        tensor.nbytes for tensor in inputs.tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad
    )
    with torch.inference_mode(False), torch.enable_grad(), private.without_autocast(), _without_saved_tensor_hooks():
        return plan_for(
            model,
            traced.program,
            options,
            Situation(inputs.device, resident_bytes(model), optimized, **situation),
            keep,
        )


def _without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the first call must not take the probes' tensors for the model's."""
    if private.saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def trace_for_planning(model: nn.Module, function: Callable[..., Any], inputs: Inputs, options: Options) -> Capture:
    return capture(model, function, inputs, trace_device(options.devices), thorough=True)


def check_plan(plan: Plan, model: nn.Module, options: Options) -> None:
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
    if name := next((name for name in have | want if have.get(name) != want.get(name)), None):
        theirs, ours = (f"of shape {list(shapes[name])}" if name in shapes else "missing" for shapes in (want, have))
        raise FxsplitError(
            f"The plan was made for another model, a {plan.model}: {name} is {theirs} in the plan and {ours} in "
            f"this {type(model).__name__}. Make a new plan, or leave out plan=."
        )


class Deployment:
    def __init__(self, model: nn.Module, options: Options, plan: Plan | None, on_change: Callable[[], None]) -> None:
        self.model, self.options, self.plan = model, options, plan
        self.pending = PendingBackward()
        self._on_change = on_change
        self._is_final = plan is not None
        self._demand = Demand.of_model(model)
        self._allowance = plan and Allowance(plan, self._demand.as_planned(plan))
        # What fits besides: inference or generation, in a placement that was planned for something else.
        self._aside: Allowance | None = None
        # While a module generates: that module until its first call, and how much its cache will grow.
        self._generation: tuple[nn.Module | None, float] | None = None
        self._members: Guard | None = None
        self._homes: dict[int, str] = {}
        self._map: Map | None = None

    def prepare(
        self, module: nn.Module, function: Callable[..., Any], inputs: Inputs, *, one_f_one_b: bool = False
    ) -> Capture | None:
        """Make the model ready for a call from outside. If that took a trace of it, return the trace."""
        changed = self._members is None or not self._members.holds()
        if changed:
            self._demand = Demand.of_model(self.model)
        generator, cache_growth = self._generation or (None, 1.0)
        demand = self._demand.with_inputs(inputs, cache_growth)
        traced = None
        if self._needs_plan(module, demand):
            traced = trace_for_planning(self.model, function, inputs, self.options)
            # The real call is about to raise, and nothing can be learnt from it.
            if not traced.program.rejected:
                before = self.plan
                self._replan(traced, inputs, demand, one_f_one_b=one_f_one_b, cache_growth=cache_growth)
                self._is_final = self._is_final or module is self.model
                changed = changed or self.plan is not before
        if module is generator:
            self._generation = None, cache_growth
        if changed:
            self.place()
        return traced

    @contextlib.contextmanager
    def generating(self, module: nn.Module, cache_growth: float) -> Iterator[None]:
        """Plan for all the calls inside at the first one of ``module``. Nothing moves while its cache fills."""
        # Generation asks the model for its device before it calls it.
        if self._members is None or not self._members.holds():
            self._demand = Demand.of_model(self.model)
            self.place()
        outer, self._generation = self._generation, (module, cache_growth)
        try:
            yield
        finally:
            self._generation = outer

    @property
    def is_generating(self) -> bool:
        return self._generation is not None

    def place(self) -> None:
        options = self.options
        homes = (
            planned_homes(self.model, self.plan, options.devices)
            if self.plan
            else provisional_homes(self.model, options)
        )
        if empty := next((name for name, tensor in named_tensors(self.model) if tensor.is_meta), None):
            raise FxsplitError(f"{empty} is on the meta device and has no values. Pass weights= with a checkpoint.")
        move(self.model, {name: device.location for name, device in homes.items()})
        self._homes = {id(tensor): homes[name].name for name, tensor in named_tensors(self.model)}
        self._map = None
        self._on_change()
        tables = [vars(module)[table] for module in self.model.modules() for table in ("_parameters", "_modules")]
        # TorchScript keeps its members in C++, where they cannot be replaced.
        tables = [table for table in tables if isinstance(table, dict)]
        self._members = Guard(tables, tensors=self.model.parameters())

    def map(self) -> Map:
        if self._map is None or not self._map.guard.holds():
            self._map = Map(self.model, self._homes)
        return self._map

    def _needs_plan(self, module: nn.Module, demand: Demand) -> bool:
        if self._generation is not None:
            return module is self._generation[0] and not (self._aside and self._aside.covers(demand))
        if module is not self.model:
            # Some trainers call only the backbone, and never the model.
            if self._is_final or 2 * Demand.of_model(module).weight_bytes <= demand.weight_bytes:
                return False
        elif not self._is_final:
            return not self.pending
        return not any(each and each.covers(demand) for each in (self._allowance, self._aside))

    def _replan(self, traced: Capture, inputs: Inputs, demand: Demand, **situation: Any) -> None:
        def attempt(keep: Plan | None) -> Plan:
            return make_plan(self.model, traced, inputs, self.options, keep, **situation)

        first_training = demand.training and not (self.plan and self.plan.solution.problem.training)
        may_move = self.options.plan is None and not self.pending
        is_provisional = not self._is_final and not (self._generation and self._allowance)
        if self.plan is None or (may_move and (first_training or is_provisional)):
            plan = attempt(None)
        else:
            try:
                plan = attempt(self.plan)
            except DoesNotFitError:
                if not may_move:
                    raise
                plan = attempt(None)
        self._aside = None if demand.training else Allowance(plan, demand)
        # Evaluating or generating between training steps must not cost them their plan.
        if not demand.training and self.plan and self.plan.weights == plan.weights:
            problem = self.plan.solution.problem
            if problem.training or (self._generation and problem.microbatches > 1):
                return
        self.plan, self._allowance = plan, Allowance(plan, demand)
