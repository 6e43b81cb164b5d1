"""A graph with an objective, and the sweeps over it that give the integer programme its start."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.deadline import Deadline
from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.ilp.objective import Objective, value_of
from fxsplit.solve.merging import around_the_cuts, equal_blocks
from fxsplit.solve.warm_start.sweep import Start, sweep

#: The integer programme seldom gains this share, so a start that is further behind is not worth its time.
REACH = 0.03
ZOOM_WIDTH = 12


@dataclass(frozen=True, eq=False)
class Search:
    """One graph and one objective.

    Attributes:
        blocks: About how many cuts the sweep chooses among, at most.
        number_of: Each site's position in the topological order to work along, if not the graph's own.
    """

    graph: Graph
    objective: Objective
    deadline: Deadline
    blocks: int = 200
    number_of: Array | None = None

    @property
    def position(self) -> Array:
        return np.arange(len(self.graph)) if self.number_of is None else self.number_of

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
        return [Start(each.of_sites(block_of), value) for each, value in found]

    def zoom(self, assignment: Assignment) -> Assignment:
        """Where the sweep saw only blocks, sweep again over ever smaller ones near the cuts."""
        stride, value, device_of = len(self.graph) / self.blocks, self.value(assignment), self.graph.device_of
        reach = min(math.ceil(self.blocks / (2 * len(assignment.places))), 6)
        while stride > 1 and len(assignment.places) > 1 and not self.deadline.ends_sweeps():
            stride /= 2.5
            block_of, windows = around_the_cuts(assignment, self.position, reach, math.ceil(stride))
            near, stages = self.graph.merged(block_of), np.arange(len(assignment.places))
            devices = device_of[list(assignment.places)]
            within = (windows[:, :1] <= stages) & (stages <= windows[:, 1:])
            allowed = near.allowed & (within @ (devices[:, None] == device_of))
            near = replace(near, allowed=allowed, kinds=range(len(near.kinds)))
            revisit = len(set(devices)) < len(devices)
            for each, lower in sweep(near, self.objective, ZOOM_WIDTH, revisit, value):
                if len(each.places) <= len(assignment.places) and lower < value:
                    assignment, value = each.of_sites(block_of), lower
        return assignment

    @cached_property
    def _coarse(self) -> tuple[Array, Graph]:
        graph = self.graph if self.number_of is None else self.graph.merged(self.number_of)
        # One costly site may fill most of the blocks, and a fifth of them must still give each device a stage.
        most = max(self.blocks, 6 * len(graph.kinds) * graph.in_order)
        block_of = equal_blocks(graph, most)
        return block_of[self.position], graph if len(graph) <= most else graph.merged(block_of)
