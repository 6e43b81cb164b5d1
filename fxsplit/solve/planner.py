"""Chooses the micro-batch count and the stages. The search proposes, and ``evaluate`` judges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fxsplit.errors import FxsplitError
from fxsplit.solve.balance import balance
from fxsplit.solve.busiest import Busiest
from fxsplit.solve.evaluate import Evaluation, evaluate
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Layout
from fxsplit.solve.problem import Goal, Problem, Solution, Stage
from fxsplit.solve.search import TIE, Deadline, Search
from fxsplit.solve.shortfall import does_not_fit, without_optimizer_state

#: Partial layouts that the sweep keeps: to compare the counts, and for the best counts.
NARROW, WIDE = 6, 48
#: With more devices, each gets one stage unless a tie or a pin brings the pipeline back.
MOST_INTERLEAVED_DEVICES = 8


@dataclass(frozen=True)
class _Option:
    problem: Problem
    stages: tuple[Stage, ...]
    evaluation: Evaluation
    gap: float = 0.0

    @property
    def time_s(self) -> float:
        return self.evaluation.step_time_s

    @property
    def in_given_order(self) -> bool:
        used = list(dict.fromkeys(stage.device for stage in self.stages))
        return used == list(range(len(used)))


def solve(problems: Sequence[Problem], goal: Goal) -> Solution:
    """The best stages and micro-batch count for ``goal``.

    ``problems`` are one model at ascending counts. Raises DoesNotFitError if no placement fits.
    """
    if not problems or not problems[0].devices:
        raise FxsplitError("There is nothing to plan for: give at least one device and one micro-batch count.")
    if not problems[0].units:
        return Solution(problems[0], (), alone_s=(0.0,) * len(problems[0].devices))
    if not problems[0].training:
        goal = replace(goal, recompute=False)
    deadline, alone = Deadline(goal.time_limit_s), _alone(problems[0], goal)
    best = _plan(problems, goal, alone, deadline)
    if not best.evaluation.fits:
        raise does_not_fit(best.problem, best.stages, best.evaluation, list(_remedies(problems, goal, deadline)))
    alone_s = tuple(option.time_s if option and option.evaluation.fits else None for option in alone)
    return Solution(best.problem, best.stages, best.gap, deadline.struck, alone_s)


def _plan(problems: Sequence[Problem], goal: Goal, alone: list[_Option | None], deadline: Deadline) -> _Option:
    """Each objective finds layouts that the other misses, so both are tried before giving up."""
    if goal.stages is not None:
        return _best_count(problems, goal.stages, goal)
    if goal.objective == "time" and (fastest := _fastest(problems, goal, alone, deadline)):
        return fastest
    leanest = _leanest(problems, goal, deadline)
    if goal.objective == "time":
        return replace(leanest, gap=1.0)
    if not leanest.evaluation.fits and (fastest := _fastest(problems, goal, alone, deadline)):
        return replace(fastest, gap=1.0)
    return leanest


def _alone(problem: Problem, goal: Goal) -> list[_Option | None]:
    everything = tuple(range(len(problem.units)))
    return [
        _option(problem, [Stage(device, everything, goal.recompute is True)])
        if all(unit.costs[device] for unit in problem.units)
        else None
        for device in range(len(problem.devices))
    ]


def _option(problem: Problem, stages: Iterable[Stage]) -> _Option:
    stages = tuple(stages)
    return _Option(problem, stages, evaluate(problem, stages))


def _preferred(options: Iterable[_Option]) -> _Option | None:
    """The simplest of the options that fit and are about as fast as the fastest."""
    fitting = [option for option in options if option.evaluation.fits]
    limit_s = min((option.time_s for option in fitting), default=0.0) * (1 + TIE)
    return min(
        (option for option in fitting if option.time_s <= limit_s),
        key=lambda each: (len(each.stages), each.problem.microbatches, not each.in_given_order, each.time_s),
        default=None,
    )


def _best_count(problems: Sequence[Problem], stages: Sequence[Stage], goal: Goal) -> _Option:
    """The fastest count for these cuts or, if none fits, the one that comes closest."""
    options = [_with_recompute(problem, stages, goal) for problem in problems]
    return _preferred(options) or min(options, key=_peak_share)


def _peak_share(option: _Option) -> float:
    pairs = zip(option.evaluation.memory, option.problem.devices, strict=True)
    return max(memory.peak_bytes / max(device.capacity_bytes, 1e-3) for memory, device in pairs)


def _with_recompute(problem: Problem, stages: Sequence[Stage], goal: Goal) -> _Option:
    plain = _option(problem, (replace(stage, recompute=goal.recompute is True) for stage in stages))
    if plain.evaluation.fits or goal.recompute != "auto":
        return plain
    every = _option(problem, (replace(stage, recompute=True) for stage in stages))
    savings = zip(stages, plain.evaluation.stage_memory, every.evaluation.stage_memory, strict=True)
    helped = (replace(stage, recompute=after.peak_bytes < before.peak_bytes) for stage, before, after in savings)
    return _without_needless_recompute(_option(problem, helped), goal)


def _without_needless_recompute(option: _Option, goal: Goal) -> _Option:
    if goal.recompute != "auto" or not option.evaluation.fits:
        return option
    for index in sorted(range(len(option.stages)), key=lambda at: -option.evaluation.stage_costs[at].forward_s):
        if option.stages[index].recompute:
            stages = list(option.stages)
            stages[index] = replace(stages[index], recompute=False)
            if (plain := _option(option.problem, stages)).evaluation.fits:
                option = replace(plain, gap=option.gap)
    return option


def _leanest(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> _Option:
    """The lowest peak share of memory. If that does not fit, the same with the smallest parts, recomputed."""
    attempts = [(problems[0], goal.recompute is True)]
    if len(problems) > 1 or goal.recompute == "auto":
        attempts.append((problems[-1], bool(goal.recompute)))
    options = []
    for problem, recompute in attempts:
        formulator = Formulator(problem, (recompute,))
        layout, gap = balance(formulator.for_memory(), Busiest(), deadline, orders=0 if len(problem.units) < 100 else 2)
        options.append(replace(_best_count(problems, formulator.stages(layout), goal), gap=gap))
        if options[-1].evaluation.fits:
            break
    return min(options, key=_peak_share)


class _Count:
    """The search for the shortest step at one micro-batch count, and the options that it has found."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...], deadline: Deadline) -> None:
        self.formulator = Formulator(problem, modes)
        graph, objective = self.formulator.for_time()
        self.search, self.bound_s = Search(graph, objective, deadline), objective.bound_for_any_stages(graph)
        self.interleaves = len(problem.devices) <= MOST_INTERLEAVED_DEVICES or bool(problem.ties)
        self.found: list[tuple[_Option, Layout]] = []
        self.best_s = float("inf")

    def sweep(self, width: int, revisit: bool, in_given_order: bool = False) -> None:
        """Keep the best layout, and the shortest ones near it: the formula leaves out some of the host's delays."""
        starts = self.search.starts(width, revisit, self.best_s * 1.05, in_given_order)
        if not starts:
            return
        self.best_s = min(self.best_s, starts[0].value)
        near = ([start for start in starts if start.value <= starts[0].value * (1 + by)] for by in (0, TIE, 0.03))
        for layout in {
            len(start.layout.places): start.layout for start in (min(each, key=_length) for each in near)
        }.values():
            self.found.append((self.option(layout), layout))

    def option(self, layout: Layout) -> _Option:
        return _option(self.formulator.problem, self.formulator.stages(layout))

    def finish(self, option: _Option) -> _Option:
        """Let the ILP decide the cuts of an option found here, and bound what is left to gain."""
        start = next(layout for found, layout in self.found if found is option)
        layout, bound_s = self.search.settle(start)
        moved = option if layout is start else self.option(layout)
        if not moved.evaluation.fits or moved.time_s > option.time_s * (1 + TIE):
            moved, layout = option, start
        return replace(moved, gap=self.search.gap(layout, bound_s))


