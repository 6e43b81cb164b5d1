"""The search for the shortest step, over all micro-batch counts.

Sweeps choose the count and the number of stages, and the integer programme decides the cuts, the devices and what is
streamed. Both work with a formula for the step's time. ``evaluate`` simulates what they propose, and decides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fxsplit.solve.candidates import Candidate, best_of, joined, preferred, without_needless_recompute
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.decide import decide, decide_streams
from fxsplit.solve.formulate import Formulator, worth_streaming
from fxsplit.solve.ilp.objective import TIE
from fxsplit.solve.statement import Goal, Problem, Stage
from fxsplit.solve.warm_start.residents import share_to_stream, with_room_used
from fxsplit.solve.warm_start.search import REACH, Search

#: How many partial assignments a sweep keeps: when it compares all counts, and then for the best counts.
NARROW, WIDE = 6, 48
#: How many cuts it chooses among when it compares the counts.
COARSE = 64
#: A count whose narrow sweep is this many times slower than the best gets no wide one.
HOPELESS = 1.15
#: With more devices, each gets one stage unless the model has ties.
MOST_INTERLEAVED_DEVICES = 8
#: The formula leaves out some of the host's delays, so shorter assignments this near to its best are simulated too.
NEAR = (0.0, TIE, 0.03)
#: With ``offload``, the sweeps take weights to fill none of the devices' spare memory, or this much of it.
FILLS = (0.0, 0.85)
#: How many of its largest streamed weights a buffer holds, in the order of trying. With one, no load is hidden.
DEPTHS = (2, 3, 1)


def fastest(problems: Sequence[Problem], goal: Goal, rivals: list[Candidate], deadline: Deadline) -> Candidate | None:
    """None if nothing that fits was found.

    ``rivals`` are plans that fit and win every tie: each device alone or, with ``offload``, the best without it.
    """
    if not goal.offload:
        is_roomy = len(rivals) == len(problems[0].devices)
        counts = [
            _Count(each, replace(goal, recompute=goal.recompute is True) if is_roomy else goal, deadline)
            for each in problems
        ]
        return _Comparison(counts, rivals, deadline).resident()
    for fill in FILLS[: len(problems[0].devices) if goal.stages is None else 1]:
        found = _Comparison([_StreamingCount(each, goal, deadline, fill) for each in problems], rivals, deadline)
        rivals = [*rivals, *found.streaming(goal.stages)]
    return preferred(rivals)


def improved(start: Candidate, goal: Goal, deadline: Deadline) -> Candidate:
    """What the integer programme makes of a start that no sweep found."""
    return (_StreamingCount if goal.offload else _Count)(start.problem, goal, deadline).finish(start)


class _Comparison:
    """Sweeps each count that may hold the best plan, and gives the integer programme the best start."""

    def __init__(self, counts: Sequence[_Count], rivals: list[Candidate], deadline: Deadline) -> None:
        self.counts, self.rivals, self.deadline = sorted(counts, key=lambda count: count.bound_s), rivals, deadline

    def resident(self) -> Candidate | None:
        self._sweep()
        single = preferred(self.rivals)
        start = preferred(each for count in self.counts for each in count.found if not single or len(each.stages) > 1)
        if start is None or (single and start.time_s > single.time_s * (1 + REACH)):
            return single
        return preferred([*self.rivals, self._count_of(start).finish(self._in_given_order(start))])

    def streaming(self, cuts: Sequence[Stage] | None) -> list[Candidate]:
        """The starts that fit, and what the integer programme makes of the most promising one."""
        if not any(map(self._promising, self.counts)):
            return []
        if cuts is None:
            self._sweep()
            # A start's choice of weights is crude, so the formula tells better what can be made of it.
            start = min(self.counts, key=lambda count: count.best_s).leader
        else:
            starts = (
                (count, [replace(each, recompute=mode) for each in cuts])
                for count in self.counts
                for mode in count.formulator.modes
            )
            start = best_of([count.start(stages) for count, stages in starts])
        found = [self._count_of(start).finish(start), self._best()] if start else []
        return [each for each in found if each and each.fits]

    def _sweep(self) -> None:
        """Compare the counts coarsely, and then search the best two with care."""
        for count in filter(self._promising, self.counts):
            for revisit in (False, True)[: 1 + count.interleaves]:
                count.sweep(count.coarse, NARROW, revisit, self._cutoff_s())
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
        return preferred([*self.rivals, *(candidate for count in self.counts for candidate in count.found)])

    def _cutoff_s(self) -> float:
        """The value beyond which a sweep may drop an assignment. It is far behind by formula and by simulation."""
        best = self._best()
        if best is None or self.counts[0].goal.offload:
            return HOPELESS * min(count.best_s for count in self.counts) if best else math.inf
        return HOPELESS * max(best.time_s, 0.0 if best in self.rivals else self._count_of(best).best_s)

    def _promising(self, count: _Count) -> bool:
        """Whether the count's bound leaves room to replace the best so far."""
        if (best := self._best()) is None:
            return True
        margin = 1 + TIE if best in self.rivals else 1 - TIE
        return count.bound_s * margin < best.time_s and not self.deadline.ends_sweeps()


