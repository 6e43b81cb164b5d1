"""Chooses the micro-batch count and the stages for a goal."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fxsplit.errors import FxsplitError
from fxsplit.solve.candidates import Candidate, best_count, best_of
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.fastest import fastest, improved
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.leanest import leanest
from fxsplit.solve.shortfall import does_not_fit, remedies
from fxsplit.solve.statement import Goal, Problem, Solution, Stage


def solve(problems: Sequence[Problem], goal: Goal) -> Solution:
    """The best stages and micro-batch count for ``goal``.

    ``problems`` are one model at ascending counts. Raises DoesNotFitError if no placement is found that fits.
    """
    if not problems or not problems[0].devices:
        raise FxsplitError("There is nothing to plan for: give at least one device and one micro-batch count.")
    if not problems[0].sites:
        return Solution(
            replace(problems[0], decoding=None),
            (Stage(problems[0].home or 0, ()),),
            alone_s=(0.0,) * len(problems[0].devices),
        )
    if problems[0].in_order and len(problems[0].sites) < len(problems[0].devices):
        raise FxsplitError(f"The model has only {len(problems[0].sites)} parts, too few for a stage on each device.")
    if not problems[0].training:
        goal = replace(goal, recompute=False)
    deadline = Deadline(goal.time_limit_s)
    alone = [_alone(problems[0], device, goal) for device in range(len(problems[0].devices))]
    singles = [] if problems[0].in_order and len(alone) > 1 else list(filter(None, alone))
    if goal.offload and bound_s(problems[0], goal) == math.inf:
        best = _plan(problems, goal, [], deadline)
    else:
        best = _plan(problems, replace(goal, offload=False), singles, deadline)
        if goal.offload and (not best.fits or (goal.objective == "time" and len(singles) < len(alone))):
            best = best_of([best, _plan(problems, goal, [best] if best.fits else [], deadline)])
    if not best.fits:
        raise does_not_fit(best, remedies(problems[-1], goal, deadline) if goal.advises else [])
    return Solution(replace(best.problem, decoding=None), best.stages, best.gap, deadline.timed_out, _times_s(alone))


def alone_s(problem: Problem, goal: Goal) -> tuple[float | None, ...]:
    """Each device's step time for the whole model; None where it would not fit."""
    return _times_s(_alone(problem, device, goal) for device in range(len(problem.devices)))


def _times_s(candidates: Iterable[Candidate | None]) -> tuple[float | None, ...]:
    return tuple(each.evaluation.step_time_s if each else None for each in candidates)


def bound_s(problem: Problem, goal: Goal) -> float:
    """A step time that no placement goes below, found without a search. It is infinite if none fits unstreamed."""
    graph, objective = Formulator(problem, goal.modes if problem.training else (False,)).for_time()
    # The second row is the memory during the optimizer's update, which is the same under any schedule.
    if objective.limits and graph.cheapest[:, 1].min(1).sum() > len(problem.devices):
        return math.inf
    return objective.bound(graph, len(problem.devices) if problem.in_order else None)


def _alone(problem: Problem, device: int, goal: Goal) -> Candidate | None:
    if not all(site.costs[device] for site in problem.sites):
        return None
    candidate = Candidate.of(problem, [Stage(device, tuple(range(len(problem.sites))), goal.recompute is True)])
    return candidate if candidate.fits else None


def _plan(problems: Sequence[Problem], goal: Goal, rivals: list[Candidate], deadline: Deadline) -> Candidate:
    """When memory is tight each objective finds plans that the other misses, so both are tried before giving up."""
    if goal.stages is not None and not goal.offload:
        return best_count(problems, goal.stages, goal)
    if goal.objective == "memory":
        lean = leanest(problems, goal, deadline)
        if lean.fits or not (other := fastest(problems, goal, rivals, deadline)):
            return lean
        return replace(other, gap=1.0)  # its bound is on time, so nothing is proven about its memory
    if found := fastest(problems, goal, rivals, deadline):
        return found
    lean = leanest(problems, goal, deadline)
    return improved(lean, goal, deadline) if lean.fits else lean