def _length(start) -> int:
    return len(start.layout.places)


def _fastest(
    problems: Sequence[Problem], goal: Goal, alone: list[_Option | None], deadline: Deadline
) -> _Option | None:
    singles = [option for option in alone if option and option.evaluation.fits]
    roomy = all(option and option.evaluation.fits for option in alone)
    modes = (False, True) if goal.recompute == "auto" and not roomy else (goal.recompute is True,)
    counts = sorted((_Count(problem, modes, deadline) for problem in problems), key=lambda count: count.bound_s)

    def best() -> _Option | None:
        return _preferred([*singles, *(option for count in counts for option, _ in count.found)])

    def promising(count: _Count) -> bool:
        if (known := best()) is None:
            return True
        return count.bound_s * (1 + TIE if len(known.stages) == 1 else 1 - TIE) < known.time_s and not deadline.passed()

    for count in filter(promising, counts):
        count.sweep(NARROW, revisit=False)
        if count.interleaves:
            count.sweep(NARROW, revisit=True)
    for count in filter(promising, sorted(counts, key=lambda count: count.best_s)[:2]):
        count.sweep(WIDE, count.interleaves)
    if (option := best()) is None or any(option is single for single in singles):
        return option
    count = next(count for count in counts if count.formulator.problem is option.problem)
    if not option.in_given_order and not deadline.passed():
        count.sweep(WIDE, count.interleaves, in_given_order=True)
    option = _preferred(found for found, _ in count.found) or option
    return _without_needless_recompute(count.finish(option), goal)


def _remedies(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Iterator[str]:
    """The options under which the same model does fit, each checked by planning again."""

    def fits(problem: Problem, goal: Goal) -> bool:
        if goal.stages is None:
            return _leanest([problem], goal, deadline).evaluation.fits
        return _best_count([problem], goal.stages, goal).evaluation.fits

    finest = problems[-1]
    if goal.stages is not None and fits(finest, replace(goal, stages=None)):
        yield "without `split_at`"
    if finest.training and goal.recompute is False and fits(finest, replace(goal, recompute="auto")):
        yield 'with recompute="auto"'
    if finest.training and fits(without_optimizer_state(finest), goal):
        yield "with optimizer=torch.optim.SGD"
