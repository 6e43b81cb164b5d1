"""Finds what runs a call: a graph that is ready to go, or a fallback that says why there is none."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.generalizing import likely_shapes
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program_cache import Entry, ProgramCache
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture, capture
from fxsplit.devices import trace_device
from fxsplit.frontend.executable import Executable
from fxsplit.integrations import stored_bytes
from fxsplit.lower.partition import UnplaceableError
from fxsplit.plans import LastCall, Plan
from fxsplit.residency.demand import Demand, ops_of_graph, ops_of_python
from fxsplit.residency.ledger import LEDGER, Account, Ticket
from fxsplit.residency.request import Request
from fxsplit.residency.short_prompts import admit_untraced, may_skip_trace
from fxsplit.residency.streamed_weights import buffer_bytes
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.eager.whereabouts import ModelMap
from fxsplit.runtime.streaming.loader import Loader, Order

UNPLANNED = Fallback("has no plan")
_SMALL_PART = Fallback("is a part that gains nothing from a graph")
_NOT_TRACED = Fallback("was given a short prompt of a new kind, which is not worth a trace yet", is_chosen=True)


@dataclass(frozen=True)
class GraphCall:
    """A call whose graph has been lowered. Nothing of it has happened yet."""

    entry: Entry
    executable: Executable
    batch: Batch
    request: Request

    @property
    def described(self) -> LastCall:
        return self.executable.described(self.batch)

    def bound(self, loader: Loader | None) -> Callable[[], Any]:
        run = self.executable.train if self.request.is_train_step else self.executable
        return functools.partial(run, self.batch, self.request.inputs, loader)


class Dispatcher:
    """The graphs of one model, for as long as it has the same layers in the same places."""

    def __init__(self, account: Account) -> None:
        self.account = account
        new_cache = functools.partial(ProgramCache, functools.partial(likely_shapes, account.model))
        self._caches: defaultdict[tuple[nn.Module, str], ProgramCache] = defaultdict(new_cache)
        #: Functions on which capture itself failed, and for which arguments. It is not tried again for those.
        self._faults: dict[tuple[nn.Module, str], tuple[tuple[Any, ...], Fallback]] = {}
        self._is_major: dict[nn.Module, bool] = {}
        self._map: ModelMap | None = None

    def find(self, request: Request, traced: Capture | None = None) -> Entry | Fallback:
        """The entry with the program that is true for ``request``. ``traced`` is a trace of it, if there is one."""
        if (plan := self.account.plan) is None:
            return UNPLANNED
        if request.module is not self.account.model and not self.is_worth_a_graph(request.module, plan):
            return _SMALL_PART
        if self.account.options.mode == "eager":
            return Fallback('was compiled with mode="eager"')
        inputs, cache = request.inputs, self._caches[request.key]
        if (fault := self._faults.get(request.key)) and fault[0] == inputs.signature():
            return fault[1]
        try:
            if traced is not None and not inputs.opaque:
                entry = cache.add(inputs, traced)
            else:
                entry = cache.lookup(inputs, functools.partial(self._trace, request.function))
        except Exception as error:
            fallback = Fallback.after(error)
            self._faults[request.key] = inputs.signature(), fallback
            return fallback
        if entry.program is None:
            return Fallback(str(entry.reason), program=entry.traced_at(inputs.shapes))
        return entry

    def instead_of_a_trace(self, request: Request, ticket: Ticket) -> tuple[Fallback, Plan] | None:
        """For a short prompt that has no graph yet, and is admitted to run eagerly."""
        options = self.account.options
        is_free = options.mode == "auto" and all(device.backend.runs_python for device in options.devices)
        if not (is_free and may_skip_trace(ticket, request)) or compiler_around() is not None:
            return None
        if self._caches[request.key].has(request.inputs):
            return None
        budget = admit_untraced(ticket, self.demand(request, _NOT_TRACED))
        return (_NOT_TRACED, budget.plan) if budget else None

    def after_moves(self) -> Dispatcher:
        """One for the same layers in other places. It keeps the traces, and nothing that was made from them."""
        moved = Dispatcher(self.account)
        moved._caches = self._caches
        for cache in self._caches.values():
            cache.follow_weights()
        return moved

    def lower(
        self, entry: Entry, plan: Plan, request: Request, output_device: torch.device | None
    ) -> GraphCall | Fallback:
        """Place ``entry``'s program by ``plan``, and emit what ``request`` needs of it."""
        if request.module is not self.account.model and not self.is_worth_a_graph(request.module, plan):
            return _SMALL_PART
        # The plan is stored too, so that its id stays its own.
        key = id(plan), output_device, compiler_around()
        try:
            if key not in entry.built:
                options, streamed = self.account.options, self.account.streamed
                executable = Executable(
                    self._watching_stores(entry), plan, options, request.inputs, output_device, streamed
                )
                entry.built[key] = plan, executable
            built = entry.built[key][1]
            if isinstance(built, Fallback):
                return built
            return GraphCall(entry, built, built.prepare(request.inputs, train=request.is_train_step), request)
        except UnplaceableError as error:
            fallback = Fallback(str(error))
        except Exception as error:
            fallback = Fallback.after(error)
        entry.built[key] = plan, fallback
        return fallback

    def runner(self, route: GraphCall, plan: Plan | None) -> Callable[[], Any]:
        """What makes the call, and streams the weights that it needs."""
        loader = self.loader(plan, lambda: route.executable.orders(route.batch, train=route.request.is_train_step))
        return functools.partial(loader.run, route.bound(loader)) if loader else route.bound(None)

    def demand(self, request: Request, found: Entry | Fallback) -> Demand:
        """What ``request`` asks of memory, if ``found`` is what runs it."""
        if isinstance(found, Fallback):
            ops = ops_of_python(self._modules, self.parameters, request)
        elif (ops := found.built.get(ops_of_graph)) is None:
            assert found.program is not None
            ops = found.built[ops_of_graph] = ops_of_graph(found.program)
        return Demand.of(request, ops, self.account.model, self.parameters)

    def is_major(self, module: nn.Module) -> bool:
        """Whether calls of ``module`` get a plan and a check of their memory. Some trainers call only the backbone."""
        if module not in self._is_major:
            model = self.account.model
            ours, whole = (sum(map(stored_bytes, each.parameters())) for each in (module, model))
            # A diffusers pipeline calls the two halves of its autoencoder, and either may need the most memory of all.
            self._is_major[module] = module is model or (8 if LEDGER.peers_of(model) else 2) * ours > whole
        return self._is_major[module]

    def is_pipelined(self, plan: Plan | None) -> bool:
        options, planned = self.account.options, plan.solution.problem.microbatches if plan else 1
        return options.mode != "eager" and (options.microbatches or planned) > 1

    def is_worth_a_graph(self, module: nn.Module, plan: Plan | None) -> bool:
        """A submodule gains from a graph if that pipelines, shards or replays it, or if it cannot run without one."""
        ticket = LEDGER.ticket_of(self.account)
        generates = self.account.options.replay and ticket is not None and ticket.generates_with is module
        if generates or (plan is not None and plan.axis and self.is_major(module)):
            return True
        where = self.map().whereabouts.get(module)
        return where is not None and (where.needs_graph or (self.is_pipelined(plan) and where.spans))

    def map(self) -> ModelMap:
        if self._map is None or not self._map.guard.holds():
            self._map = ModelMap(self.account.model, self.account.homes, self.account.streamed)
        return self._map

    def loader(self, plan: Plan | None, orders: Callable[[], list[Order]]) -> Loader | None:
        """For one call that runs by ``plan``. None if nothing is streamed."""
        if not (streamed := self.account.streamed).devices:
            return None
        return Loader(streamed, buffer_bytes(streamed, plan, self.account.options), orders())

    def _watching_stores(self, entry: Entry) -> Entry:
        """A tensor that the call stores waits for its backward pass, like one that it returns."""
        assert entry.program is not None
        if not (results := entry.program.results).stores:
            return entry
        watch = self.account.pending.watch

        def store_and_watch(store: Callable[[Any], Any], value: Any) -> None:
            store(value)
            watch(value)

        stores = tuple(functools.partial(store_and_watch, store) for store in results.stores)
        return replace(entry, program=replace(entry.program, results=replace(results, stores=stores)))

    def _trace(self, function: Callable[..., Any], inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
        return capture(
            self.account.model, function, inputs, trace_device(self.account.options.devices), earlier=earlier
        )

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self.account.model.modules())

    @cached_property
    def parameters(self) -> list[torch.Tensor]:
        return list(self.account.model.parameters())
