"""What a compiled model carries: its options, its placement and its graphs. Every call of it comes through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxsplit import integrations
from fxsplit import torch_private as private
from fxsplit.capture.cache import Entry, ProgramCache
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture, capture, is_tracing
from fxsplit.compiled import overrides
from fxsplit.compiled.deployment import Deployment
from fxsplit.compiled.eager import EagerCall, current_call
from fxsplit.compiled.executable import Executable
from fxsplit.compiled.generation import route_generation, unroute_generation
from fxsplit.compiled.returned import results_to
from fxsplit.devices import trace_device
from fxsplit.errors import FxsplitError, warn
from fxsplit.lower.partition import UnplaceableError
from fxsplit.options import Options, Settings, parse_options
from fxsplit.plans import LastCall, Plan
from fxsplit.remote.refusals import check_may_run_eagerly

Function = Callable[..., Any]


def split_of(model: nn.Module) -> Split | None:
    return vars(model).get(overrides.STATE)


class Split:
    """Options are read at first use, so that a decorated class works where its devices are missing."""

    def __init__(
        self, model: nn.Module, settings: Settings, plan: Plan | None = None, replaced: Function | None = None
    ) -> None:
        self.model, self.settings = model, settings
        self.last_call: LastCall | None = None
        self.last_graph: tuple[Executable, Entry] | None = None
        self._first_plan, self._replaced = plan, replaced
        self._caches: dict[tuple[nn.Module, str], ProgramCache] = {}
        self._routed: list[nn.Module] = []
        self._inner_graphs: dict[nn.Module, int] = {}
        self._has_warned = False

    @cached_property
    def options(self) -> Options:
        return parse_options(self.model, self.settings)

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment(self.model, self.options, self._first_plan or self.options.plan, self._follow_placement)

    @property
    def plan(self) -> Plan | None:
        return self.deployment.plan if "deployment" in vars(self) else self._first_plan

    # ---- joining and leaving the model -----------------------------------------------------------

    def attach(self) -> None:
        self._adopt_modules()
        members = vars(self.model)
        self._replaced = members.get("forward")
        members[overrides.STATE] = self
        members["forward"], members[private.CONVERT] = overrides.Forward(self.model), overrides.Convert(self.model)

    def detach(self) -> None:
        members = vars(self.model)
        self._unroute()
        del members[overrides.STATE], members[private.CONVERT]
        # A library may have wrapped forward since. Its wrapper then finds no state, and calls the class's.
        if isinstance(members.get("forward"), overrides.Forward):
            del members["forward"]
            if self._replaced is not None:
                members["forward"] = self._replaced
        integrations.withdraw(self.model)

    def _adopt_modules(self) -> None:
        """Route the calls of the model's present submodules here. Of nested splits, the outermost wins."""
        integrations.take_over(self.model)
        for module in self.model.modules():
            if (inner := split_of(module)) not in (None, self):
                inner.detach()
        self._unroute()
        self._routed = [module for module in self.model.modules() if _holds_tensors(module)]
        for module in self._routed:
            overrides.route_calls(module, self)
            route_generation(module)
        integrations.announce(self.model)
        self._caches.clear()
        self.last_graph = None

    def _follow_placement(self) -> None:
        """A part on one device can run without this split, so keeping it must not keep the rest of the model."""
        self._adopt_modules()
        for module, region in self.deployment.map().regions.items() if self.plan else ():
            if region.device is not None and not region.spans:
                overrides.route_calls(module, self, weakly=True)

    def _unroute(self) -> None:
        for module in (*self._routed, *self.model.modules()):
            if overrides.handler_of(module) in (self, None):
                overrides.unroute_calls(module)
                unroute_generation(module)

    def __getstate__(self) -> dict[str, Any]:
        """Graphs and guards are rebuilt after loading."""
        return {
            "format": 1,
            "model": self.model,
            "settings": self.settings,
            "plan": self.plan,
            "replaced": self._replaced,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Split.__init__(self, state["model"], state["settings"], state["plan"], state["replaced"])

    # ---- calls -----------------------------------------------------------------------------------

    @property
    def forward(self) -> Function:
        """The model's own ``forward``."""
        return self._replaced or type(self.model).forward.__get__(self.model)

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

        args, kwargs = integrations.prepare_call(module, args, kwargs)
        inputs = Inputs.of(args, kwargs)
        executable = self.prepare(module, function, inputs)
        if isinstance(executable, str):
            result = self._run_eagerly(module, function, inputs, executable)
        else:
            context = executable.begin(inputs)
            result = executable(context, inputs)
            self.last_call = LastCall("graph", len(context.rows))
        self.deployment.pending.watch(result)
        return result

    def prepare(
        self,
        module: nn.Module,
        function: Function,
        inputs: Inputs,
        *,
        traced: Capture | None = None,
        one_f_one_b: bool = False,
    ) -> Executable | str:
        """The graph for a call from outside, or the reason why there is none."""
        if private.transforms_active():
            if self.plan is None:
                raise FxsplitError(
                    "Call the model once, or pass example_args, before using it under a transform or a tracer."
                )
            return "is called under a transform, a tracer or a dispatch mode"
        traced = self.deployment.prepare(module, function, inputs, one_f_one_b=one_f_one_b) or traced
        entry = self._cache(module, function).add(inputs, traced) if traced and not inputs.opaque else None
        if module is not self.model and not self._is_worth_a_graph(module):
            return ""
        return self._executable(module, function, inputs, inputs.device, entry)

    def _executable(
        self,
        module: nn.Module,
        function: Function,
        inputs: Inputs,
        output_device: torch.device | None,
        entry: Entry | None = None,
    ) -> Executable | str:
        if self.options.mode == "eager":
            return 'was compiled with mode="eager"'
        entry = entry or self._cache(module, function).lookup(inputs, functools.partial(self._trace, function))
        if entry.program is None or self.plan is None:
            return entry.reason or "has no plan"
        if output_device not in entry.built:
            try:
                entry.built[output_device] = Executable(entry, self.plan, self.options, inputs, output_device)
            except UnplaceableError as error:
                entry.built[output_device] = str(error)
        built = entry.built[output_device]
        if module is self.model and isinstance(built, Executable):
            self.last_graph = built, entry
        return built

    def _cache(self, module: nn.Module, function: Function) -> ProgramCache:
        key = module, getattr(function, "__name__", "")
        return self._caches.get(key) or self._caches.setdefault(key, ProgramCache())

    def _trace(self, function: Function, inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
        return capture(self.model, function, inputs, trace_device(self.options.devices), earlier=earlier)

    def _is_pipelined(self) -> bool:
        planned = self.plan.solution.problem.microbatches if self.plan else 1
        return self.options.mode != "eager" and (self.options.microbatches or planned) > 1

    def _is_worth_a_graph(self, module: nn.Module) -> bool:
        region = self.deployment.map().regions.get(module)
        return region is not None and (region.remote or (self._is_pipelined() and region.spans))

    def _run_eagerly(self, module: nn.Module, function: Function, inputs: Inputs, reason: str) -> Any:
        is_root = module is self.model
        if is_root and self.options.mode == "graph":
            raise FxsplitError(f'The model {reason}, so it cannot run as a graph. Change that, or use mode="auto".')
        if self.plan is not None:
            check_may_run_eagerly(self.model, module, self.options, reason)
        self._inner_graphs = {}
        may_graph = (self._is_pipelined() or self._is_worth_a_graph(module)) and not private.transforms_active()
        call = EagerCall(self, self.deployment.map(), self._try_inner_graph if may_graph else None)
        with call.active():
            result = call.run_python(module, function, inputs.args, inputs.kwargs)
        if inputs.device is not None:
            call.gather_scalars(inputs.device)
        if is_root:
            self._note_eager_call(reason)
        return results_to(inputs.device, result)

    def _try_inner_graph(
        self, module: nn.Module, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any] | None:
        inputs = Inputs.of(args, kwargs)
        if self.plan is None or not self._is_worth_a_graph(module) or integrations.is_collecting():
            return None
        executable = self._executable(module, function, inputs, None)
        if isinstance(executable, str):
            check_may_run_eagerly(self.model, module, self.options, executable)
            return None
        context = executable.begin(inputs)
        self._inner_graphs[module] = len(context.rows)
        return (executable(context, inputs),)

    def _note_eager_call(self, reason: str) -> None:
        graphs = self._inner_graphs
        paths = tuple(path for path, module in self.model.named_modules() if module in graphs) if graphs else ()
        self.last_call = LastCall("eager", max(graphs.values(), default=1), f"the model {reason}", paths)
        # Generation goes one token at a time, so it has no pipeline to lose.
        is_slower = self._is_pipelined() and self.last_call.microbatches == 1 and not self.deployment.is_generating
        if is_slower and not self._has_warned:
            self._has_warned = True
            warn(
                f"fxsplit runs the model eagerly, without its pipeline, because it {reason}. "
                "The results are the same. fxsplit.explain(model) says more."
            )


def _is_whole_call(function: Function) -> bool:
    return getattr(function, "__name__", None) == private.CALL


def _holds_tensors(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None
