"""Chooses the micro-batch count and the stages for a goal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fxsplit.errors import FxsplitError
from fxsplit.solve.balance import balance
from fxsplit.solve.candidates import Candidate, best_count
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.fastest import Fastest
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.ilp.busiest import Busiest
from fxsplit.solve.offloading import Offloader, least_time_s
from fxsplit.solve.shortfall import does_not_fit, without_optimizer_state
from fxsplit.solve.statement import Goal, Problem, Solution, Stage
from fxsplit.solve.warm_start.search import TIE

#: Memory is balanced again if the chosen count makes the fullest device this many times fuller.
UNBALANCED = 1.1


def solve(problems: Sequence[Problem], goal: Goal) -> Solution:
    """The best stages and micro-batch count for ``goal``.

    ``problems`` are one model at ascending counts. Raises DoesNotFitError if no placement is found that fits.
    """
    if not problems or not problems[0].devices:
        raise FxsplitError("There is nothing to plan for: give at least one device and one micro-batch count.")
    if not problems[0].sites:
        return Solution(problems[0], (Stage((problems[0].home or 0,), ()),), alone_s=(0.0,) * len(problems[0].devices))
    if problems[0].in_order and len(problems[0].sites) < len(problems[0].devices):
        raise FxsplitError(f"The model has only {len(problems[0].sites)} parts, too few for a stage on each device.")
    if not problems[0].training:
        goal = replace(goal, recompute=False)
    deadline = Deadline(goal.time_limit_s)
    alone = [_alone(problems[0], device, goal) for device in range(len(problems[0].devices))]
    singles = [] if problems[0].in_order and len(alone) > 1 else list(filter(None, alone))
    best = _plan(problems, goal, singles, deadline)
    if goal.offload and (not best.fits or (goal.objective == "time" and len(singles) < len(alone))):
        best = _or_offloaded(best, problems, goal, deadline)
    if not best.fits:
        remedies = list(_remedies(problems[-1], goal, deadline)) if goal.advises else []
        raise does_not_fit(best.problem, best.stages, best.evaluation, remedies)
    alone_s = tuple(candidate.time_s if candidate else None for candidate in alone)
    return Solution(best.problem, best.stages, best.gap, deadline.struck, alone_s)


def bound_s(problem: Problem, goal: Goal) -> float:
    """A step time that no placement goes below, found without a search. It is infinite if none can fit."""
    modes = (False, True) if goal.recompute == "auto" else (goal.recompute is True,)
    graph, objective = Formulator(problem, modes if problem.training else (False,)).for_time()
    # Under any schedule, what lasts and the optimizer's temporaries are held at once. They are the second row.
    if objective.limits and graph.cheapest[:, 1].min(1).sum() > len(problem.devices):
        return math.inf
    return objective.bound(graph, len(problem.devices)) if problem.in_order else objective.bound_for_any_stages(graph)


def _alone(problem: Problem, device: int, goal: Goal) -> Candidate | None:
    if not all(site.costs[device] for site in problem.sites):
        return None
    candidate = Candidate.of(problem, [Stage((device,), tuple(range(len(problem.sites))), goal.recompute is True)])
    return candidate if candidate.fits else None


def _plan(problems: Sequence[Problem], goal: Goal, singles: list[Candidate], deadline: Deadline) -> Candidate:
    """When memory is tight each objective finds plans that the other misses, so both are tried before giving up."""
    if goal.stages is not None:
        return best_count(problems, goal.stages, goal)
    if goal.objective == "memory":
        leanest = _leanest(problems, goal, deadline)
        if leanest.fits or not (other := Fastest(problems, goal, singles, deadline).search()):
            return leanest
        return replace(other, gap=1.0)  # its bound is on time, so nothing is proven about its memory
    fastest = Fastest(problems, goal, singles, deadline)
    if found := fastest.search():
        return found
    leanest = _leanest(problems, goal, deadline)
    return fastest.finish(leanest) if leanest.fits else leanest


def _or_offloaded(resident: Candidate, problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Candidate:
    """A plan that streams, unless ``resident`` fits and is about as fast. If neither fits, the one that is closer."""
    if resident.fits and least_time_s(problems) * (1 + TIE) >= resident.time_s:
        return resident
    streaming = Offloader(problems, goal, deadline, _leanest).search()
    if resident.fits:
        return streaming if streaming.fits and streaming.time_s * (1 + TIE) < resident.time_s else resident
    return streaming if streaming.fits or streaming.peak_share < resident.peak_share else resident


def _leanest(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Candidate:
    """The lowest peak share of memory. If that does not fit, the same for the smallest micro-batches, recomputed."""
    attempts = [(problems[0], goal.recompute is True)]
    if len(problems) > 1 or goal.recompute == "auto":
        attempts.append((problems[-1], bool(goal.recompute)))
    candidates = []
    for problem, recompute in attempts:
        balanced = _balanced(problem, recompute, deadline)
        found = replace(best_count(problems, balanced.stages, goal), gap=balanced.gap)
        # Micro-batches add copies, and so the fastest count can undo a balance that was struck for another.
        if found.problem is not problem and found.peak_share > balanced.peak_share * UNBALANCED:
            again = _balanced(found.problem, recompute, deadline)
            other = replace(best_count([found.problem], again.stages, goal), gap=again.gap)
            found = min(found, other, key=lambda candidate: candidate.peak_share)
        if found.fits:
            return found
        candidates.append(found)
    return min(candidates, key=lambda candidate: candidate.peak_share)


def _balanced(problem: Problem, recompute: bool, deadline: Deadline) -> Candidate:
    formulator = Formulator(problem, (recompute,))
    assignment, gap = balance(formulator.for_memory(), Busiest(), deadline)
    assert assignment is not None, "without limits, every graph has an assignment"
    return Candidate.of(problem, formulator.stages(assignment), gap)


def _remedies(problem: Problem, goal: Goal, deadline: Deadline) -> Iterator[str]:
    """The options under which the same model does fit, each checked by planning again."""

    def fits(problem: Problem, goal: Goal) -> bool:
        if goal.offload:
            return Offloader([problem], goal, deadline, _leanest).leanest().fits
        if goal.stages is None:
            return _leanest([problem], goal, deadline).fits
        return best_count([problem], goal.stages, goal).fits

    if goal.stages is not None and fits(problem, replace(goal, stages=None)):
        yield "without `split_at`"
    if problem.training and goal.recompute is False and fits(problem, replace(goal, recompute="auto")):
        yield 'with recompute="auto"'
    if problem.training and fits(without_optimizer_state(problem), goal):
        yield "with optimizer=torch.optim.SGD"
    elif problem.training and fits(without_optimizer_state(problem, or_gradients=True), goal):
        yield "with the weights frozen, as LoRA has them"
