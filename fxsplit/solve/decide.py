"""The integer programme's turn: from the sweep's start, it decides the cuts, each stage's device and what is streamed.

A small problem is solved whole, which proves its optimum. Branch and bound gets nowhere on a large one in the time
that planning has, so it is solved in parts. Each part is the same programme with most variables fixed, and must beat
the best assignment so far:

    every cut, a few sites either way        a a|b b b|c c|d d      devices fixed
    two neighbouring stages, wholly free     a a|? ? ? ? ?|d d      their cut, their devices, what they recompute
    every weight, and every cut nearby       a a|b b b|c c|d d      what is streamed, with the devices fixed
"""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment
from fxsplit.solve.ilp.objective import TIE
from fxsplit.solve.ilp.programme import Effort, solve_ilp
from fxsplit.solve.ilp.variables import Freedom
from fxsplit.solve.merging import around_the_cuts, stage_windows, within_stages
from fxsplit.solve.warm_start.search import Search

#: A proof stops when no assignment can be better by this share.
TOLERANCE = 0.008
#: A problem is solved whole up to this many ways to give places to its stages, sites, and cut variables.
WHOLE_ORDERS, WHOLE_SITES, WHOLE_VARIABLES = 12, 128, 500
#: Limits on work, not on time, keep the result the same from run to run.
WHOLE_BRANCHES, CUT_BRANCHES, PAIR_BRANCHES, ROUNDS, PAIRS = 1000, 100, 20, 4, 4
#: A pair of stages is divided into about this many blocks, and chooses among this many devices.
PAIR_BLOCKS, PAIR_DEVICES = 12, 4
#: To choose what is streamed, the model is divided into about this many blocks, and a cut may move by this many.
#: A block's loads hide only behind its own compute, so the programme spreads them evenly.
STREAM_BLOCKS, STREAM_REACH, STREAM_BRANCHES, STREAM_GAP = 24, 2, 50, 0.01


def decide(search: Search, start: Assignment, interleave: bool) -> tuple[list[Assignment], float]:
    """Ever better assignments, from ``start`` on, and a lower bound for their number of stages.

    Without ``interleave``, a device runs several stages only if it does so in ``start``.
    """
    decider = Decider(search, start, interleave)
    bound = search.objective.bound(search.graph, len(start.places))
    if search.gap(start, bound) > TIE and decider.value < math.inf:
        search.deadline.begin_ilp()
        if decider.is_small:
            decider.solve_cuts()
            bound = max(bound, decider.solve_whole(TOLERANCE))
        else:
            decider.solve_in_parts()
    return decider.assignments, bound


def decide_streams(
    search: Search, start: Assignment, depth: int, target: float, free_cuts: bool, free_recompute: bool
) -> Assignment | None:
    """The weights to stream through buffers of ``depth``, in an assignment below ``target`` on the same devices."""
    if search.deadline.ends_ilp():
        return None
    device_of = search.graph.device_of
    places = [np.flatnonzero(device_of == device_of[at]).tolist() if free_recompute else [at] for at in start.places]
    block_of, stage_of = within_stages(search.graph, start, range(len(places)), max(STREAM_BLOCKS, 4 * len(places)))
    cuts = np.flatnonzero(np.diff(stage_of)) + 1
    freedom = Freedom(stage_windows(cuts, np.arange(len(stage_of)), STREAM_REACH * free_cuts), places, depth=depth)
    effort = Effort(STREAM_GAP, STREAM_BRANCHES, search.deadline.ilp_left_s, from_scratch=True)
    found, _ = solve_ilp(search.graph.merged(block_of), search.objective, freedom, target, effort)
    return found and found.of_sites(block_of)


