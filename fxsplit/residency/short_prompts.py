"""Lets a few short prompts of a new kind, such as a first padded batch, run without a trace.

A trace takes far longer than such a prompt does. It would also give the call's memory, so this is allowed only where
an earlier prompt's budget leaves a wide margin.
"""

from __future__ import annotations

from cost_models.tokens import USUAL_OVERHEAD
from fxsplit.residency.capacity import free_on_accelerators
from fxsplit.residency.demand import Budget, Demand
from fxsplit.residency.ledger import LEDGER, Ticket
from fxsplit.residency.request import Request

#: A model with fewer sites is traced in no time.
_MANY_SITES = 100
#: Up to this length, an eager call's activations are within this factor of a graph's, with any attention kernel.
_SHORT, _EAGER_FACTOR = 512, 4
#: By this many tokens, running without a graph has cost about as much as a trace.
_MOST_TOKENS = 8192


def may_skip_trace(ticket: Ticket, request: Request) -> bool:
    """Whether the request is a short prompt of tokens alone, for a large model that has had few of those."""
    account, inputs, lengths = ticket.account, request.inputs, request.lengths
    if not lengths or lengths.prompt > _SHORT or lengths.is_cache_static or inputs.cached_tensors:
        return False
    if account.plan is None or account.failed or ticket.has_failed or LEDGER.rivals(ticket):
        return False
    tokens = inputs.most_elements
    return (
        len(account.plan.solution.problem.sites) >= _MANY_SITES
        and account.untraced_tokens + tokens <= _MOST_TOKENS
        and all(each.dim() <= 2 and not each.is_floating_point() for each in inputs.own_tensors)
    )


def admit_untraced(ticket: Ticket, demand: Demand) -> Budget | None:
    """Give the ticket an earlier prompt's budget, if one has room for ``demand``."""
    account = ticket.account
    free = free_on_accelerators(account.options.devices)
    for budget in account.budgets:
        if (growth := _growth(demand, budget.demand)) and budget.working and budget.has_room(growth, free):
            ticket.demand, ticket.budget = demand, budget
            account.untraced_tokens += demand.elements + USUAL_OVERHEAD
            return budget
    return None


def _growth(demand: Demand, earlier: Demand) -> float | None:
    """The most by which the activations, the cache or the logits have grown. None if the calls differ otherwise."""
    ours, theirs = demand.lengths, earlier.lengths
    if not (ours and theirs) or (demand.function, demand.switches) != (earlier.function, earlier.switches):
        return None
    tokens = demand.elements / earlier.elements
    rows = tokens * theirs.prompt / ours.prompt
    logits = rows * ours.logits_copies / (theirs.logits_copies or 1)
    return max(_EAGER_FACTOR * max(tokens, 1), tokens * ours.cache_growth / theirs.cache_growth, logits)
