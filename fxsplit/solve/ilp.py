"""The integer programme that places the cuts, once the stages' places are given.

Its only integer variables are  done[n, s] = 1  if node n is in stage s or an earlier one. Any such
assignment that respects the edges is a valid set of cuts, across parallel branches too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import highspy
import numpy as np
import pulp
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.objective import Objective

# PuLP keeps the errors from looking for other solvers. Their tracebacks hold the frame that first used fxsplit,
# which would keep that function's model alive for good.
for _solver in vars(pulp).values():
    if isinstance(_error := getattr(_solver, "err", None), Exception):
        _error.__traceback__ = _error.__context__ = None

#: The value to beat, in the programme's own unit. HiGHS cannot tell very small numbers apart.
TARGET = 100.0
#: The sweep has already found a good assignment, so these searches for one only cost time: most of it, in fact.
OPTIONS = {
    "mip_allow_restart": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class Effort(NamedTuple):
    """When to stop: at this relative gap, or after so many branches or seconds."""

    gap: float
    branches: int
    time_s: float


class Outcome(NamedTuple):
    """An assignment that reaches the target, if one was found, and a value that none in the windows goes below."""

    assignment: Assignment | None
    bound: float


def place_cuts(
    graph: Graph, objective: Objective, places: Sequence[int], windows: Array, target: float, effort: Effort
) -> Outcome:
    """Minimise the objective, below ``target``, with node n in a stage from ``windows[n, 0]`` to ``windows[n, 1]``."""
    ilp = Formulation(graph, places, windows, TARGET / target)
    _follow_the_edges(ilp)
    _fill_every_stage(ilp)
    _obey_the_pins(ilp)
    _keep_ties_on_one_device(ilp)
    _fit_the_limits(ilp, objective.limits)
    objective.formulate(ilp)
    return ilp.solve(effort)


def _follow_the_edges(ilp: Formulation) -> None:
    """For each node n:  done[n, s] <= done[n, s + 1].  For each edge a -> b:  done[b, s] <= done[a, s]."""
    for node in ilp.graph.edges:
        for stage in ilp.window(node):
            ilp.require(ilp.inside(node, stage) >= 0)
            for earlier in ilp.graph.edges.pred[node]:
                ilp.require(ilp.done(node, stage) <= ilp.done(earlier, stage))


def _fill_every_stage(ilp: Formulation) -> None:
    """For each stage s:  sum over nodes n of  inside(n, s)  >=  1."""
    for stage in ilp.stages:
        ilp.require(pulp.lpSum(ilp.inside(node, stage) for node in ilp.members[stage]) >= 1)


def _obey_the_pins(ilp: Formulation) -> None:
    """For each node n that may not run in the place of stage s:  inside(n, s) = 0."""
    for stage, place in enumerate(ilp.places):
        for node in ilp.members[stage]:
            if not ilp.graph.allowed[node, place]:
                ilp.require(ilp.inside(node, stage) <= 0)


def _keep_ties_on_one_device(ilp: Formulation) -> None:
    """For tied nodes a and b, and each device d:  on(a, d) = on(b, d)."""
    for tie in ilp.graph.ties:
        for a, b in pairwise(tie):
            for device in ilp.devices:
                ilp.require(ilp.on(a, device) == ilp.on(b, device))


def _fit_the_limits(ilp: Formulation, rows: int) -> None:
    """For each device d and limited row r:  held(r, d)  <=  1."""
    for row in range(rows):
        for device in ilp.devices:
            ilp.require(ilp.held(row, device) * TARGET <= TARGET)


class Formulation:
    """The variables, and the linear expressions that constraints are written in.

    Outside its window a node's ``done`` is a plain number. Multiply by ``scale`` to compare with ``value``.
    """

    def __init__(self, graph: Graph, places: Sequence[int], windows: Array, scale: float) -> None:
        self.graph, self.places, self.scale = graph, tuple(places), scale
        self.stages = range(len(places))
        self.device_of: list[int] = graph.device_of[list(places)].tolist()
        self.devices = sorted(set(self.device_of))
        self._windows = [range(first, last + 1) for first, last in windows.tolist()]
        self.members = [[node for node, window in enumerate(self._windows) if s in window] for s in self.stages]
        self._problem = pulp.LpProblem("cuts", pulp.LpMinimize)
        self._names, self._contradiction = count(), False
        self._done = {
            (node, stage): self._problem.add_variable(f"done_{node}_{stage}", 0, 1, pulp.LpInteger)
            for node, window in enumerate(self._windows)
            for stage in window[:-1]
        }
        self._crossings: dict[tuple[int, int, bool], Any] = {}
        self.value = self._problem.add_variable("value", 0, TARGET)
        self._problem.setObjective(1.0 * self.value)

    def window(self, node: int) -> range:
        return self._windows[node]

    def done(self, node: int, stage: int) -> Any:
        return self._done.get((node, stage), int(stage >= self._windows[node][-1]))

    def inside(self, node: int, stage: int) -> Any:
        return self.done(node, stage) - self.done(node, stage - 1)

    def on(self, node: int, device: int) -> Any:
        return sum(self.inside(node, stage) for stage in self.window(node) if self.device_of[stage] == device)

    def cost(self, row: int, stage: int) -> Any:
        """One row of a stage's cost: its nodes, the flows that enter it, and those that leave."""
        graph, place = self.graph, self.places[stage]
        own = graph.own[:, row, place].tolist()
        terms = [own[node] * self.inside(node, stage) for node in self.members[stage] if own[node]]
        for entering, costs in ((True, graph.entering[:, row, place]), (False, graph.leaving[:, row, place])):
            crossings = ((flow, self._crosses(flow, stage, entering)) for flow in np.flatnonzero(costs).tolist())
            terms += [float(costs[flow]) * crosses for flow, crosses in crossings if crosses is not None]
        return pulp.lpSum(terms)

    def held(self, row: int, device: int) -> Any:
        """A row summed over a device's stages, with its largest entry."""
        stages = [stage for stage in self.stages if self.device_of[stage] == device]
        total = pulp.lpSum(self.cost(row, stage) for stage in stages)
        sizes = [
            (float(self.graph.largest[node, row, self.places[stage]]), self.inside(node, stage))
            for stage in stages
            for node in self.members[stage]
        ]
        if not (top := max((size for size, _ in sizes), default=0.0)):
            return total
        return total + top * self.maximum(*(size / top * inside for size, inside in sizes if size))

    def maximum(self, *terms: Any) -> Any:
        """A variable no smaller than zero or any term. Minimising presses it down to the largest."""
        largest = self._problem.add_variable(f"maximum_{next(self._names)}", 0)
        for term in terms:
            self.require(largest >= term)
        return largest

    def require(self, constraint: Any) -> None:
        if isinstance(constraint, bool):
            self._contradiction |= not constraint
        else:
            self._problem.addConstraint(constraint)

    def _crosses(self, flow: int, stage: int, entering: bool) -> Any:
        """1 if the stage holds a target but not the source, or the reverse; None if it never can."""
        key, (source, targets) = (flow, stage, entering), self.graph.flows[flow]
        if key not in self._crossings:
            inner, outer = (targets, [source]) if entering else ([source], targets)
            gaps = [
                self.inside(a, stage) - (0 if b is None else self.inside(b, stage))
                for a in inner
                if a is not None and stage in self.window(a)
                for b in outer
                if b is None or self.window(b) != range(stage, stage + 1)
            ]
            self._crossings[key] = self.maximum(*gaps) if gaps else None
        return self._crossings[key]

    def solve(self, effort: Effort) -> Outcome:
        target = TARGET / self.scale
        if self._contradiction:
            return Outcome(None, target)
        solver = pulp.HiGHS(
            msg=False, gapRel=effort.gap, timeLimit=effort.time_s, mip_max_nodes=effort.branches, **OPTIONS
        )
        with contextlib.suppress(KeyError):  # PuLP 3 has no name for the status "out of branches"
            self._problem.solve(solver)
        # PuLP 3 also calls a timeout optimal, so ask HiGHS itself.
        highs = self._problem.solverModel
        status, info = highs.getModelStatus(), highs.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return Outcome(None, target)
        bound = min(max(info.mip_dual_bound if self._done else info.objective_function_value, 0) / self.scale, target)
        if info.primal_solution_status != highspy.kSolutionStatusFeasible:
            return Outcome(None, bound)
        values = dict(
            zip((each.name for each in self._problem.variables()), highs.getSolution().col_value, strict=True)
        )
        stage_of = np.array([window[-1] for window in self._windows])
        for (node, _), done in self._done.items():
            stage_of[node] -= round(values[done.name])
        return Outcome(Assignment(self.places, stage_of), bound)