class _Count:
    """The search at one micro-batch count, and the candidates that it has found."""

    def __init__(self, problem: Problem, goal: Goal, deadline: Deadline) -> None:
        self.goal, self.formulator = goal, Formulator(problem, goal.modes)
        graph, objective = self.formulator.for_time()
        self.search = Search(graph, objective, deadline)
        self.bound_s = objective.bound(graph)
        few_devices = len(problem.devices) <= MOST_INTERLEAVED_DEVICES
        self.interleaves = not problem.in_order and (few_devices or bool(problem.ties))
        self.found: list[Candidate] = []
        #: The formula's lowest value so far, and the candidate that has it.
        self.best_s = math.inf
        self.leader: Candidate | None = None

    @cached_property
    def coarse(self) -> Search:
        return replace(self.search, blocks=COARSE)

    def sweep(
        self, search: Search, width: int, revisit: bool, cutoff_s: float, in_given_order: bool = False
    ) -> list[Candidate]:
        # Each state costs more with more devices.
        width = max(width // math.ceil(len(self.formulator.problem.devices) / 6), 2)
        if not (starts := search.starts(width, revisit, min(cutoff_s, 1.05 * self.best_s), in_given_order)):
            return []
        least_s = min(start.value for start in starts)
        lengths = {min(len(each.places) for each, value in starts if value <= least_s * (1 + by)) for by in NEAR}
        found = [self.start(self.formulator.stages(each)) for each, _ in starts if len(each.places) in lengths]
        self.found += found
        if least_s < self.best_s:
            self.best_s, self.leader = least_s, found[0]
        return found

    def with_ties_settled(self) -> Search:
        """The search with each tie on the device that it has in the best candidate.

        A tie's device is chosen at its first site, and its cost shows at its last. A sweep with many stages to choose
        among would fill up with the device that looks best at first.
        """
        graph, best = self.search.graph, preferred(self.found)
        if best is None or not graph.ties:
            return self.search
        allowed, (places, stage_of, _) = graph.allowed.copy(), self.formulator.assignment(best.stages)
        for tie in graph.ties:
            allowed[tie] &= graph.device_of == graph.device_of[places[stage_of[tie[0]]]]
        return replace(self.search, graph=replace(graph, allowed=allowed))

    def start(self, stages: Sequence[Stage]) -> Candidate:
        return Candidate.of(self.formulator.problem, stages)

    def finish(self, start: Candidate) -> Candidate:
        """Let the integer programme improve on ``start``. The simulation keeps the better."""
        first = self.formulator.assignment(start.stages)
        assignments, bound_s = decide(self.search, self.search.zoom(first), self.interleaves)
        scored = [replace(start, gap=self.search.gap(first, bound_s))]
        for each in assignments[assignments[0] is first :]:
            scored.append(Candidate.of(start.problem, self.formulator.stages(each), self.search.gap(each, bound_s)))
        # Of equals, the programme's later answer counts.
        tidied = (joined(without_needless_recompute(each, self.goal)) for each in reversed(scored))
        return min(tidied, key=lambda candidate: (not candidate.fits, candidate.time_s))


class _StreamingCount(_Count):
    """The sweeps see every weight streamed to the same degree. Only the integer programme chooses whole weights."""

    def __init__(self, problem: Problem, goal: Goal, deadline: Deadline, fill: float = 0.0) -> None:
        super().__init__(problem, goal, deadline)
        self.exact, graph = self.search, self.search.graph
        self.search = replace(self.exact, graph=graph.streaming(share_to_stream(self.formulator, graph, fill)))
        # The links must carry at least the weights that the devices have no room for.
        excess_bytes = sum(each.size_bytes for each in worth_streaming(problem).values())
        excess_bytes -= sum(device.capacity_bytes for device in problem.devices)
        bytes_per_s = sum(link.bytes_per_s for link in (problem.host.links if problem.host else ()) if link)
        self.bound_s = max(self.bound_s, excess_bytes / max(bytes_per_s, 1))

    def start(self, stages: Sequence[Stage]) -> Candidate:
        found = with_room_used(self.formulator.problem, stages, depth=2)
        return self._with_gap(found if found.fits else with_room_used(self.formulator.problem, stages, depth=1))

    def finish(self, start: Candidate) -> Candidate:
        best, target_s = start, 4 * start.time_s + 1e-6
        forward_s = sum(cost.forward_s for site in start.problem.sites for cost in site.costs[:1] if cost)
        self.exact.deadline.begin_ilp()
        for depth in DEPTHS:
            wait_s = best.evaluation.loading.wait_s if best.fits else math.inf
            if (depth == 3 and wait_s <= TIE * best.time_s) or (depth == 1 and best.fits):
                break
            # Recomputing leaves room for more weights, which can pay only if the devices wait longer than it takes.
            first = self.formulator.assignment(best.stages)
            found = decide_streams(self.exact, first, depth, target_s, self.goal.stages is None, wait_s > forward_s)
            stages, streamed = (self.formulator.stages(found), found.streamed) if found else (start.stages, None)
            best = best_of([with_room_used(start.problem, stages, depth, streamed), best])
        return self._with_gap(best)

    def _with_gap(self, found: Candidate) -> Candidate:
        return replace(found, gap=max(1 - float(self.bound_s) / found.time_s, 0.0) if found.time_s else 0.0)
