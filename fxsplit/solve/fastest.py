"""The search for the shortest step, over all micro-batch counts.

Sweeps choose the count and the number of stages, and the integer programme decides the cuts and the devices. Both
work with a formula for the step's time. ``evaluate`` simulates what they propose, and its times decide between them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fxsplit.solve.candidates import Candidate, joined, preferred, without_needless_recompute
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.decide import decide
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Assignment
from fxsplit.solve.statement import Goal, Problem
from fxsplit.solve.warm_start.search import REACH, TIE, Search

#: The partial assignments that a sweep keeps: when it compares the counts, and for the best counts.
NARROW, WIDE = 6, 48
#: The cuts that it chooses among when it compares the counts.
COARSE = 64
#: A count whose narrow sweep is this many times slower than the best gets no wide one.
HOPELESS = 1.15
#: With more devices, each gets one stage unless the model has ties.
MOST_INTERLEAVED_DEVICES = 8
#: The formula leaves out some of the host's delays, so shorter assignments this near to its best are simulated too.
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
        self.sweep()
        single = preferred(self.singles)
        start = preferred(each for count in self.counts for each in count.found if not single or len(each.stages) > 1)
        if start is None or (single and start.time_s > single.time_s * (1 + REACH)):
            return single
        return preferred([*self.singles, self.finish(self._in_given_order(start))])

    def sweep(self) -> Candidate | None:
        """The best that the sweeps find without the integer programme."""
        self._compare_counts()
        self._sweep_the_best_counts()
        return self._best()

    def finish(self, start: Candidate) -> Candidate:
        """Let the integer programme decide the cuts and the devices, and bound what is left to gain."""
        count = self._count_of(start)
        first = count.formulator.assignment(start.stages)
        assignments, bound_s = decide(count.search, count.search.zoom(first), count.interleaves)
        # Of equals, the programme's last word counts.
        scored = [(count.candidate(each), each) for each in reversed(assignments) if each is not first]
        best, assignment = min([*scored, (start, first)], key=lambda pair: (not pair[0].fits, pair[0].time_s))
        return joined(without_needless_recompute(replace(best, gap=count.search.gap(assignment, bound_s)), self.goal))

    def _compare_counts(self) -> None:
        for count in filter(self._promising, self.counts):
            for revisit in (False, True)[: 1 + count.interleaves]:
                count.sweep(count.coarse, NARROW, revisit, self._cutoff_s())

    def _sweep_the_best_counts(self) -> None:
        for count in filter(self._promising, sorted(self.counts, key=lambda count: count.best_s)[:2]):
            if count.best_s <= self._cutoff_s():
                count.sweep(count.search, NARROW, False, self._cutoff_s())
                count.sweep(count.with_ties_settled(), WIDE, count.interleaves, self._cutoff_s())

    def _in_given_order(self, start: Candidate) -> Candidate:
        """An equally fast start that takes the devices in the order that the user listed them, if there is one."""
        if start.first_uses == list(range(len(start.first_uses))) or self.deadline.ends_sweeps():
            return start
        count, revisit = self._count_of(start), len(start.stages) > len(start.first_uses) + bool(start.problem.ties)
        found = count.sweep(count.search, WIDE, revisit, count.best_s * (1 + 2 * TIE), in_given_order=True)
        return preferred([start, *found]) or start

    def _count_of(self, candidate: Candidate) -> _Count:
        return next(count for count in self.counts if count.formulator.problem is candidate.problem)

    def _best(self) -> Candidate | None:
        return preferred([*self.singles, *(candidate for count in self.counts for candidate in count.found)])

    def _cutoff_s(self) -> float:
        """The value beyond which a sweep may drop an assignment. Formula and simulation must both agree."""
        best = self._best()
        if best is None:
            return math.inf
        return HOPELESS * max(best.time_s, 0.0 if best in self.singles else self._count_of(best).best_s)

    def _promising(self, count: _Count) -> bool:
        """Whether the count's bound leaves room to replace the best so far. One device wins every tie."""
        if (best := self._best()) is None:
            return True
        margin = 1 + TIE if best in self.singles else 1 - TIE
        return count.bound_s * margin < best.time_s and not self.deadline.ends_sweeps()


class _Count:
    """The search at one micro-batch count, and the candidates that it has found."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...], deadline: Deadline) -> None:
        self.formulator = Formulator(problem, modes)
        graph, objective = self.formulator.for_time()
        self.search, self.coarse = Search(graph, objective, deadline), Search(graph, objective, deadline, COARSE)
        self.bound_s = objective.bound_for_any_stages(graph)
        few_devices = len(problem.devices) <= MOST_INTERLEAVED_DEVICES
        self.interleaves = not problem.in_order and (few_devices or bool(problem.ties))
        self.found: list[Candidate] = []
        self.best_s = math.inf

    def sweep(
        self, search: Search, width: int, revisit: bool, cutoff_s: float, in_given_order: bool = False
    ) -> list[Candidate]:
        # Each state costs more with more devices.
        width = max(width // math.ceil(len(self.formulator.problem.devices) / 6), 2)
        if not (starts := search.starts(width, revisit, min(cutoff_s, 1.05 * self.best_s), in_given_order)):
            return []
        least_s = min(start.value for start in starts)
        self.best_s = min(self.best_s, least_s)
        lengths = {min(len(each.places) for each, value in starts if value <= least_s * (1 + by)) for by in NEAR}
        found = [self.candidate(assignment) for assignment, _ in starts if len(assignment.places) in lengths]
        self.found += found
        return found

    def with_ties_settled(self) -> Search:
        """The search with each tie on the device that it has in the best candidate.

        A tie's device is chosen at its first site, and its cost shows at its last. A sweep with many stages to choose
        among would fill up with the device that looks best at first.
        """
        graph, best = self.search.graph, preferred(self.found)
        if best is None or not graph.ties:
            return self.search
        allowed, (places, stage_of) = graph.allowed.copy(), self.formulator.assignment(best.stages)
        for tie in graph.ties:
            allowed[tie] &= graph.device_of == graph.device_of[places[stage_of[tie[0]]]]
        return replace(self.search, graph=replace(graph, allowed=allowed))

    def candidate(self, assignment: Assignment) -> Candidate:
        return Candidate.of(self.formulator.problem, self.formulator.stages(assignment))
