"""The steps of the search, for any objective: a start from the sweep, cuts from the ILP, and a proof."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.ilp import Effort, place_cuts
from fxsplit.solve.objective import Objective, value_of
from fxsplit.solve.sweep import Start, sweep

#: Values that differ by less than this share are equal, and the simpler assignment wins.
TIE = 0.005
#: A proof stops when no assignment can be better by this share.
TOLERANCE = 0.008
#: The most ways to give places to the stages, and the most integer variables, that a proof takes on.
PROOF_ORDERS, PROOF_VARIABLES = 4, 500
ZOOM_WIDTH = 12
#: Limits on work, not on time, keep the result the same from run to run.
REFINE_BRANCHES, PROOF_BRANCHES = 100, 2000


@dataclass
class Deadline:
    """A time limit that remembers whether it cut anything short."""

    limit_s: float
    struck: bool = False
    began_s: float = field(default_factory=time.monotonic)

    @property
    def left_s(self) -> float:
        return max(self.began_s + self.limit_s - time.monotonic(), 0.0)

    def passed(self) -> bool:
        self.struck |= not self.left_s
        return self.struck


@dataclass(frozen=True, eq=False)
class Search:
    """One graph and one objective.

    Attributes:
        blocks: About how many places to cut the sweep sees at most.
        number_of: Each node's position in the topological order to work along, if not the graph's own.
    """

    graph: Graph
    objective: Objective
    deadline: Deadline
    blocks: int = 200
    number_of: Array | None = None

    def value(self, assignment: Assignment) -> float:
        return value_of(self.graph, self.objective, assignment)

    def gap(self, assignment: Assignment, bound: float) -> float:
        """The share of the assignment's value that a better one might still save."""
        value = self.value(assignment)
        return max(1 - float(bound) / value, 0.0) if value > 0 else 0.0

    def starts(self, width: int, revisit: bool, cutoff: float = np.inf, in_given_order: bool = False) -> list[Start]:
        """Assignments that cut along the graph's numbering, one for each number of stages, best first."""
        block_of, coarse = self._coarse
        if in_given_order:
            coarse = replace(coarse, kinds=[0] * len(coarse.kinds))
        found = sweep(coarse, self.objective, width, revisit, cutoff)
        return [Start(Assignment(places, stage_of[block_of]), value) for (places, stage_of), value in found]

    @cached_property
    def _coarse(self) -> tuple[Array, Graph]:
        graph = self.graph if self.number_of is None else self.graph.merged(self.number_of)
        block_of = _blocks(graph, self.blocks)
        return block_of[self._position], graph if len(graph) <= self.blocks else graph.merged(block_of)

    @property
    def _position(self) -> Array:
        return np.arange(len(self.graph)) if self.number_of is None else self.number_of

    def settle(self, assignment: Assignment, revisit: bool = True) -> tuple[Assignment, float]:
        """The ILP's cuts, and a value that no assignment of as many stages goes below."""
        assignment = self.zoom(assignment)
        stages = len(assignment.places)
        bound = self.objective.bound(self.graph, stages)
        if self.gap(assignment, bound) <= TIE or self.value(assignment) == np.inf:
            return assignment, bound
        beyond_a_proof = islice(self._orders(stages, revisit), PROOF_ORDERS, None)
        if len(self.graph) * (stages - 1) > PROOF_VARIABLES or any(beyond_a_proof):
            return self.refine(assignment), bound
        assignment, proven = self.prove(assignment, revisit, TOLERANCE)
        return assignment, max(bound, proven)

    def zoom(self, assignment: Assignment) -> Assignment:
        """Where the sweep saw only blocks, sweep again over ever smaller ones near the cuts."""
        stride, value, devices = len(self.graph) / self.blocks, self.value(assignment), self.graph.device_of
        reach = min(math.ceil(self.blocks / (2 * len(assignment.places))), 6)
        while stride > 1 and len(assignment.places) > 1 and not self.deadline.passed():
            stride /= 2.5
            block_of, windows = _around_the_cuts(assignment, self._position, reach, math.ceil(stride))
            near, stages = self.graph.merged(block_of), np.arange(len(assignment.places))
            within = (windows[:, :1] <= stages) & (stages <= windows[:, 1:])
            runs_on = devices[list(assignment.places), None] == devices
            near = replace(near, allowed=near.allowed & (within @ runs_on), kinds=range(len(near.kinds)))
            for (places, stage_of), lower in sweep(near, self.objective, ZOOM_WIDTH, self.revisits(assignment), value):
                if len(places) <= len(assignment.places) and lower < value:
                    assignment, value = Assignment(places, stage_of[block_of]), lower
        return assignment

    def refine(self, assignment: Assignment, free: int = 60, gain: float = 1e-3) -> Assignment:
        """Let the ILP move the cuts, with about ``free`` nodes free in all. A move must ``gain`` this share."""
        value = self.value(assignment)
        if len(assignment.places) == 1 or not value or self.deadline.passed():
            return assignment
        reach = min(math.ceil(free / (2 * len(assignment.places) - 2)), 15)
        block_of, windows = _around_the_cuts(assignment, self._position, reach, stride=1)
        graph, effort = self.graph.merged(block_of), Effort(gain, REFINE_BRANCHES, self.deadline.left_s)
        found = place_cuts(graph, self.objective, assignment.places, windows, value * (1 - gain), effort).assignment
        self.deadline.passed()
        moved = found._replace(stage_of=found.stage_of[block_of]) if found else assignment
        return moved if self.value(moved) < value else assignment

    def revisits(self, assignment: Assignment) -> bool:
        return len(set(self.graph.device_of[list(assignment.places)])) < len(assignment.places)

    def prove(self, assignment: Assignment, revisit: bool, tolerance: float) -> tuple[Assignment, float]:
        """Solve for every order of places with every node free. Returns the best assignment and the proven bound."""
        stages, value, bounds = len(assignment.places), self.value(assignment), []
        windows = np.tile([0, stages - 1], (len(self.graph), 1))
        for places in sorted(self._orders(stages, revisit), key=assignment.places.__ne__):
            effort = Effort(tolerance / 2, PROOF_BRANCHES, self.deadline.left_s)
            found, bound = place_cuts(self.graph, self.objective, places, windows, value * (1 - tolerance), effort)
            bounds.append(bound)
            if found and (lower := self.value(found)) < value:
                assignment, value = found, lower
        self.deadline.passed()
        return assignment, min(bounds, default=0.0)

    def _orders(self, stages: int, revisit: bool, before: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
        """Every sequence of places in which neighbours differ."""
        if len(before) == stages:
            yield before
            return
        for place in range(len(self.graph.device_of)):
            in_turn = not self.graph.in_order or self.graph.device_of[place] == len(before)
            if in_turn and place not in (before[-1:] if revisit else before):
                yield from self._orders(stages, revisit, (*before, place))


def _blocks(graph: Graph, most: int) -> Array:
    """Group consecutive nodes into blocks of about equal cost, parted where little flows and at pins."""
    if len(graph) <= most:
        return np.arange(len(graph))
    size = _relative(graph.own) + 0.2 / len(graph)
    flowing = np.zeros(len(graph) + 1)
    for flow, cost in zip(graph.flows, _relative(graph.entering), strict=True):
        if flow.source is not None:
            flowing[min(flow.source, *flow.targets) + 1] += cost
            flowing[max(flow.source, *flow.targets) + 1] -= cost
    bucket = ((size.cumsum() - size) / size.sum() * most).astype(int)
    order = np.lexsort((flowing.cumsum()[:-1].round(12), bucket))
    begins = np.zeros(len(graph), bool)
    begins[order[np.unique(bucket[order], return_index=True)[1]]] = True
    begins[1:] |= (graph.allowed[1:] != graph.allowed[:-1]).any(1)
    begins[0] = False
    return begins.cumsum()


def _relative(costs: Array) -> Array:
    """Each entry's share of the total, averaged over rows and places."""
    return (costs / np.maximum(costs.sum(0), 1e-30)).mean((1, 2))


def _around_the_cuts(assignment: Assignment, position: Array, reach: int, stride: int) -> tuple[Array, Array]:
    """Blocks of ``stride`` nodes within ``reach`` blocks of a cut, one block for each stretch between, and windows."""
    order = np.lexsort((position, assignment.stage_of))
    cuts = np.flatnonzero(np.diff(assignment.stage_of[order])) + 1
    near = (cuts[:, None] + stride * np.arange(-reach, reach + 1)).ravel()
    begins = np.unique(np.append(near[(near > 0) & (near < len(order))], 0))
    block_of = np.empty_like(order)
    block_of[order] = np.searchsorted(begins, np.arange(len(order)), side="right") - 1
    first, last = (np.searchsorted(cuts + side * reach * stride, begins, side="right") for side in (1, -1))
    return block_of, np.stack([first, last], 1)
