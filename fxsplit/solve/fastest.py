"""The search for the shortest step, over all micro-batch counts. The search proposes; ``evaluate`` judges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Layout
from fxsplit.solve.options import Option, joined, preferred, without_needless_recompute
from fxsplit.solve.problem import Goal, Problem
from fxsplit.solve.search import TIE, Deadline, Search

#: Partial layouts that the sweep keeps: to compare the counts, and for the two best counts.
NARROW, WIDE = 6, 48
#: With more devices, each gets one stage unless the model has ties.
MOST_INTERLEAVED_DEVICES = 8
#: The formula leaves out some of the host's delays, so shorter layouts this near to its best are scored too.
NEAR = (0.0, TIE, 0.03)


class Fastest:
    """``singles`` are the placements on one device that fit."""

    def __init__(self, problems: Sequence[Problem], goal: Goal, singles: list[Option], deadline: Deadline) -> None:
        self.goal, self.singles, self.deadline = goal, singles, deadline
        roomy = len(singles) == len(problems[0].devices)
        modes = (False, True) if goal.recompute == "auto" and not roomy else (goal.recompute is True,)
        self.counts = sorted((_Count(each, modes, deadline) for each in problems), key=lambda count: count.bound_s)

    def search(self) -> Option | None:
        """None if nothing that fits was found."""
        for count in filter(self._promising, self.counts):
            count.sweep(NARROW, revisit=False)
            if count.interleaves:
                count.sweep(NARROW, revisit=True)
        for count in filter(self._promising, sorted(self.counts, key=lambda count: count.best_s)[:2]):
            count.sweep(WIDE, count.interleaves)
        if (option := self._best()) is None or option in self.singles:
            return option
        count = self._count_of(option)
        if option.first_uses != list(range(len(option.first_uses))) and not self.deadline.passed():
            count.sweep(WIDE, count.interleaves, in_given_order=True)
            option = self._best() or option
        return self.finish(option)

    def finish(self, option: Option) -> Option:
        """Let the ILP decide the cuts, and bound what is left to gain."""
        count = self._count_of(option)
        start = count.formulator.layout(option.stages)
        layout, bound_s = count.search.settle(start)
        moved = option if layout is start else count.option(layout)
        if not moved.fits or moved.time_s > option.time_s * (1 + TIE):
            moved, layout = option, start
        return joined(without_needless_recompute(replace(moved, gap=count.search.gap(layout, bound_s)), self.goal))

    def _count_of(self, option: Option) -> _Count:
        return next(count for count in self.counts if count.formulator.problem is option.problem)

    def _best(self) -> Option | None:
        return preferred([*self.singles, *(option for count in self.counts for option in count.found)])

    def _promising(self, count: _Count) -> bool:
        """Whether the count's bound leaves room to replace the best so far. One device wins every tie."""
        if (best := self._best()) is None:
            return True
        margin = 1 + TIE if best in self.singles else 1 - TIE
        return count.bound_s * margin < best.time_s and not self.deadline.passed()


class _Count:
    """The search at one micro-batch count, and the options that it has found."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...], deadline: Deadline) -> None:
        self.formulator = Formulator(problem, modes)
        graph, objective = self.formulator.for_time()
        self.search, self.bound_s = Search(graph, objective, deadline), objective.bound_for_any_stages(graph)
        self.interleaves = len(problem.devices) <= MOST_INTERLEAVED_DEVICES or bool(problem.ties)
        self.found: list[Option] = []
        self.best_s = math.inf

    def sweep(self, width: int, revisit: bool, in_given_order: bool = False) -> None:
        # Each state costs more with more devices.
        width = max(width // math.ceil(len(self.formulator.problem.devices) / 6), 2)
        if not (starts := self.search.starts(width, revisit, self.best_s * 1.05, in_given_order)):
            return
        least_s = min(start.value for start in starts)
        self.best_s = min(self.best_s, least_s)
        lengths = {min(len(each.places) for each, value in starts if value <= least_s * (1 + by)) for by in NEAR}
        self.found += [self.option(layout) for layout, _ in starts if len(layout.places) in lengths]

    def option(self, layout: Layout) -> Option:
        return Option.of(self.formulator.problem, self.formulator.stages(layout))
