"""What a compiled model carries. Every call of the model or of a submodule comes through here.

A call from outside takes these steps, of which only the last has the effects that the model's own code would have:

    take a ticket -> find its graph -> see that it fits -> lower the graph -> run it, or else the model's Python
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.fallback import Fallback
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.program_cache import Entry
from fxsplit.capture.tracing import Capture, is_tracing, named_tensors
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.frontend import overrides, recovery, wrappers
from fxsplit.frontend.decoding import lack_of_room
from fxsplit.frontend.dispatch import UNPLANNED, Dispatcher, GraphCall
from fxsplit.frontend.eager_run import EagerRun
from fxsplit.frontend.executable import Executable
from fxsplit.frontend.patcher import Patcher
from fxsplit.frontend.replayer import Prepared, Replayer
from fxsplit.frontend.saving import Saved
from fxsplit.interrupts import with_cleanup, with_lock, without_collections
from fxsplit.measure.optimizers import OptimizerCost
from fxsplit.options import Options, Settings
from fxsplit.plans import LastCall, Plan
from fxsplit.report.reasons import left_out
from fxsplit.residency.admission import Admission, admit, observe, rename
from fxsplit.residency.ledger import LEDGER, Account, Ticket
from fxsplit.residency.moving import move
from fxsplit.residency.placing import place, update_relatives, with_peers_aside
from fxsplit.residency.request import Request
from fxsplit.runtime.eager.call import current_call
from fxsplit.weights.origins import FileOrigin

T = TypeVar("T")
Function = Callable[..., Any]


def split_of(model: nn.Module) -> Split | None:
    return vars(model).get(overrides.STATE)


class Split(Saved, part="split"):
    """fxsplit's side of one compiled model.

    Attributes:
        account: The model's entry in the ledger.
        last_call: How its latest call ran, for the report.
        last_graph: Its latest call that had a graph, for ``graph_module``.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        plan: Plan | None = None,
        replaced: Function | None = None,
        origins: Mapping[torch.Tensor, FileOrigin] | None = None,
    ) -> None:
        self.model, self.account = model, Account(model, settings, self._on_placed, plan, origins or {})
        self.patcher = Patcher(self.account, self, replaced)
        self.last_call: LastCall | None = None
        self.last_graph: tuple[Executable, Entry] | None = None
        self._dispatcher = Dispatcher(self.account)
        self._has_warned = self._has_named_idle = False
        #: For each running ``generate``, what replays its steps.
        self._replayers: dict[tuple[Ticket | None, nn.Module], Replayer] = {}
        LEDGER.open(self.account)

    @property
    def options(self) -> Options:
        return self.account.options

    @property
    def plan(self) -> Plan | None:
        return self.account.plan

    @property
    def forward(self) -> Function:
        """The model's own ``forward``."""
        return self.patcher.replaced or type(self.model).forward.__get__(self.model)

    # ---- one call, from top to bottom ------------------------------------------------------------

    def call(self, module: nn.Module, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run ``function``, which is the model's own ``forward`` or a whole call of one of its modules."""
        running = current_call(self)
        if (running and running.sealed) or is_tracing():
            return function(*args, **kwargs)
        if running:
            return running.run_module(module, function, args, kwargs)
        if self.plan is None and any(map(nn.parameter.is_lazy, self.model.parameters())):
            # Lazy layers learn their sizes from a first call, and there is nothing to place before it.
            return function(*args, **kwargs)
        if self._replayers and (replayer := self._replayers.get((LEDGER.ticket_of(self.account), module))):
            replayer.run_ahead((args, kwargs))
        integrations.drop_repeated_hooks(module)
        inputs = Inputs.of(args, kwargs, with_counters=True)
        return self.with_ticket(partial(self.serve, Request(module, function, inputs), None))

    def with_ticket(self, action: Callable[[Ticket], T]) -> T:
        """Run ``action`` as this thread's call of the model. Whatever ends it, even Ctrl-C, leaves nothing behind."""
        if (mode := wrappers.running_mode()) is not None:
            return mode.run_outside(partial(self.with_ticket, action))
        if (ticket := LEDGER.ticket_of(self.account)) is not None:
            return action(ticket)
        ticket, grad_enabled = Ticket(self.account), torch.is_grad_enabled()
        try:
            return with_cleanup(partial(action, ticket), partial(LEDGER.leave, ticket))
        except KeyboardInterrupt:
            # It may have struck while ``no_grad`` was being entered or left.
            torch.set_grad_enabled(grad_enabled)
            raise

    def serve(self, request: Request, python: Callable[[], Any] | None, ticket: Ticket) -> Any:
        """Run a call, and again if it runs out of memory. Without a graph, ``python`` replaces the request's own."""
        replayer = self._replayers.get((ticket, request.module))
        for is_last in (False, True):
            attempt = None
            try:
                if replayer is None:
                    route, admission = self.prepare(request, None, ticket)
                else:
                    route, admission = replayer.prepare(request, partial(self.prepare, traced=None, ticket=ticket))
                attempt = recovery.Attempt(ticket, request, route)
                if isinstance(route, GraphCall):
                    run = (replayer and replayer.runner(route)) or self._dispatcher.runner(route, admission.plan)
                else:
                    run = python or partial(self._run_eagerly, ticket, request, route, admission.plan)
                result = observe(ticket, request, admission.postponed, run) if admission.postponed else run()
                break
            except torch.OutOfMemoryError as error:
                cause = recovery.cause_of(error)
            if attempt is None:
                raise recovery.out_of_memory(ticket, cause)
            attempt.prepare_second_try(cause, is_last=is_last)
        if isinstance(route, GraphCall):
            self.last_call = route.described
        if ticket.lengths and request.module is ticket.generates_with:
            ticket.lengths = ticket.lengths.after_a_step()
        self.account.pending.watch(result)
        return result

    def prepare(self, request: Request, traced: Capture | None, ticket: Ticket) -> Prepared:
        """Do all that comes before a call's effects. ``traced`` is a trace of the call, if there is one."""
        LEDGER.enter(ticket)
        # Tracing and planning make many objects, few of which last.
        locked = partial(without_collections, partial(self._with_room, request, traced, ticket))
        while (prepared := with_lock(LEDGER.lock, locked)) is None:
            LEDGER.wait_for_rivals(ticket)
        return prepared

    def _with_room(self, request: Request, traced: Capture | None, ticket: Ticket) -> Prepared | None:
        """The other models of a diffusers pipeline give way if this one lacks room."""
        ticket.is_running = True
        try:
            prepared = self._route(request, traced, ticket)
        except DoesNotFitError:
            if not LEDGER.peers_of(self.model):
                raise
            prepared = with_peers_aside(self.account, partial(self._route, request, traced, ticket))
        ticket.is_running = prepared is not None
        if self.account.has_moved:
            update_relatives(self.account)
        return prepared

    def _route(self, request: Request, traced: Capture | None, ticket: Ticket) -> Prepared | None:
        """Find the call's graph, see that it fits, and lower it. None if the call must wait for other threads."""
        account = self.account
        if private.transforms_active():
            if account.plan is None:
                raise FxsplitError(
                    "Call the model once, or pass example_args, before using it under a transform or a tracer."
                )
            return Fallback("is called under a transform, a tracer or a dispatch mode"), Admission(account.plan)
        if account.members is None or not account.members.holds():
            if account.plan and account.members and self._has_lent_weights():
                return Fallback("is given other weights for each call, as by functional_call"), Admission(account.plan)
            self.follow_changes(place_unplanned=False)
        dispatcher = self._dispatcher
        if ticket.lengths and (ticket.budget or request.module is not ticket.generates_with):
            # One step of generate is admitted for all that follow.
            admission: Admission | None = Admission(ticket.budget.plan if ticket.budget else account.plan)
            found = (ticket.budget and lack_of_room(ticket.budget, request.inputs)) or dispatcher.find(request)
        elif ticket.lengths or dispatcher.is_major(request.module):
            request = dataclasses.replace(request, lengths=ticket.lengths)
            if untraced := dispatcher.instead_of_a_trace(request, ticket):
                return untraced[0], Admission(untraced[1])
            found = dispatcher.find(request, traced)
            admission = admit(ticket, request, dispatcher.demand(request, found), _program_of(found, traced))
            if admission and self._dispatcher is not dispatcher:
                # The weights have moved, and graphs are made for one placement.
                found = self._dispatcher.find(request, admission.traced)
                rename(ticket, self._dispatcher.demand(request, found))
        else:
            admission, found = Admission(account.plan), dispatcher.find(request, traced)
        if admission is None:
            return None
        if admission.plan is None:
            self.follow_changes(place_unplanned=True)
            return UNPLANNED, admission
        self._name_idle_devices(admission.plan)
        if isinstance(found, Fallback):
            return found, admission
        route = self._dispatcher.lower(found, admission.plan, request, request.inputs.device)
        if request.module is self.model and isinstance(route, GraphCall):
            self.last_graph = route.executable, found
        return route, admission

    def _has_lent_weights(self) -> bool:
        """Whether plain tensors stand in for parameters, each where the parameter is. Any graph would serve once."""
        if self.options.mode == "graph" or not all(device.backend.runs_python for device in self.options.devices):
            return False
        now, own = list(self.model.parameters()), self._dispatcher.parameters
        is_lent = not all(isinstance(each, nn.Parameter) for each in now)
        return is_lent and [each.device for each in now] == [each.device for each in own]

    def _run_eagerly(self, ticket: Ticket, request: Request, fallback: Fallback, plan: Plan | None) -> Any:
        eager = EagerRun(self._dispatcher, request, fallback, plan)
        result = eager.run(self)
        if request.module is self.model:
            self.last_call = eager.described
            if not self._has_warned and (warning := eager.warning(is_generating=ticket.lengths is not None)):
                self._has_warned = True
                warn(warning)
        return result

    def generate(self, module: nn.Module, lengths: integrations.Lengths, action: Callable[[], T], ticket: Ticket) -> T:
        """Run ``action``, which generates with ``module``. Its first step is planned for all of them."""
        # The first plan moves the weights in the middle of this call.
        ticket.goes_alone |= self.plan is None
        LEDGER.enter(ticket)
        with_lock(LEDGER.lock, partial(self._begin_generating, module, lengths, ticket))
        replayer = Replayer(ticket)

        def replayed() -> T:
            self._replayers.setdefault((ticket, module), replayer)
            return action()

        def end() -> None:
            if self._replayers.get((ticket, module)) is replayer:
                del self._replayers[ticket, module]
            replayer.put_away()

        try:
            return with_cleanup(replayed, end) if self.options.replay else action()
        except torch.OutOfMemoryError as error:
            cause = recovery.cause_of(error)
        raise recovery.give_up(ticket, cause)

    def _begin_generating(self, module: nn.Module, lengths: integrations.Lengths, ticket: Ticket) -> None:
        ticket.is_running, ticket.generates_with, ticket.lengths, ticket.budget = True, module, lengths, None
        # Generation asks the model for its device before it calls it.
        self.follow_changes(place_unplanned=True)

    # ---- the model's weights ---------------------------------------------------------------------

    def follow_changes(self, *, place_unplanned: bool) -> None:
        """Place the model if it has not been, or if its layers or parameters have changed since."""
        account = self.account
        if account.members is None or not account.members.holds():
            # Graphs hold the weights that have been replaced, whose room the new ones may need.
            self._forget_graphs()
            account.plan = account.plan or account.options.plan
            if account.plan is not None or place_unplanned:
                place(account, account.plan)

    def restore(self, outermost: nn.Module, location: torch.device) -> None:
        """Make the model plain again, with all of ``outermost``, which is the model or wraps it, at ``location``."""
        self._forget_graphs()
        move(outermost, {name: location for name, _ in named_tensors(outermost)})
        with_cleanup(lambda: None, self.patcher.detach)
        overrides.unroute_calls(outermost)

    def _forget_graphs(self, *, keep_traces: bool = False) -> None:
        self._dispatcher = self._dispatcher.after_moves() if keep_traces else Dispatcher(self.account)
        self.last_graph = None
        self.account.recordings.clear()

    def _on_placed(self) -> None:
        self._forget_graphs(keep_traces=True)
        whereabouts = self._dispatcher.map().whereabouts if self.plan else {}
        self.patcher.route({module for module, at in whereabouts.items() if at.device is not None and not at.spans})

    def _name_idle_devices(self, plan: Plan) -> None:
        """Say once why the planner has left out a device. One that the user's own cuts leave out is no surprise."""
        options, is_idle = self.options, len(plan.solution.used_devices) < len(self.options.devices)
        if is_idle and not self._has_named_idle and not (options.split_at or options.pin or options.plan):
            self._has_named_idle = True
            warn(f"fxsplit does not use all devices for this {plan.model}. {' '.join(left_out(plan))}")

    # ---- saving ----------------------------------------------------------------------------------

    def to_saved(self) -> tuple[Any, ...]:
        """Graphs and guards are rebuilt after loading."""
        settings: dict[str, Any] = dict(self.account.settings)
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
        twin.account.original = weakref.ref(LEDGER.original_of(self.account) or self.account)
        return twin


def _program_of(found: Entry | Fallback, traced: Capture | None) -> Program | None:
    """A graph that is true for the call's sizes, if one is at hand."""
    return found.program or (traced.program if traced else None)
