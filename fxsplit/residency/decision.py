"""Whether a call can run as things are, or needs a check of its memory or a new plan first."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from fxsplit.plans import Plan
from fxsplit.residency.demand import Demand, Fit

#: A plan is taken to suit calls whose inputs are up to this many times larger or smaller than its own.
_SUITS = 8


class Action(enum.Enum):
    """What must happen before a call."""

    #: Work out its memory under the present plan, and plan again only if that is too much.
    CHECK = enum.auto()
    #: Plan for it. The cuts stay if the weights cannot move.
    PLAN = enum.auto()
    #: Plan for it, since no plan suits its size. The weights move only if that is clearly faster.
    TUNE = enum.auto()
    #: Plan for the least memory, because a call like it ran out.
    PLAN_LEANEST = enum.auto()


@dataclass(frozen=True)
class State:
    """
    Attributes:
        plan: The plan that placed the weights.
        is_tentative: Whether that was made from only a part of the model, and a better one can be made now.
        can_move: False while anything relies on where the weights are, or if the user gave the plan.
        fits: The calls that are known to fit, oldest first.
        tuned: The plans that were made for this placement, each with the call that it was made for.
        failed: The latest call that ran out of memory, until there is a plan for it.
        allocated_bytes: What the process has allocated on each device.
    """

    plan: Plan | None
    is_tentative: bool = False
    can_move: bool = True
    fits: Sequence[Fit] = ()
    tuned: Sequence[tuple[Demand, Plan]] = ()
    failed: Demand | None = None
    allocated_bytes: Sequence[int] = ()


def decide(state: State, demand: Demand) -> Fit | Action:
    """How the call is known to fit, or what must be done to get one."""
    if state.plan is None:
        return Action.PLAN
    if state.failed is not None and state.failed.growth_over(demand) == 1:
        return Action.PLAN_LEANEST
    if state.is_tentative and state.can_move:
        return Action.PLAN
    if not _is_suited(state, demand):
        return Action.TUNE
    fits = [fit for fit in state.fits if fit.covers(demand, state.allocated_bytes)]
    if fits:
        return min(fits, key=lambda fit: _ratio(fit.demand, demand))
    # Cuts that were made for inference may be poor ones for training.
    return Action.PLAN if demand.training and not state.plan.solution.problem.training else Action.CHECK


def nearest_plan(tuned: Sequence[tuple[Demand, Plan]], demand: Demand) -> Plan | None:
    """The plan that was made for the most similar call."""
    alike = [(_ratio(other, demand), plan) for other, plan in tuned if other.training == demand.training]
    return min(reversed(alike), key=lambda pair: pair[0])[1] if alike else None


def _is_suited(state: State, demand: Demand) -> bool:
    """A small batch now and then is no reason to plan, but a short prompt is: its answer takes as long as any."""
    alike = [other for other, _ in state.tuned if other.training == demand.training]
    if not alike or (not demand.is_generation and any(other.elements > demand.elements for other in alike)):
        return True
    return any(_ratio(other, demand) < _SUITS for other in alike)


def _ratio(a: Demand, b: Demand) -> float:
    return max(a.elements / b.elements, b.elements / a.elements)


def replaces(new: Plan, old: Plan | None, *, is_generating: bool) -> bool:
    """Whether ``new`` becomes the model's plan, or serves only calls like the one that it was made for.

    Evaluating or generating between training steps must not cost those steps their plan.
    """
    if old is None or new.solution.problem.training or new.weights != old.weights:
        return True
    return not (old.solution.problem.training or (is_generating and old.solution.problem.microbatches > 1))
