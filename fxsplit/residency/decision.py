"""The memory policy: whether a call can run as things are, and if not, what must happen first."""

from __future__ import annotations

import enum

from cost_models.tokens import USUAL_OVERHEAD
from fxsplit.plans import Plan
from fxsplit.residency.capacity import Bytes
from fxsplit.residency.demand import Budget, Demand
from fxsplit.residency.ledger import Account, Ledger, Ticket, working_of

#: A plan is taken to suit calls whose inputs are up to this many times larger or smaller than its own.
_SUITS = 8
#: About how long the user waits for a new plan and its lowering, for each site, and a wait that nobody notices.
_REPLANNING_S, _UNNOTICED_S = 0.01, 0.5


class Remedy(enum.Enum):
    """What must happen before a call."""

    #: It fits, but not beside the calls of other threads.
    WAIT = enum.auto()
    #: Work out its memory under the nearest plan, and plan again only if that is too much.
    CHECK = enum.auto()
    #: Plan for it. The cuts stay if the weights cannot move.
    PLAN = enum.auto()
    #: Plan for it, since having no plan for its size has cost time. Weights move only if that is clearly faster.
    TUNE = enum.auto()
    #: Likewise, since there is more memory now than the plans were made for.
    REVIEW = enum.auto()
    #: Plan for the least memory, because a call like it ran out.
    PLAN_LEANEST = enum.auto()


def decide(ledger: Ledger, ticket: Ticket, demand: Demand, free: Bytes) -> Budget | Remedy:
    """The budget within which the call is known to fit, or what must be done to get one. It changes nothing."""
    account, rivals = ticket.account, ledger.rivals(ticket)
    if account.plan is None:
        return Remedy.PLAN
    if ticket.has_failed or (account.failed is not None and account.failed.growth_over(demand) == 1):
        return Remedy.PLAN_LEANEST
    if account.is_tentative and demand.is_whole and not demand.is_generation and ledger.can_move(ticket):
        return Remedy.PLAN
    if not _is_suited(account, demand) and _has_tuning_paid(account.forgone_s, account.plan):
        return Remedy.TUNE
    if _has_memory_returned(account, free) and ledger.is_idle(account, ticket):
        return Remedy.REVIEW
    taken = working_of(rivals)
    left = {device: size_bytes - taken[device] for device, size_bytes in free.items()}
    if fitting := [budget for budget in account.budgets if budget.covers(demand, left)]:
        return min(fitting, key=lambda budget: budget.demand.ratio_to(demand))
    if rivals and any(budget.covers(demand) for budget in account.budgets):
        return Remedy.WAIT
    # Cuts that were made for inference may be poor ones for training.
    return Remedy.PLAN if demand.training and not account.plan.solution.problem.training else Remedy.CHECK


def nearest_plan(account: Account, demand: Demand) -> Plan | None:
    """The plan that was made for the most similar call."""
    return nearest[1] if (nearest := _nearest(account, demand)) else account.plan


def _nearest(account: Account, demand: Demand) -> tuple[Demand, Plan] | None:
    alike = [(other, plan) for other, plan in reversed(account.tuned) if other.training == demand.training]
    return min(alike, key=lambda pair: pair[0].ratio_to(demand), default=None)


def forgone_s(account: Account, demand: Demand) -> float:
    """Roughly how much time a plan of its own could save this call at best. It is 0 if an existing plan suits it."""
    if _is_suited(account, demand):
        return 0.0
    other, plan = _nearest(account, demand) or (demand, account.plan)
    assert plan is not None
    problem, busy_s = plan.solution.problem, sum(plan.evaluation.stage_time_s)
    token_share = USUAL_OVERHEAD / (USUAL_OVERHEAD + other.elements)
    growth = token_share + (1 - token_share) * demand.elements / other.elements
    # At best, all devices work on the call at once, and the fastest one alone on each token after it.
    idle_s = min(plan.evaluation.step_time_s, busy_s) - busy_s / len(problem.devices)
    alone_s = (
        sum(cost.forward_s for cost in costs if cost) for costs in zip(*(at.costs for at in problem.sites), strict=True)
    )
    slower_s = busy_s - sum(plan.evaluation.serial_s) - problem.microbatches * min(alone_s)
    further_tokens = demand.lengths.expected - 1 if demand.lengths else 0
    return growth * max(idle_s, 0.0) + further_tokens * token_share * max(slower_s, 0.0)


def _has_tuning_paid(forgone_s: float, plan: Plan) -> bool:
    """Planning again once as much has been lost as that takes, never costs over twice what hindsight would choose."""
    wait_s = _REPLANNING_S * len(plan.solution.problem.sites)
    return wait_s <= max(forgone_s, _UNNOTICED_S)


def replaces(new: Plan, old: Plan, demand: Demand) -> bool:
    """Whether ``new``, with the same cuts, becomes the model's plan, or serves only calls like its own.

    Evaluating or generating between training steps must not cost those steps their plan.
    """
    before = old.solution.problem
    return new.solution.problem.training or not (before.training or (demand.is_generation and before.microbatches > 1))


def _is_suited(account: Account, demand: Demand) -> bool:
    """A small batch now and then is no reason to plan, but a short prompt is: its answer takes as long as any."""
    alike = [other for other, _ in account.tuned if other.training == demand.training]
    if not alike or (not demand.is_generation and any(other.elements > demand.elements for other in alike)):
        return True
    return any(other.ratio_to(demand) < _SUITS for other in alike)


def _has_memory_returned(account: Account, free: Bytes) -> bool:
    """Each review doubles the calls before the next, so that a neighbour that comes and goes costs few plans."""
    is_due = account.calls_since_plan > 2**account.reviews
    return is_due and any(free[device] > size_bytes for device, size_bytes in account.review_above.items())
