"""Whether a call can run as things are, or needs a check of its memory or a new plan first."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from fxsplit.compiled.demand import Demand, Fit
from fxsplit.plans import Plan


class Action(enum.Enum):
    """What must happen before a call."""

    #: Work out its memory under the present plan, and plan again only if that is too much.
    CHECK = enum.auto()
    #: Plan for it. The cuts stay if the weights cannot move.
    PLAN = enum.auto()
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
        failed: The latest call that ran out of memory, until there is a plan for it.
        allocated_bytes: What the process has allocated on each device.
    """

    plan: Plan | None
    is_tentative: bool = False
    can_move: bool = True
    fits: Sequence[Fit] = ()
    failed: Demand | None = None
    allocated_bytes: Sequence[int] = ()


def decide(state: State, demand: Demand) -> Plan | Action:
    """The plan that the call runs by, or what must be done to get one."""
    if state.plan is None:
        return Action.PLAN
    if state.failed is not None and state.failed.growth_over(demand) == 1:
        return Action.PLAN_LEANEST
    if state.is_tentative and state.can_move:
        return Action.PLAN
    if fit := next((fit for fit in state.fits if fit.covers(demand, state.allocated_bytes)), None):
        return fit.plan
    # Cuts that were made for inference may be poor ones for training.
    return Action.PLAN if demand.training and not state.plan.solution.problem.training else Action.CHECK


def replaces(new: Plan, old: Plan | None, *, is_generating: bool) -> bool:
    """Whether ``new`` becomes the model's plan, or serves only calls like the one that it was made for.

    Evaluating or generating between training steps must not cost those steps their plan.
    """
    if old is None or new.solution.problem.training or new.weights != old.weights:
        return True
    return not (old.solution.problem.training or (is_generating and old.solution.problem.microbatches > 1))
