"""Sees to it that a call fits before it runs, by carrying out what ``decision.decide`` asks for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from fxsplit._compat import torch_private as private
from fxsplit.capture.observer import Observer
from fxsplit.capture.program import Program
from fxsplit.capture.splicing import spliced
from fxsplit.capture.tracing import Capture
from fxsplit.errors import DoesNotFitError, warn
from fxsplit.interrupts import with_lock
from fxsplit.plans import Plan
from fxsplit.residency.call_planner import CallPlanner
from fxsplit.residency.capacity import free_on_accelerators
from fxsplit.residency.decision import Remedy, decide, forgone_s, nearest_plan, replaces
from fxsplit.residency.demand import Budget, Demand
from fxsplit.residency.ledger import LEDGER, Ticket
from fxsplit.residency.placing import place
from fxsplit.residency.request import Request

T = TypeVar("T")

_MAX_BUDGETS = 64
#: Weights move for speed alone only if a call then takes at most this share of its time.
_WORTH_MOVING = 0.95


@dataclass(frozen=True)
class Admission:
    """Leave for a call to run.

    Attributes:
        plan: What it runs by; None if the model has not been planned, and cannot be planned from this call.
        traced: A trace of the call, if one had to be made.
        postponed: The remedy that can be applied only once the call has run, and its trace, which stopped early.
            Such a call runs through ``observe``.
    """

    plan: Plan | None
    traced: Capture | None = None
    postponed: tuple[Remedy, Program] | None = None


def admit(ticket: Ticket, request: Request, demand: Demand, known: Program | None) -> Admission | None:
    """Returns None if the call must first wait for other threads, and raises DoesNotFitError if it cannot fit at all.

    ``known`` is the call's graph, if it has one.
    """
    account = ticket.account
    if (upcoming := account.upcoming) is not None and LEDGER.can_move(ticket):
        place(account, upcoming.plan)
        account.budgets, account.tuned = [upcoming], [(upcoming.demand, upcoming.plan)]
    if demand.training:
        account.original = None
    account.calls_since_plan += 1
    account.forgone_s += forgone_s(account, demand)
    ticket.demand, devices = demand, account.options.devices
    decision = decide(LEDGER, ticket, demand, free_on_accelerators(devices))
    if isinstance(decision, Budget):
        ticket.budget = decision
        return Admission(decision.plan)
    if decision is Remedy.WAIT:
        return None
    if private.is_in_backward() and account.plan is not None:
        # A checkpoint is repeating a call, and must get what that call got.
        same = (budget.plan for budget in account.budgets if demand.growth_over(budget.demand) == 1)
        return Admission(next(same, account.plan))

    planner = CallPlanner(account.model, account.options, request, known)
    program = planner.program
    if program is not None and program.rejected:
        # The real call is about to raise, and nothing can be learnt from it.
        return Admission(account.plan, planner.traced)
    is_remote = not all(device.backend.runs_python for device in devices)
    if program is not None and program.error and not demand.is_generation and not is_remote:
        return _postpone(ticket, demand, decision, planner, program)
    rivals = LEDGER.rivals(ticket)
    try:
        budget = _apply(ticket, decision, planner, only_check=bool(rivals))
    except DoesNotFitError as error:
        if account.pending:
            error.add_note(
                "The weights could not move, because a backward pass is pending or this call repeats the dropout of "
                "one without gradients. Make one training step with the largest batch first."
            )
        if not rivals:
            raise
        budget = None
    if budget is None or (rivals and decide(LEDGER, ticket, demand, free_on_accelerators(devices)) is Remedy.WAIT):
        return None
    ticket.budget = budget
    return Admission(budget.plan, planner.traced)


def _postpone(ticket: Ticket, demand: Demand, remedy: Remedy, planner: CallPlanner, stopped: Program) -> Admission:
    """A trace that stopped early knows only the weights, so the call is costed from the ops that really run."""
    account = ticket.account
    if account.plan is None:
        _apply(ticket, Remedy.PLAN, planner)
        account.budgets = []
    assert account.plan is not None
    if planner.request.is_train_step:
        # Its Python calls the model, and that call is observed.
        account.budgets.append(Budget(demand, account.plan))
        return Admission(account.plan, planner.traced)
    return Admission(account.plan, planner.traced, (remedy if account.has_observed else Remedy.PLAN, stopped))


def observe(ticket: Ticket, request: Request, postponed: tuple[Remedy, Program], run: Callable[[], T]) -> T:
    """Run a call whose trace stopped early. Then apply the remedy that was postponed, with the ops that really ran."""
    account, (remedy, stopped) = ticket.account, postponed
    observer, before = Observer(account.model, request.inputs, stopped), free_on_accelerators(account.options.devices)
    result = observer.run(run)
    account.pending.watch(result)
    held = Counter(before) - Counter(free_on_accelerators(account.options.devices))
    planner = CallPlanner(account.model, account.options, request, call_bytes=held, has_run=True)
    planner.known = planner.guarded(lambda: spliced(stopped, observer.program(result)))
    if planner.fault is not None:
        warn(f"fxsplit could not work out what the model's call costs, because it {planner.fault.reason}.")
    account.has_observed = True
    with_lock(LEDGER.lock, partial(_apply, ticket, remedy, planner))
    return result


def rename(ticket: Ticket, demand: Demand) -> None:
    """File the ticket's budget under ``demand``, now that the graph which it was worked out from has been found."""
    budgets, ticket.demand = ticket.account.budgets, demand
    if budgets and budgets[-1] is ticket.budget:
        budgets[-1] = replace(budgets[-1], demand=demand)


