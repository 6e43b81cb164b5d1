"""The integer programme that decides the cuts, each stage's device and what is streamed, for a given number of stages.

Its variables are described in ``variables.py``. Any values of ``done`` that respect the edges are a valid set of cuts,
across parallel branches too. The objective adds the constraints that tie ``value`` to the placement.
"""

from __future__ import annotations

import contextlib
from itertools import pairwise
from typing import NamedTuple

import highspy
import pulp

from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.ilp.objective import Objective
from fxsplit.solve.ilp.variables import TARGET, Formulation, Freedom

# PuLP keeps the errors from looking for other solvers. Their tracebacks hold the frame that first used fxsplit,
# which would keep that function's model alive for good.
for _solver in vars(pulp).values():
    if isinstance(_error := getattr(_solver, "err", None), Exception):
        _error.__traceback__ = _error.__context__ = None

#: The sweep has already found a good assignment, so HiGHS's own heuristics for finding one would only cost time.
#: Nor does strong branching pay for itself in the few branches that a programme gets.
OPTIONS = {
    "mip_pscost_minreliable": 0,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_detect_symmetry": False,
    "mip_allow_restart": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class Effort(NamedTuple):
    """When to stop: at this relative gap, or after so many branches or seconds.

    ``from_scratch`` says that no good solution is known yet, so that HiGHS should search for one.
    """

    gap: float
    branches: int
    time_s: float
    from_scratch: bool = False


class Answer(NamedTuple):
    """An assignment that reaches the target, if one was found, and a value that none within the freedom goes below."""

    assignment: Assignment | None
    bound: float


def solve_ilp(graph: Graph, objective: Objective, freedom: Freedom, target: float, effort: Effort) -> Answer:
    """Minimise the objective within ``freedom``, among the assignments whose value is below ``target``."""
    ilp = Formulation(graph, freedom, TARGET / float(target))
    _follow_the_edges(ilp)
    _fill_every_stage(ilp)
    _give_each_stage_one_place(ilp)
    _limit_each_devices_stages(ilp, freedom.most_stages)
    _obey_the_pins(ilp)
    _keep_ties_on_one_device(ilp)
    _fit_the_limits(ilp, objective.limits)
    _stream_only_own_weights(ilp)
    _fit_on_the_host(ilp)
    objective.formulate(ilp)
    _minimise(ilp, freedom.usual, freedom.price)
    return Answer(None, target) if ilp.is_contradictory else _run_highs(ilp, effort)


def _follow_the_edges(ilp: Formulation) -> None:
    """For each site n:  done[n, s] <= done[n, s + 1].  For each edge a -> b:  done[b, s] <= done[a, s]."""
    for site in ilp.graph.edges:
        for stage in ilp.windows[site]:
            ilp.require(ilp.inside(site, stage) >= 0)
            for earlier in ilp.graph.edges.pred[site]:
                ilp.require(ilp.done(site, stage) <= ilp.done(earlier, stage))


def _fill_every_stage(ilp: Formulation) -> None:
    """For each stage s:  sum over sites n of  inside(n, s)  >=  1."""
    for stage in ilp.stages:
        ilp.require(pulp.lpSum(ilp.inside(site, stage) for site in ilp.members[stage]) >= 1)


def _give_each_stage_one_place(ilp: Formulation) -> None:
    """For each stage s:  sum over places p of  runs[s, p]  =  1.  For each p:  runs[s, p] + runs[s + 1, p] <= 1."""
    for stage, places in enumerate(ilp.places):
        ilp.require(sum(ilp.runs(stage, place) for place in places) == 1)
        for place in places if stage else ():
            ilp.require(ilp.runs(stage - 1, place) + ilp.runs(stage, place) <= 1)


def _limit_each_devices_stages(ilp: Formulation, most: list[int] | None) -> None:
    """For each device d:  sum over stages s of  runs_on(s, d)  <=  most[d]."""
    for device in ilp.devices:
        if most is not None:
            ilp.require(sum(ilp.runs_on(stage, device) for stage in ilp.stages) <= most[device])


def _obey_the_pins(ilp: Formulation) -> None:
    """For each site n, stage s and place p where n may not run:  placed(n, s, p) = 0."""
    for stage, places in enumerate(ilp.places):
        for site in ilp.members[stage]:
            for place in places:
                if not ilp.graph.allowed[site, place]:
                    ilp.require(ilp.placed(site, stage, place) <= 0)


def _keep_ties_on_one_device(ilp: Formulation) -> None:
    """For tied sites a and b, and each device d:  on(a, d) = on(b, d)."""
    for tie in ilp.graph.ties:
        for a, b in pairwise(tie):
            for device in ilp.devices:
                ilp.require(ilp.on(a, device) == ilp.on(b, device))


def _fit_the_limits(ilp: Formulation, rows: int) -> None:
    """For each device d and limited row r:  held(r, d)  <=  1."""
    for row in range(rows):
        for device in ilp.devices:
            ilp.require(ilp.held(row, device) * TARGET <= TARGET)


def _stream_only_own_weights(ilp: Formulation) -> None:
    """For each stage s and weight w of a site n:  streams[w, s]  <=  inside(n, s)."""
    for (site, stage), streams in ilp.streams.items():
        for each in streams.values():
            ilp.require(each <= ilp.inside(site, stage))


def _fit_on_the_host(ilp: Formulation) -> None:
    """sum over w, s of  on_host(w) * streams[w, s]  +  what CPU workers hold  <=  1."""
    if ilp.streams:
        on_host, workers = ilp.weights.on_host.tolist(), ilp.weights.workers.tolist()
        shares = [on_host[w] * each for streams in ilp.streams.values() for w, each in streams.items()]
        shares += [workers[device] * ilp.held(0, device) for device in ilp.devices if workers[device]]
        ilp.require(pulp.lpSum(shares) * TARGET <= TARGET)


def _minimise(ilp: Formulation, usual: tuple[int, ...], price: float) -> None:
    """Minimise  value + price * (1 if any stage leaves its usual place),  which must stay below the target."""
    total = ilp.value + price * TARGET * ilp.maximum(1 - ilp.runs(stage, place) for stage, place in enumerate(usual))
    ilp.require(total <= TARGET)
    ilp.problem.setObjective(total)


def _run_highs(ilp: Formulation, effort: Effort) -> Answer:
    target, options = TARGET / ilp.scale, OPTIONS | {"mip_heuristic_run_rens": effort.from_scratch}
    solver = pulp.HiGHS(msg=False, gapRel=effort.gap, timeLimit=effort.time_s, mip_max_nodes=effort.branches, **options)
    with contextlib.suppress(KeyError):  # PuLP 3 has no name for the status "out of branches"
        ilp.problem.solve(solver)
    # PuLP 3 also calls a timeout optimal, so ask HiGHS itself.
    highs = ilp.problem.solverModel
    status, info = highs.getModelStatus(), highs.getInfo()
    if status == highspy.HighsModelStatus.kInfeasible:
        return Answer(None, target)
    bound = min(max(info.mip_dual_bound if ilp.has_integers else info.objective_function_value, 0) / ilp.scale, target)
    if info.primal_solution_status != highspy.kSolutionStatusFeasible:
        return Answer(None, bound)
    names = (each.name for each in ilp.problem.variables())
    return Answer(ilp.assignment(dict(zip(names, highs.getSolution().col_value, strict=True))), bound)
