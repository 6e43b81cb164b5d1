"""Chooses the micro-batch count and the stages for a goal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fxsplit.errors import FxsplitError
from fxsplit.solve.balance import balance
from fxsplit.solve.busiest import Busiest
from fxsplit.solve.fastest import Fastest
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.options import Option, best_count
from fxsplit.solve.problem import Goal, Problem, Solution, Stage
from fxsplit.solve.search import Deadline
from fxsplit.solve.shortfall import does_not_fit, without_optimizer_state


def solve(problems: Sequence[Problem], goal: Goal) -> Solution:
    """The best stages and micro-batch count for ``goal``.

    ``problems`` are one model at ascending counts. Raises DoesNotFitError if no placement is found that fits.
    """
    if not problems or not problems[0].devices:
        raise FxsplitError("There is nothing to plan for: give at least one device and one micro-batch count.")
    if not problems[0].units:
        return Solution(problems[0], (Stage(problems[0].home or 0, ()),), alone_s=(0.0,) * len(problems[0].devices))
    if not problems[0].training:
        goal = replace(goal, recompute=False)
    deadline = Deadline(goal.time_limit_s)
    alone = [_alone(problems[0], device, goal) for device in range(len(problems[0].devices))]
    best = _plan(problems, goal, [option for option in alone if option], deadline)
    if not best.fits:
        raise does_not_fit(best.problem, best.stages, best.evaluation, list(_remedies(problems[-1], goal, deadline)))
    alone_s = tuple(option.time_s if option else None for option in alone)
    return Solution(best.problem, best.stages, best.gap, deadline.struck, alone_s)


def _alone(problem: Problem, device: int, goal: Goal) -> Option | None:
    if not all(unit.costs[device] for unit in problem.units):
        return None
    option = Option.of(problem, [Stage(device, tuple(range(len(problem.units))), goal.recompute is True)])
    return option if option.fits else None


def _plan(problems: Sequence[Problem], goal: Goal, singles: list[Option], deadline: Deadline) -> Option:
    """When memory is tight each objective finds layouts that the other misses, so both are tried before giving up."""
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


def _leanest(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Option:
    """The lowest peak share of memory. If that does not fit, the same for the smallest micro-batches, recomputed."""
    attempts = [(problems[0], goal.recompute is True)]
    if len(problems) > 1 or goal.recompute == "auto":
        attempts.append((problems[-1], bool(goal.recompute)))
    options = []
    for problem, recompute in attempts:
        formulator = Formulator(problem, (recompute,))
        layout, gap = balance(formulator.for_memory(), Busiest(), deadline, orders=2 * (len(problem.units) >= 100))
        assert layout is not None, "without limits, every graph has a layout"
        options.append(replace(best_count(problems, formulator.stages(layout), goal), gap=gap))
        if options[-1].fits:
            return options[-1]
    return min(options, key=lambda option: option.peak_share)


def _remedies(problem: Problem, goal: Goal, deadline: Deadline) -> Iterator[str]:
    """The options under which the same model does fit, each checked by planning again."""

    def fits(problem: Problem, goal: Goal) -> bool:
        if goal.stages is None:
            return _leanest([problem], goal, deadline).fits
        return best_count([problem], goal.stages, goal).fits

    if goal.stages is not None and fits(problem, replace(goal, stages=None)):
        yield "without `split_at`"
    if problem.training and goal.recompute is False and fits(problem, replace(goal, recompute="auto")):
        yield 'with recompute="auto"'
    if problem.training and fits(without_optimizer_state(problem), goal):
        yield "with optimizer=torch.optim.SGD"