def _apply(ticket: Ticket, remedy: Remedy, planner: CallPlanner, *, only_check: bool = False) -> Budget | None:
    """Get the call a budget. With ``only_check``, a check that fails returns None instead of leading to a new plan."""
    account, demand, budget = ticket.account, ticket.demand, None
    assert demand is not None
    if remedy is Remedy.CHECK and (nearest := nearest_plan(account, demand)):
        budget = planner.check(demand, nearest)
        if budget is None and only_check:
            return None
    if budget is None:
        if remedy is not Remedy.REVIEW:
            is_short = remedy in (Remedy.CHECK, Remedy.PLAN_LEANEST)
            account.displaced = (account.displaced or nearest_plan(account, demand)) if is_short else None
        planner.refresh()
        LEDGER.collect_garbage(account.model, account.options.devices)
        try:
            plan, shortest = _choose_plan(ticket, demand, remedy, planner), None
        except DoesNotFitError:
            if (shortest := planner.for_shortest_answer()) is None:
                raise
            plan = shortest.plan(None if LEDGER.can_move(ticket) else account.plan, leanest=True)
        # After a call, its backward is still to come, so the weights move before the next one.
        present = account.plan if planner.has_run and account.plan and account.plan.weights != plan.weights else None
        _adopt(ticket, remedy, present or plan, demand)
        planner.refresh()
        budget, account.review_above = planner.budget(demand, plan, shortest), planner.review_above(plan)
        # What took the memory may have gone before it could be seen. A second failure shows that it was no accident.
        if remedy is Remedy.PLAN_LEANEST and account.failures == 1:
            account.review_above = dict.fromkeys(budget.least_free, 0)
        if present is not None:
            account.upcoming = budget
            return budget
    account.budgets = [*account.budgets[1 - _MAX_BUDGETS :], budget]
    return budget


def _choose_plan(ticket: Ticket, demand: Demand, remedy: Remedy, planner: CallPlanner) -> Plan:
    """Moving weights is slow, so a call that merely needs more memory first tries the present cuts."""
    account, leanest = ticket.account, remedy is Remedy.PLAN_LEANEST
    present, earlier = account.plan, account.displaced
    if remedy is Remedy.REVIEW and present and earlier and earlier.solution.problem.training == demand.training:
        may_return = earlier.weights == present.weights or LEDGER.can_move(ticket)
        if may_return and planner.check(demand, earlier):
            account.displaced = None
            return earlier
    if present is not None and not (LEDGER.can_move(ticket) or (planner.has_run and account.options.plan is None)):
        return planner.plan(present, leanest=leanest)
    if remedy in (Remedy.CHECK, Remedy.TUNE, Remedy.REVIEW):
        with contextlib.suppress(DoesNotFitError):
            kept = planner.plan(present)
            return kept if remedy is Remedy.CHECK else _moved_if_better(ticket, demand, remedy, planner, kept)
    has_precedence, account.has_precedence = account.has_precedence, False
    plan = planner.plan(leanest=leanest)
    if has_precedence and planner.time_without_peers_s() < _WORTH_MOVING * planner.time_s(plan):
        raise DoesNotFitError("The other models of the pipeline take room that this one needs for its speed.")
    return plan


def _moved_if_better(ticket: Ticket, demand: Demand, remedy: Remedy, planner: CallPlanner, kept: Plan) -> Plan:
    """A plan that moves the weights if that pays, and otherwise ``kept``, which has the present cuts."""
    account = ticket.account
    if not LEDGER.can_move(ticket) or (account.plan or kept).solution.problem.training > demand.training:
        return kept
    if remedy is Remedy.REVIEW and account.options.objective == "memory":
        return planner.plan()
    # Once weights have moved for a short prompt, a long one moves them only if it must fit.
    # Otherwise prompts of alternating lengths would move them at every call.
    is_shorter = any(other.elements > demand.elements for other, _ in account.tuned)
    if remedy is Remedy.TUNE and account.has_moved_for_short_prompt and not is_shorter:
        return kept
    if planner.time_s(moved := planner.plan()) > _WORTH_MOVING * planner.time_s(kept):
        return kept
    account.has_moved_for_short_prompt |= is_shorter and remedy is Remedy.TUNE
    return moved


def _adopt(ticket: Ticket, remedy: Remedy, plan: Plan, demand: Demand) -> None:
    account, old = ticket.account, ticket.account.plan
    starts_anew = remedy in (Remedy.REVIEW, Remedy.PLAN_LEANEST)
    if starts_anew:
        account.forget_calls()
    if old is None or plan.weights != old.weights:
        place(account, plan)
    elif replaces(plan, old, demand) or (starts_anew and not old.solution.problem.training):
        account.plan = plan
    if remedy is Remedy.PLAN_LEANEST:
        account.failed, ticket.has_failed = None, False
    if old is None or demand.is_whole:
        account.is_tentative = not demand.is_whole
    account.tuned = [*account.tuned[1 - _MAX_BUDGETS :], (demand, plan)]
    account.forgone_s = 0.0
    account.calls_since_plan, account.reviews = 0, account.reviews + (remedy is Remedy.REVIEW)
