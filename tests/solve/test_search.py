"""The sweep, the ILP and the bounds, against brute force."""

import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fxsplit.solve import evaluate
from fxsplit.solve.balance import balance
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.decide import Decider
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Assignment, Flow, Graph, dag
from fxsplit.solve.ilp.busiest import Busiest
from fxsplit.solve.ilp.objective import value_of
from fxsplit.solve.ilp.programme import Effort, solve_ilp
from fxsplit.solve.ilp.variables import Freedom
from fxsplit.solve.warm_start.search import Search
from tests.solve.strategies import every_assignment, problems
from tests.solve.synthetic import mlp, transformer

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
goals = pytest.mark.parametrize("goal", ["time", "memory"])
stage_counts = st.integers(1, 3)


def search_for(problem, goal, modes=(False,), **options):
    formulator = Formulator(problem, modes)
    graph, objective = formulator.for_time() if goal == "time" else (formulator.for_memory(), Busiest())
    return Search(graph, objective, Deadline(60), **options)


def brute_force(search, stages):
    return sorted(
        ((search.value(assignment), assignment) for assignment in every_assignment(search.graph, stages)),
        key=lambda pair: pair[0],
    )


def optimum(problem, stages):
    """By the ILP alone, from the worst assignment that fits."""
    search = search_for(problem, "time")
    fitting = [(value, assignment) for value, assignment in brute_force(search, stages) if value < np.inf]
    if not fitting or not fitting[-1][0]:
        return fitting[-1][0] if fitting else np.inf
    return search.value(solved_whole(search, fitting[-1][1])[0])


def solved_whole(search, start):
    decider = Decider(search, start, interleave=True)
    bound = decider.solve_whole(tolerance=0.0)
    return decider.best, bound


@goals
@quick
@given(problems(most_sites=5), stage_counts)
def test_the_ilp_finds_what_brute_force_finds(goal, problem, stages):
    search = search_for(problem, goal)
    fitting = [(value, assignment) for value, assignment in brute_force(search, stages) if value < np.inf]
    assume(fitting and fitting[-1][0] > 0)
    assignment, bound = solved_whole(search, fitting[-1][1])
    assert search.value(assignment) == pytest.approx(fitting[0][0], rel=1e-4)
    assert bound == pytest.approx(fitting[0][0], rel=1e-4, abs=1e-7)
    assert any(
        np.array_equal(assignment.stage_of, each.stage_of) and assignment.places == each.places for _, each in fitting
    )


@goals
@quick
@given(problems(), stage_counts)
def test_the_bound_never_exceeds_brute_force(goal, problem, stages):
    search = search_for(problem, goal)
    best = min((value for value, _ in brute_force(search, stages)), default=np.inf)
    assert search.objective.bound(search.graph, stages) <= best * (1 + 1e-9)
    if goal == "time":
        assert search.objective.bound(search.graph) <= best * (1 + 1e-9)


@pytest.mark.parametrize("microbatches", [1, 2, 3, 8])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_the_bound_holds_where_it_is_nearly_reached(microbatches, stages):
    problem = mlp([512] * 4, 4096, [100, 150, 300], microbatches, bytes_per_s=1e15)
    search = search_for(replace(problem, task_s=0.0, transfer_s=0.0), "time")
    best = brute_force(search, stages)[0][0]
    assert 0.6 * best <= search.objective.bound(search.graph, stages) <= best * (1 + 1e-9)


@settings(quick, max_examples=20)
@given(problems(most_sites=4), stage_counts, st.integers(0, 1))
def test_a_faster_device_or_more_memory_never_raises_the_optimum(problem, stages, device):
    def faster(at, cost):
        return replace(cost, forward_s=cost.forward_s / 2) if cost and at == device else cost

    sites = [replace(site, costs=tuple(map(faster, range(3), site.costs))) for site in problem.sites]
    devices = list(problem.devices)
    devices[device] = replace(devices[device], capacity_bytes=2 * devices[device].capacity_bytes)
    before = optimum(problem, stages) * (1 + 1e-4)
    assert optimum(replace(problem, sites=tuple(sites)), stages) <= before
    assert optimum(replace(problem, devices=tuple(devices)), stages) <= before


@goals
@quick
@given(problems(most_sites=10), st.booleans(), st.sampled_from([3, 200]))
def test_the_sweep_reports_each_assignments_true_value(goal, problem, revisit, blocks):
    modes = (False, True) if goal == "time" and problem.training else (False,)
    search = search_for(problem, goal, modes, blocks=blocks)
    for assignment, value in search.starts(8, revisit):
        assert value == pytest.approx(search.value(assignment), abs=1e-12)