class Decider:
    """Keeps the best assignment so far, and states the programmes that may replace it."""

    def __init__(self, search: Search, start: Assignment, interleave: bool = False) -> None:
        self.search, self.graph = search, search.graph
        self.assignments, self.value = [start], search.value(start)
        self._most_stages = None if interleave else [max(count, 1) for count in self._stages_by_device()]

    @property
    def best(self) -> Assignment:
        return self.assignments[-1]

    @property
    def is_small(self) -> bool:
        stages, places = len(self.best.places), len(self.graph.device_of)
        orders = (places // stages) ** stages if self.graph.in_order else places * (places - 1) ** (stages - 1)
        return orders <= WHOLE_ORDERS and len(self.graph) <= min(WHOLE_SITES, WHOLE_VARIABLES / max(stages - 1, 1))

    def solve_whole(self, tolerance: float) -> float:
        """Every site may be in any stage, and every stage in any place. Returns the proven bound."""
        stages, devices = range(len(self.best.places)), range(len(self.graph.kinds))
        places = [self._places(stage, list(devices)) for stage in stages]
        freedom = Freedom(np.tile([0, stages[-1]], (len(self.graph), 1)), places, self._most_stages)
        return self._solve(np.arange(len(self.graph)), freedom, tolerance, WHOLE_BRANCHES)

    def solve_in_parts(self) -> None:
        """Rounds go on while the pairs gain. With many stages, a round takes every other pair."""
        cuts = len(self.best.places) - 1
        step = 1 if cuts <= PAIRS else 2
        self.solve_cuts()
        for turn in range(ROUNDS):
            before = self.value
            for first in sorted({min(at, cuts - 1) for at in range(turn % step, cuts + 1, step)}) if cuts else [0]:
                self.solve_stages(range(first, min(first + 2, cuts + 1)))
            if self.value < before:
                self.solve_cuts()
            if self.value > before * (1 - TIE):
                return

    def solve_cuts(self, free: int = 60, gain: float = 1e-3, branches: int = CUT_BRANCHES) -> None:
        """Move all cuts at once, with about ``free`` sites free in all. A move must ``gain`` this share."""
        if cuts := len(self.best.places) - 1:
            reach = min(math.ceil(free / (2 * cuts)), 15)
            block_of, windows = around_the_cuts(self.best, self.search.position, reach, stride=1)
            self._solve(block_of, Freedom(windows, [[place] for place in self.best.places]), gain, branches)

    def solve_stages(self, stages: range) -> None:
        """Divide the sites of ``stages`` among them anew, and choose their places. Another place must gain a TIE."""
        block_of, stage_of = within_stages(self.graph, self.best, stages, PAIR_BLOCKS)
        windows = np.where(np.isin(stage_of, stages)[:, None], [stages[0], stages[-1]], stage_of[:, None])
        devices = self._devices_for(stages)
        places = [self._places(at, devices) if at in stages else [place] for at, place in enumerate(self.best.places)]
        self._solve(block_of, Freedom(windows, places, self._most_stages, self.best.places, TIE), 1e-3, PAIR_BRANCHES)

    def _solve(self, block_of: Array, freedom: Freedom, gain: float, branches: int) -> float:
        """Keep what the programme finds. Returns a value that nothing within ``freedom`` goes below."""
        deadline = self.search.deadline
        if not self.value or deadline.ends_ilp():
            return 0.0
        graph, effort = self.graph.merged(block_of), Effort(gain / 2, branches, deadline.ilp_left_s)
        found, bound = solve_ilp(graph, self.search.objective, freedom, self.value * (1 - gain), effort)
        deadline.ends_ilp()
        if found:
            found = found.of_sites(block_of)
            # The solver's tolerances can let a limit be exceeded by a hair.
            if (value := self.search.value(found)) < self.value:
                self.assignments.append(found)
                self.value = value
        return bound

    def _places(self, stage: int, devices: list[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.graph.device_of, [stage] if self.graph.in_order else devices)).tolist()

    def _devices_for(self, stages: range) -> list[int]:
        """The devices of ``stages``, then others that may take a stage: the least used first, then the cheapest."""
        own, used = {int(self.graph.device_of[self.best.places[stage]]) for stage in stages}, self._stages_by_device()
        limits = self.search.objective.limits
        cost = self.graph.cheapest[:, limits:][:, :2].sum((0, 1))
        others = [at for at in range(len(used)) if at not in own and (self._most_stages is None or not used[at])]
        return [*own, *sorted(others, key=lambda at: (used[at], cost[at]))][:PAIR_DEVICES]

    def _stages_by_device(self) -> list[int]:
        counts = Counter(self.graph.device_of[list(self.best.places)].tolist())
        return [counts[device] for device in range(len(self.graph.kinds))]
