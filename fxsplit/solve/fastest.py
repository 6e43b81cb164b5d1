"""The search for the shortest step, over all micro-batch counts. The search proposes; ``evaluate`` judges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fxsplit.solve.candidates import Candidate, joined, preferred, without_needless_recompute
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Assignment
from fxsplit.solve.problem import Goal, Problem
from fxsplit.solve.search import TIE, Deadline, Search

#: Partial assignments that the sweep keeps: to compare the counts, and for the two best counts.
NARROW, WIDE = 6, 48
#: With more devices, each gets one stage unless the model has ties.
MOST_INTERLEAVED_DEVICES = 8
#: The formula leaves out some of the host's delays, so shorter assignments this near to its best are scored too.
NEAR = (0.0, TIE, 0.03)


class Fastest:
    """``singles`` are the placements on one device that fit."""

    def __init__(self, problems: Sequence[Problem], goal: Goal, singles: list[Candidate], deadline: Deadline) -> None:
        self.goal, self.singles, self.deadline = goal, singles, deadline
        roomy = len(singles) == len(problems[0].devices)
        modes = (False, True) if goal.recompute == "auto" and not roomy else (goal.recompute is True,)
        self.counts = sorted((_Count(each, modes, deadline) for each in problems), key=lambda count: count.bound_s)

    def search(self) -> Candidate | None:
        """None if nothing that fits was found."""
        for count in filter(self._promising, self.counts):
            count.sweep(NARROW, revisit=False)
            if count.interleaves:
                count.sweep(NARROW, revisit=True)
        for count in filter(self._promising, sorted(self.counts, key=lambda count: count.best_s)[:2]):
            count.sweep(WIDE, count.interleaves)
        if (candidate := self._best()) is None or candidate in self.singles:
            return candidate
        count = self._count_of(candidate)
        if candidate.first_uses != list(range(len(candidate.first_uses))) and not self.deadline.passed():
            count.sweep(WIDE, count.interleaves, in_given_order=True)
            candidate = self._best() or candidate
        return self.finish(candidate)

    def finish(self, candidate: Candidate) -> Candidate:
        """Let the ILP decide the cuts, and bound what is left to gain."""
        count = self._count_of(candidate)
        start = count.formulator.assignment(candidate.stages)
        assignment, bound_s = count.search.settle(start)
        moved = candidate if assignment is start else count.candidate(assignment)
        if not moved.fits or moved.time_s > candidate.time_s * (1 + TIE):
            moved, assignment = candidate, start
        return joined(without_needless_recompute(replace(moved, gap=count.search.gap(assignment, bound_s)), self.goal))

    def _count_of(self, candidate: Candidate) -> _Count:
        return next(count for count in self.counts if count.formulator.problem is candidate.problem)

    def _best(self) -> Candidate | None:
        return preferred([*self.singles, *(candidate for count in self.counts for candidate in count.found)])

    def _promising(self, count: _Count) -> bool:
        """Whether the count's bound leaves room to replace the best so far. One device wins every tie."""
        if (best := self._best()) is None:
            return True
        margin = 1 + TIE if best in self.singles else 1 - TIE
        return count.bound_s * margin < best.time_s and not self.deadline.passed()


class _Count:
    """The search at one micro-batch count, and the candidates that it has found."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...], deadline: Deadline) -> None:
        self.formulator = Formulator(problem, modes)
        graph, objective = self.formulator.for_time()
        self.search, self.bound_s = Search(graph, objective, deadline), objective.bound_for_any_stages(graph)
        self.interleaves = not problem.in_order and (
            len(problem.devices) <= MOST_INTERLEAVED_DEVICES or bool(problem.ties)
        )
        self.found: list[Candidate] = []
        self.best_s = math.inf

    def sweep(self, width: int, revisit: bool, in_given_order: bool = False) -> None:
        # Each state costs more with more devices.
        width = max(width // math.ceil(len(self.formulator.problem.devices) / 6), 2)
        if not (starts := self.search.starts(width, revisit, self.best_s * 1.05, in_given_order)):
            return
        least_s = min(start.value for start in starts)
        self.best_s = min(self.best_s, least_s)
        lengths = {min(len(each.places) for each, value in starts if value <= least_s * (1 + by)) for by in NEAR}
        self.found += [self.candidate(assignment) for assignment, _ in starts if len(assignment.places) in lengths]

    def candidate(self, assignment: Assignment) -> Candidate:
        return Candidate.of(self.formulator.problem, self.formulator.stages(assignment))