@pytest.mark.parametrize("places", [(0, 1), (1, 0, 1), (0, 1, 2, 0, 1, 2)])
def test_the_formula_equals_the_simulated_timeline_on_a_chain(places):
    problem = mlp([256] * 13, 1024, [100, 200, 150], microbatches=4, bytes_per_s=1e9)
    problem = replace(problem, task_s=0.0, transfer_s=0.0)
    formulator = Formulator(problem, (False,))
    assignment = Assignment(places, np.arange(24) * len(places) // 24)
    formula_s = value_of(*formulator.for_time(), assignment)
    assert evaluate(problem, formulator.stages(assignment)).step_time_s == pytest.approx(formula_s, rel=2e-3)


def loads(weights, edges, devices=2):
    own = np.tile(np.array(weights, float)[:, None, None], (1, 1, devices))
    free = np.zeros((len(edges), 1, devices))
    flows, everywhere = [Flow(a, (b,)) for a, b in edges], np.ones((len(weights), devices), bool)
    return Graph(
        dag(len(own), edges), flows, [], np.arange(devices), [0] * devices, everywhere, own, 0 * own, free, free
    )


def test_the_ilp_cuts_across_branches_where_no_prefix_balances():
    graph = loads([1, 3, 10, 6, 1], [(0, 1), (1, 2), (2, 4), (0, 3), (3, 4)])
    search = Search(graph, Busiest(), Deadline(60))
    assert search.starts(8, revisit=False)[0].value == 14
    assignment, gap = balance(graph, Busiest(), Deadline(60))
    assert assignment.stage_of.tolist() == [0, 0, 1, 0, 1]
    assert gap <= 0.01


@goals
@settings(quick, max_examples=20)
@given(problems(most_sites=5), st.integers(2, 3))
def test_solving_in_parts_keeps_every_rule_and_never_loses(goal, problem, stages):
    search = search_for(problem, goal)
    fitting = [(value, assignment) for value, assignment in brute_force(search, stages) if value < np.inf]
    assume(fitting)
    decider = Decider(search, fitting[-1][1], interleave=True)
    decider.solve_in_parts()
    assert decider.value <= fitting[-1][0]
    assert (decider.best.places, decider.best.stage_of.tolist()) in [
        (a.places, a.stage_of.tolist()) for _, a in fitting
    ]


def test_on_a_large_graph_the_ilp_leaves_slow_devices_for_idle_fast_ones():
    search = search_for(mlp([256] * 61, 1024, [400, 400, 50, 50, 50], microbatches=16, bytes_per_s=1e10), "time")
    decider = Decider(search, Assignment((0, 1, 2), np.arange(120) // 40))
    assert not decider.is_small
    decider.solve_in_parts()
    assert set(decider.best.places) == {2, 3, 4}
    assert np.bincount(decider.best.stage_of).tolist() == pytest.approx([40] * 3, abs=2)


def test_the_ilp_gets_its_time_even_if_the_sweeps_overran():
    deadline = Deadline(0.5)
    time.sleep(0.5)
    assert deadline.ends_sweeps()
    deadline.begin_ilp()
    assert deadline.ilp_left_s > 0


@pytest.mark.parametrize("effort", [Effort(0.0, 1, 60.0), Effort(0.0, 10**6, 0.0)], ids=["branches", "time"])
def test_an_ilp_that_is_cut_short_claims_no_proof(effort):
    search = search_for(transformer([12, 24], microbatches=4, layers=2), "time")
    assignment, value = search.starts(16, revisit=True)[0]
    windows = np.tile([0, len(assignment.places) - 1], (len(search.graph), 1))
    freedom = Freedom(windows, [[place] for place in assignment.places])
    found, bound = solve_ilp(search.graph, search.objective, freedom, 1.5 * value, effort)
    assert 0 <= bound <= value * (1 + 1e-6)
    assert found is None or bound <= search.value(found) * (1 + 1e-6) <= 1.51 * value


def test_zooming_recovers_what_blocks_lose():
    search = search_for(mlp([256] * 201, 1024, [50, 70, 110], microbatches=64), "time", blocks=10)
    start = search.starts(8, revisit=False)[0].assignment
    bound = search.objective.bound(search.graph, 3)
    assert search.gap(search.zoom(start), bound) < 0.03 < search.gap(start, bound)
