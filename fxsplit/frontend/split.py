"""What a compiled model carries. Every call of the model or of a submodule comes through here.

A call from outside takes these steps, of which only the last has effects that the model's own code would have:

    find its graph (dispatch) -> see that it fits (deployment) -> lower the graph (dispatch) -> run it, or the Python
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.observer import is_observing
from fxsplit.capture.program_cache import KEEPS_CHANGING, Entry
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture, capture, is_tracing
from fxsplit.devices import trace_device
from fxsplit.errors import FxsplitError, warn
from fxsplit.frontend import overrides, wrappers
from fxsplit.frontend.decoding import Generation
from fxsplit.frontend.dispatch import Dispatcher, GraphCall
from fxsplit.frontend.executable import Executable
from fxsplit.frontend.patcher import Patcher
from fxsplit.frontend.recovery import Attempt, with_second_try
from fxsplit.frontend.remote_refusals import check_may_run_eagerly
from fxsplit.frontend.saving import Saved
from fxsplit.interrupts import with_cleanup, with_lock
from fxsplit.measure.optimizers import OptimizerCost
from fxsplit.options import Options, Settings, parse_options
from fxsplit.plans import LastCall, Plan
from fxsplit.residency.demand import ops_of_graph
from fxsplit.residency.deployment import Deployment, Outcome
from fxsplit.residency.relatives import Relatives
from fxsplit.residency.request import Request
from fxsplit.runtime.eager.call import EagerCall, current_call
from fxsplit.runtime.streaming.loader import Loader
from fxsplit.weights.origins import FileOrigin, check_file_of

T = TypeVar("T")
Function = Callable[..., Any]


def split_of(model: nn.Module) -> Split | None:
    return vars(model).get(overrides.STATE)


@dataclass(frozen=True)
class Prepared:
    """How a call will run."""

    route: GraphCall | Fallback
    outcome: Outcome


class Split(Saved, part="split"):
    """Options are read at first use, so that a decorated class works where its devices are missing."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        plan: Plan | None = None,
        replaced: Function | None = None,
        origins: Mapping[torch.Tensor, FileOrigin] | None = None,
    ) -> None:
        self.model, self.settings = model, settings
        self.patcher = Patcher(model, self, replaced)
        self.relatives = Relatives()
        self.last_call: LastCall | None = None
        self.last_graph: tuple[Executable, Entry] | None = None
        self._first_plan, self.origins = plan, origins or {}
        #: Held while a call is prepared. Calls run without it.
        self._lock = threading.RLock()
        self._generation = Generation()
        self._has_warned = False

    @cached_property
    def options(self) -> Options:
        return dataclasses.replace(parse_options(self.model, self.settings), origins=self.origins)

    @cached_property
    def deployment(self) -> Deployment:
        plan = self._first_plan or self.options.plan
        return Deployment(self.model, self.options, plan, self.relatives, self._follow_placement)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.options, self._trace, self.deployment.streamed)

    @property
    def plan(self) -> Plan | None:
        return self.deployment.plan if "deployment" in vars(self) else self._first_plan

    @property
    def forward(self) -> Function:
        """The model's own ``forward``."""
        return self.patcher.replaced or type(self.model).forward.__get__(self.model)

    # ---- saving ----------------------------------------------------------------------------------

    def to_saved(self) -> tuple[Any, ...]:
        """Graphs and guards are rebuilt after loading."""
        for parameter in self.model.parameters() if self.origins else ():
            check_file_of(parameter)
        settings: dict[str, Any] = dict(self.settings)
        if isinstance(optimizer := settings.get("optimizer"), OptimizerCost):
            settings["optimizer"] = dataclasses.asdict(optimizer)
        return self.model, settings, self.plan, self.patcher.replaced

    @classmethod
    def from_saved(cls, *values: Any) -> Split:
        model, settings, plan, replaced = values
        if isinstance(optimizer := settings.get("optimizer"), dict):
            settings["optimizer"] = OptimizerCost(**optimizer)
        return cls(model, settings, plan, replaced)

    def __deepcopy__(self, memo: dict[int, Any]) -> Split:
        twin = Split.from_saved(*copy.deepcopy(self.to_saved(), memo))
        twin.relatives.follow(twin, self)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load format 1."""
        Split.__init__(self, state["model"], state["settings"], state["plan"], state["replaced"])

    # ---- calls -----------------------------------------------------------------------------------

    def call(self, module: nn.Module, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run ``function``, which is the model's own ``forward`` or a whole call of one of its modules."""
        running = current_call(self)
        if (running and running.sealed) or is_tracing():
            return function(*args, **kwargs)
        if (
            module is self.model
            and _is_whole_call(function)
            and isinstance(vars(module).get("forward"), overrides.Forward)
        ):
            # The model's own hooks run outside its graph.
            return function(*args, **kwargs)
        if running:
            return running.run_module(module, function, args, kwargs)
        if self.plan is None and any(map(nn.parameter.is_lazy, self.model.parameters())):
            # Lazy layers learn their sizes from a first call, and there is nothing to place before it.
            return function(*args, **kwargs)
        request = Request(
            module, function, Inputs.of(*integrations.prepare_call(module, args, kwargs), with_counters=True)
        )
        return self.serve(request, self._run_eagerly)

    def serve(self, request: Request, run_python: Callable[[Request, Fallback, Plan | None], Any]) -> Any:
        """Run a call from outside as a graph, or else with ``run_python``."""

        def run(prepared: Prepared) -> Any:
            route, outcome = prepared.route, prepared.outcome
            if isinstance(route, GraphCall):
                kind = request.is_train_step, route.batch.microbatches
                result = _loading(self.deployment.loader(outcome.plan, request.module, kind), route.run)
                self.last_call = route.described
            elif outcome.postponed is None:
                result = run_python(request, route, outcome.plan)
            else:
                action = functools.partial(run_python, request, route, outcome.plan)
                observe = functools.partial(self.deployment.observe, request, outcome.postponed, action)
                return with_lock(self._lock, observe)
            self.deployment.pending.watch(result)
            return result

        def attempt() -> Attempt:
            prepared = self.prepare(request)
            return Attempt(prepared.route, prepared.outcome.demand, functools.partial(run, prepared))

        return self._as_caller(lambda: with_second_try(self.deployment, request, attempt))

    def generate(self, module: nn.Module, lengths: integrations.Lengths, action: Callable[[], T]) -> T:
        """Run ``action``, which generates with ``module``. Its first step is planned for all of them."""
        state, outer = self._generation, dict(vars(self._generation))

        def generating() -> T:
            vars(state).update(is_on=True, first_step=module, lengths=lengths, plan=None, fit=None)
            return action()

        def restore() -> None:
            vars(state).clear()
            vars(state).update(outer)

        def run() -> T:
            return with_cleanup(generating, restore)

        def begin() -> tuple[T] | None:
            # Generation asks the model for its device before it calls it.
            self.deployment.follow_changes(place_unplanned=True)
            # The first plan moves the weights, so other threads wait for this whole call.
            return (run(),) if self.plan is None else None

        return self._as_caller(lambda: (with_lock(self._lock, begin) or (run(),))[0])

    def prepare(self, request: Request, traced: Capture | None = None) -> Prepared:
        """Do all that comes before a call's effects. ``traced`` is a trace of the call, if there is one."""
        if private.transforms_active():
            if self.plan is None:
                raise FxsplitError(
                    "Call the model once, or pass example_args, before using it under a transform or a tracer."
                )
            return Prepared(Fallback("is called under a transform, a tracer or a dispatch mode"), Outcome(self.plan))
        prepare = functools.partial(with_lock, self._lock, lambda: self._prepare(request, traced))
        # Relatives are moved outside this model's lock, since they take their own.
        prepared = self.relatives.with_room(self.model, prepare)
        self.relatives.announce(self.plan)
        return prepared

    def when_idle(self, action: Callable[[], object]) -> bool:
        """Run ``action``, which moves the weights, unless a call relies on where they are. Returns whether it ran."""

        def run() -> bool:
            if is_idle := not (self.deployment.callers or self.deployment.pending):
                action()
            return is_idle

        return not self.deployment.callers and with_lock(self._lock, run)

    def _prepare(self, request: Request, traced: Capture | None) -> Prepared:
        deployment, generation = self.deployment, self._generation
        deployment.follow_changes(place_unplanned=False)
        dispatcher, is_first_step = self._dispatcher, request.module is generation.first_step
        if is_first_step:
            request = dataclasses.replace(request, lengths=generation.lengths)
        found = generation.lack_of_room(request.inputs, self.options.devices) or self._find(request, traced)
        outcome = Outcome(generation.plan or self.plan)
        if is_first_step or (not generation.is_on and deployment.is_planned_for(request.module)):
            ops = _ops(found)
            known = found.program if isinstance(found, Entry) and found.shapes == request.inputs.shapes else None
            outcome = deployment.admit(request, ops, known or (traced.program if traced else None))
            # The weights have been placed anew, and graphs are made for one placement.
            if self._dispatcher is not dispatcher:
                found = self._find(request, outcome.traced)
                if outcome.demand is not None and _ops(found) != ops:
                    outcome = deployment.identify(outcome, request, _ops(found))
            if is_first_step:
                generation.first_step, generation.plan, generation.fit = None, outcome.plan, outcome.fit
        if self.plan is None:
            deployment.follow_changes(place_unplanned=True)
        if isinstance(found, Fallback) or outcome.plan is None:
            return Prepared(found if isinstance(found, Fallback) else _UNPLANNED, outcome)
        if request.module is not self.model and not self._is_worth_a_graph(request.module, outcome.plan):
            return Prepared(_SMALL_PART, outcome)
        route = self._dispatcher.lower(found, outcome.plan, request, request.inputs.device)
        if request.module is self.model and isinstance(route, GraphCall):
            self.last_graph = route.executable, found
        return Prepared(route, outcome)

    def _find(self, request: Request, traced: Capture | None) -> Entry | Fallback:
        if self.plan is None:
            return _UNPLANNED
        if request.module is not self.model and not self._is_worth_a_graph(request.module, self.plan):
            return _SMALL_PART
        return self._dispatcher.find(request, traced)

    def _as_caller(self, action: Callable[[], T]) -> T:
        """Run ``action`` as a call that other threads must not move the weights under."""
        callers, token, grad_enabled = self.deployment.callers, object(), torch.is_grad_enabled()

        def counted() -> T:
            with_lock(self._lock, lambda: callers.update({token: threading.get_ident()}))
            try:
                return action()
            except KeyboardInterrupt:
                # It may have struck while ``no_grad`` was being entered or left.
                torch.set_grad_enabled(grad_enabled)
                raise

        return with_cleanup(functools.partial(wrappers.outside_wrappers, counted), lambda: callers.pop(token, None))

    def _follow_placement(self) -> None:
        self.relatives.has_moved = True
        whereabouts = self.deployment.map().whereabouts if self.plan else {}
        self.patcher.route(
            {module for module, each in whereabouts.items() if each.device is not None and not each.spans}
        )
        self._dispatcher, self.last_graph = Dispatcher(self.options, self._trace, self.deployment.streamed), None

    def _trace(self, function: Function, inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
        return capture(self.model, function, inputs, trace_device(self.options.devices), earlier=earlier)

    def _is_pipelined(self, plan: Plan | None) -> bool:
        planned = plan.solution.problem.microbatches if plan else 1
        return self.options.mode != "eager" and (self.options.microbatches or planned) > 1

    def _is_worth_a_graph(self, module: nn.Module, plan: Plan | None) -> bool:
        where = self.deployment.map().whereabouts.get(module)
        return where is not None and (where.remote or (self._is_pipelined(plan) and where.spans))

    # ---- eager calls -----------------------------------------------------------------------------

    def _run_eagerly(self, request: Request, fallback: Fallback, plan: Plan | None) -> Any:
        module, inputs = request.module, request.inputs
        if module is self.model and self.options.mode == "graph" and not fallback.saves_memory:
            raise FxsplitError(
                f'The model {fallback.reason}, so it cannot run as a graph. Change that, or use mode="auto".'
            )
        if plan is not None:
            check_may_run_eagerly(self.model, module, self.options, fallback.reason)
        graphs: dict[nn.Module, LastCall] = {}
        wants_graph = self._is_pipelined(plan) or self._is_worth_a_graph(module, plan)
        may_graph = wants_graph and not (fallback.is_fault or fallback.saves_memory)
        loader = self.deployment.loader(plan, module, "eager")
        try_graph = functools.partial(self._try_inner_graph, plan, graphs, loader)
        call = EagerCall(
            self,
            self.deployment.map(),
            try_graph if may_graph and not private.transforms_active() else None,
            inputs.device,
            loader,
        )
        result = _loading(loader, lambda _: call.run(module, request.function, inputs.args, inputs.kwargs))
        if module is self.model:
            self._note_eager_call(fallback, plan, graphs)
        return result

    def _try_inner_graph(
        self,
        plan: Plan | None,
        graphs: dict[nn.Module, LastCall],
        loader: Loader | None,
        module: nn.Module,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any] | None:
        if plan is None or not self._is_worth_a_graph(module, plan) or integrations.is_collecting():
            return None
        request = Request(module, function, Inputs.of(args, kwargs, with_counters=True))

        def lower() -> GraphCall | Fallback:
            found = self._dispatcher.find(request)
            return found if isinstance(found, Fallback) else self._dispatcher.lower(found, plan, request, None)

        route = with_lock(self._lock, lower)
        if isinstance(route, Fallback):
            check_may_run_eagerly(self.model, module, self.options, route.reason)
            return None
        graphs[module] = route.described
        return (route.run(loader),)

    def _note_eager_call(self, fallback: Fallback, plan: Plan | None, graphs: dict[nn.Module, LastCall]) -> None:
        paths = tuple(path for path, module in self.model.named_modules() if module in graphs) if graphs else ()
        inner = max(graphs.values(), key=lambda each: each.microbatches, default=LastCall("eager", 1))
        self.last_call = dataclasses.replace(inner, mode="eager", reason=f"the model {fallback.reason}", graphs=paths)
        # Generation goes one token at a time, so it has no pipeline to lose.
        is_slower = self._is_pipelined(plan) and inner.microbatches == 1 and not self._generation.is_on
        is_slower = is_slower and not is_observing()
        is_uncompiled = compiler_around() is not None and not graphs and not is_observing()
        is_notable = is_slower or is_uncompiled or fallback.is_fault or fallback.reason == KEEPS_CHANGING
        if is_notable and not self._has_warned:
            lost = ", without its pipeline," if is_slower else ", without torch.compile," if is_uncompiled else ""
            self._has_warned = True
            warn(
                f"fxsplit runs the model eagerly{lost} because it "
                f"{fallback.reason}. The results are the same. fxsplit.explain(model) says more."
            )


_UNPLANNED = Fallback("has no plan")
_SMALL_PART = Fallback("is a part that gains nothing from a graph")


def _loading(loader: Loader | None, call: Callable[[Loader | None], T]) -> T:
    return call(None) if loader is None else loader.run(functools.partial(call, loader))


def _ops(found: Entry | Fallback) -> int | None:
    if isinstance(found, Fallback):
        return None
    if ops_of_graph not in found.built:
        assert found.program is not None
        found.built[ops_of_graph] = ops_of_graph(found.program)
    return found.built[ops_of_graph]


def _is_whole_call(function: Function) -> bool:
    return getattr(function, "__name__", None) == private.CALL
