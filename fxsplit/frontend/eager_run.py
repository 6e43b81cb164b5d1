"""A call that runs the model's own Python. Its largest submodules that have graphs still run as those."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import compiler_around
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.observer import is_observing
from fxsplit.capture.program_cache import KEEPS_CHANGING
from fxsplit.errors import FxsplitError
from fxsplit.frontend.dispatch import Dispatcher, GraphCall
from fxsplit.frontend.graph_only import check_may_run_eagerly
from fxsplit.interrupts import with_lock
from fxsplit.plans import LastCall, Plan
from fxsplit.residency.ledger import LEDGER
from fxsplit.residency.request import Request
from fxsplit.runtime.draws import fingerprint, home_generator
from fxsplit.runtime.eager.call import EagerCall


class EagerRun:
    """One such call. Making it raises if the options or the devices allow only a graph."""

    def __init__(self, dispatcher: Dispatcher, request: Request, fallback: Fallback, plan: Plan | None) -> None:
        self._dispatcher, self._request, self._fallback, self._plan = dispatcher, request, fallback, plan
        self._model, self._options = dispatcher.account.model, dispatcher.account.options
        if request.module is self._model and self._options.mode == "graph" and not fallback.is_chosen:
            raise FxsplitError(
                f'The model {fallback.reason}, so it cannot run as a graph. Change that, or use mode="auto".'
            )
        if plan is not None:
            check_may_run_eagerly(self._model, request.module, self._options, fallback.reason)
        self._loader = dispatcher.loader(plan, lambda: dispatcher.account.streamed.eager_orders(request.module))
        self._graphs: dict[nn.Module, LastCall] = {}

    def run(self, owner: object) -> Any:
        """``owner`` is what the submodules' calls will reach meanwhile."""
        dispatcher, plan, module, inputs = self._dispatcher, self._plan, self._request.module, self._request.inputs
        wants_graphs = dispatcher.is_pipelined(plan) or dispatcher.is_worth_a_graph(module, plan)
        bars_graphs = self._fallback.is_fault or self._fallback.is_chosen or private.transforms_active()
        try_graph = self._try_graph if wants_graphs and not bars_graphs else None
        call = EagerCall(owner, dispatcher.map(), try_graph, inputs.device, self._loader)
        run = functools.partial(call.run, module, self._request.function, inputs.args, inputs.kwargs)
        generator = home_generator(inputs.device)
        start = fingerprint(generator) if module.training and not torch.is_grad_enabled() else None
        result = self._loader.run(run) if self._loader else run()
        if start is not None:
            dispatcher.account.pending.note_draws(generator, start)
        return result

    @property
    def described(self) -> LastCall:
        graphs = self._graphs
        paths = tuple(path for path, module in self._model.named_modules() if module in graphs) if graphs else ()
        inner = max(graphs.values(), key=lambda each: each.microbatches, default=LastCall("eager", 1))
        return dataclasses.replace(inner, mode="eager", reason=f"the model {self._fallback.reason}", graphs=paths)

    def warning(self, *, is_generating: bool) -> str | None:
        """What to tell the user, if running eagerly has cost this call speed or is fxsplit's fault."""
        fallback, is_divided = self._fallback, any(each.microbatches > 1 for each in self._graphs.values())
        # Generation goes one token at a time, so it has no pipeline to lose.
        if self._dispatcher.is_pipelined(self._plan) and not (is_divided or is_generating or is_observing()):
            lost = ", without its pipeline,"
        elif compiler_around() is not None and not (self._graphs or is_observing()):
            lost = ", without torch.compile,"
        elif fallback.is_fault or fallback.reason == KEEPS_CHANGING:
            lost = ""
        else:
            return None
        return (
            f"fxsplit runs the model eagerly{lost} because it {fallback.reason}. The results are the same. "
            "fxsplit.explain(model) says more."
        )

    def _try_graph(
        self, module: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any] | None:
        plan = self._plan
        if plan is None or not self._dispatcher.is_worth_a_graph(module, plan) or integrations.is_collecting():
            return None
        request = Request(module, function, Inputs.of(args, kwargs, with_counters=True))
        route = with_lock(LEDGER.lock, functools.partial(self._lower, request, plan))
        if isinstance(route, Fallback):
            check_may_run_eagerly(self._model, module, self._options, route.reason)
            return None
        self._graphs[module] = route.described
        return (route.bound(self._loader)(),)

    def _lower(self, request: Request, plan: Plan) -> GraphCall | Fallback:
        found = self._dispatcher.find(request)
        return found if isinstance(found, Fallback) else self._dispatcher.lower(found, plan, request, None)
