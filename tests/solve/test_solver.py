"""What ``solve`` chooses, judged by ``evaluate`` and by physical limits."""

import math
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.solve import Goal, Stage, bound_s, evaluate, solve
from tests.solve.strategies import MIB, problems, with_host
from tests.solve.synthetic import Builder, mlp, transformer

COUNTS = (1, 2, 4, 8, 16)


def counts(build, *args, **options):
    return [build(*args, microbatches=count, **options) for count in COUNTS]


def devices_of(solution):
    return [stage.device for stage in solution.stages]


def share_of_the_limit(unsplit, solution):
    alone_s = (
        sum(site.costs[device].forward_s + site.costs[device].backward_s for site in unsplit.sites)
        for device in range(len(unsplit.devices))
    )
    return 1 / sum(1 / each for each in alone_s) / evaluate(solution.problem, solution.stages).step_time_s


def need_bytes(problem):
    return evaluate(problem, [Stage(0, tuple(range(len(problem.sites))))]).memory[0].peak_bytes


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    problems(most_sites=9, most_devices=4), st.sampled_from(["time", "memory"]), st.sampled_from([False, True, "auto"])
)
def test_every_plan_is_valid(problem, objective, recompute):
    try:
        solution = solve([problem], Goal(objective, recompute))
    except DoesNotFitError as refusal:
        assert refusal.needed_bytes > refusal.available_bytes  # noqa: PT017
        assert problem.devices[0].capacity_bytes < 1024 * MIB, "device 0 may run everything, and could hold it"
        return
    evaluation = evaluate(solution.problem, solution.stages)
    device_of = {site: stage.device for stage in solution.stages for site in stage.sites}
    assert evaluation.fits
    assert 0 <= solution.gap <= 1
    assert all(stage.sites for stage in solution.stages)
    assert all(device_of[a] == device_of[b] for a, b in problem.ties)
    assert recompute == "auto" or {stage.recompute for stage in solution.stages} == {recompute and problem.training}
    if objective == "time":
        assert all(evaluation.step_time_s <= 1.011 * alone_s for alone_s in solution.alone_s if alone_s is not None)


def simulated(options, goal):
    """The objective's value for the plan, by the simulation."""
    try:
        solution = solve(options, goal)
    except DoesNotFitError:
        return math.inf
    evaluation = evaluate(solution.problem, solution.stages)
    pairs = zip(evaluation.memory, solution.problem.devices, strict=True)
    share = max(memory.peak_bytes / device.capacity_bytes for memory, device in pairs)
    return evaluation.step_time_s if goal.objective == "time" else share


def without_the_ilp():
    return mock.patch("fxsplit.solve.decide.solve_ilp", return_value=(None, 0.0))


@settings(max_examples=45, deadline=None, derandomize=True, database=None)
@given(problems(most_sites=9, most_devices=4), st.sampled_from(["time", "memory", "offload"]))
def test_the_ilps_plan_is_never_worse_than_its_start(problem, kind):
    goal = Goal("memory" if kind == "memory" else "time", recompute=False, offload=kind == "offload", advises=False)
    options = [with_host(problem, 1e9) if goal.offload else problem]
    with without_the_ilp():
        start = simulated(options, goal)
    # Of plans that are about as fast, the simpler is taken.
    assert simulated(options, goal) <= start * (1.011 if goal.objective == "time" else 1)


def streaming_chain(widths, slowdowns, share, bytes_per_s, **host):
    """Inference on devices that together have room for ``share`` of what the model needs."""
    need = need_bytes(replace(mlp(widths, 8, [1]), schedule="inference"))
    problem = mlp(widths, 8, slowdowns, capacities=[share * need / len(slowdowns)] * len(slowdowns))
    return with_host(replace(problem, schedule="inference"), bytes_per_s, **host)


@pytest.mark.parametrize(
    ("widths", "slowdowns", "share"), [([256] * 7, [200], 0.65), ([64, 512, 64, 256, 512, 128, 128], [40, 120], 0.85)]
)
def test_the_cuts_and_the_streamed_weights_are_as_good_as_brute_force_finds(widths, slowdowns, share):
    problem = streaming_chain(widths, slowdowns, share, 2e8 * 40 / slowdowns[0])
    weights = {site: each.streamable.size_bytes for site, each in enumerate(problem.sites) if each.streamable}
    layouts = [[range(12)]] + [[range(cut), range(cut, 12)] for cut in range(2, 12, 2) if len(slowdowns) > 1]
    times_s = []
    for layout, kept in product(layouts, product([False, True], repeat=len(weights))):
        own = [tuple(site for site in sites if site in weights and not kept[site // 2]) for sites in layout]
        buffers = [min(2 * max(map(weights.get, each), default=0), sum(map(weights.get, each))) for each in own]
        stages = [Stage(at, tuple(layout[at]), False, own[at], buffers[at]) for at in range(len(layout))]
        if (evaluation := evaluate(problem, stages)).fits:
            times_s.append(evaluation.step_time_s)
    assert simulated([problem], Goal(offload=True)) <= 1.03 * min(times_s) < max(times_s)


def test_the_ilp_keeps_the_weight_whose_load_nothing_would_hide():
    problem = streaming_chain([2048, *[256] * 25], [400], 0.5, 1e8)
    assert 0 not in solve([problem], Goal(offload=True)).stages[0].streamed
    with without_the_ilp():
        assert 0 in solve([problem], Goal(offload=True)).stages[0].streamed


def test_cuts_by_hand_stay_while_weights_are_chosen_to_stream():
    stages = (Stage(1, tuple(range(10))), Stage(0, tuple(range(10, 32))))
    solution = solve([streaming_chain([256] * 17, [10, 10], 0.7, 1e9)], Goal(stages=stages, offload=True))
    assert [(each.device, each.sites) for each in solution.stages] == [(each.device, each.sites) for each in stages]
    assert [bool(each.streamed) for each in solution.stages] == [False, True]


@pytest.mark.parametrize(
    ("slowdowns", "tied_head", "share"),
    [([12, 12], False, 0.95), ([8, 24], True, 0.95), ([12, 24, 24, 48], False, 0.90)],
)
def test_interleaving_comes_close_to_the_physical_limit(slowdowns, tied_head, share):
    options = counts(transformer, slowdowns, tied_head=tied_head)
    solution = solve(options, Goal())
    assert share_of_the_limit(options[0], solution) >= share
    assert len(solution.stages) > len(slowdowns)
    assert not solution.timed_out


@pytest.mark.parametrize("slowdowns", [[5, 15], [15, 5]])
def test_a_short_chain_is_solved_with_proof_and_the_faster_device_gets_more(slowdowns):
    solution = solve(counts(mlp, [256] * 17, 1024, slowdowns, bytes_per_s=1e12), Goal())
    fast = [site for stage in solution.stages if slowdowns[stage.device] == 5 for site in stage.sites]
    assert sum(site % 2 == 0 for site in fast) == 12
    assert solution.gap <= 0.01


def test_equal_problems_give_equal_plans():
    first, second = (solve(counts(transformer, [12, 20, 30], layers=2), Goal()) for _ in range(2))
    assert first == second


def test_a_slow_link_moves_the_cut_to_the_narrow_place():
    solution = solve(counts(mlp, [*[512] * 6, 8, *[512] * 7], 1024, [10, 10], bytes_per_s=2e6), Goal())
    assert devices_of(solution) == [0, 1]
    assert solution.stages[1].sites[0] in (11, 12)


def test_one_device_and_one_microbatch_when_the_host_is_the_limit():
    solution = solve(counts(mlp, [256] * 9, 1, [1, 1]), Goal())
    assert (devices_of(solution), solution.problem.microbatches, solution.gap) == ([0], 1, 0.0)
    assert solution.alone_s == (evaluate(solution.problem, solution.stages).step_time_s,) * 2


def test_a_device_that_does_not_help_is_left_out():
    assert set(devices_of(solve(counts(mlp, [256] * 9, 1024, [5000, 10, 10]), Goal()))) == {1, 2}


def test_devices_are_ordered_to_avoid_a_slow_link():
    problem = mlp([256] * 7, 1024, [20, 20, 20], microbatches=8, bytes_per_s=1e9)
    links = [list(row) for row in problem.links]
    links[0][1] = links[1][0] = replace(links[0][1], bytes_per_s=1e4)
    order = devices_of(solve([replace(problem, links=tuple(map(tuple, links)))], Goal()))
    assert set(order) == {0, 1, 2}
    assert all({a, b} != {0, 1} for a, b in zip(order, order[1:], strict=False))  # noqa: RUF007


def test_the_memory_objective_spreads_a_tiny_model_in_the_given_order():
    for schedule in ("flush", "inference"):
        options = [replace(each, schedule=schedule) for each in counts(mlp, [8] * 3, 512, [1, 1])]
        solution = solve(options, Goal("memory"))
        assert devices_of(solution) == [0, 1]
        assert 0 in solution.stages[0].sites
        assert 2 in solution.stages[1].sites


def test_the_memory_objective_follows_the_capacities():
    solution = solve([mlp([256] * 17, 8, [1, 1], capacities=[1 << 30, 3 << 30])], Goal("memory"))
    assert [sum(site % 2 == 0 for site in stage.sites) for stage in solution.stages] == [4, 12]


def test_a_pinned_site_that_sets_the_peak_does_not_stop_the_rest_from_spreading():
    net = Builder([1, 1, 1])
    last = net.linear(None, 4, 4096, 64, only={0})
    for _ in range(6):
        last = net.linear(last, 4, 64, 64, only={1, 2})
    solution = solve([net.problem()], Goal("memory"))
    assert [(stage.device, len(stage.sites)) for stage in solution.stages] == [(0, 1), (1, 3), (2, 3)]


@pytest.mark.parametrize("devices", [2, 8])
def test_the_pipeline_returns_to_a_tied_weight(devices):
    order = devices_of(solve([transformer([1] * devices, layers=8, tied_head=True)], Goal("memory")))
    assert order == [*range(devices), 0]


def test_pins_that_part_a_tie_are_refused_by_name():
    net = Builder([1, 1])
    net.linear(net.linear(None, 4, 8, 8, only={0}), 4, 8, 8, only={1})
    with pytest.raises(FxsplitError, match="'site0' and 'site1' share a weight"):
        solve([net.problem(ties=((0, 1),))], Goal())


def test_cuts_by_hand_are_kept_even_across_a_tie():
    stages = (Stage(1, tuple(range(8))), Stage(0, tuple(range(8, 16))))
    options = [replace(each, ties=((0, 14),)) for each in counts(mlp, [256] * 9, 1024, [10, 10])]
    solution = solve(options, Goal(stages=stages))
    assert solution.stages == stages
    times_s = [evaluate(problem, stages).step_time_s for problem in options]
    assert evaluate(solution.problem, stages).step_time_s <= 1.005 * min(times_s) < times_s[0]


@pytest.mark.parametrize("objective", ["time", "memory"])
def test_only_stages_that_need_it_recompute(objective):
    need = need_bytes(transformer([1], layers=3))
    solution = solve(counts(transformer, [12, 12], layers=3, capacities=[0.3 * need, 0.5 * need])[2:4], Goal(objective))
    recomputing = [index for index, stage in enumerate(solution.stages) if stage.recompute]
    assert recomputing
    for index in recomputing:
        stages = [replace(each, recompute=each.recompute and at != index) for at, each in enumerate(solution.stages)]
        assert not evaluate(solution.problem, stages).fits


def test_a_plan_for_1f1b_fits_where_a_flush_would_not():
    need = need_bytes(transformer([1], layers=2))
    problem = transformer([1, 1], microbatches=16, layers=2, capacities=[0.3 * need] * 2)
    with pytest.raises(DoesNotFitError, match=r" out of memory\."):
        solve([problem], Goal(recompute=False))
    assert solve([replace(problem, schedule="1f1b")], Goal(recompute=False)).problem.schedule == "1f1b"


@pytest.mark.parametrize("objective", ["time", "memory"])
def test_in_order_every_device_gets_one_stage_even_if_it_does_not_help(objective):
    problem = replace(mlp([256] * 9, 1024, [10, 5000, 10], microbatches=8), schedule="1f1b", in_order=True)
    solution = solve([problem], Goal(objective))
    assert devices_of(solution) == [0, 1, 2]
    assert 0 < bound_s(problem, Goal()) <= evaluate(problem, solution.stages).step_time_s


def test_the_bound_is_infinite_where_the_weights_cannot_fit():
    assert bound_s(mlp([1024] * 9, 4, [1, 1], capacities=[40 * MIB] * 2), Goal()) == float("inf")


def test_a_model_that_cannot_fit_says_by_how_much_and_its_advice_works():
    def plan(capacities):
        return solve([mlp([1024] * 9, 4, [1, 1], capacities=capacities)], Goal())

    with pytest.raises(DoesNotFitError, match="largest part is the optimizer's state, 64.0 MiB") as refusal:  # noqa: RUF043
        plan([40 * MIB] * 2)
    assert (refusal.value.needed_bytes, refusal.value.available_bytes) == (160 * MIB, 80 * MIB)
    assert "80.0 MiB too little" in str(refusal.value)
    assert "optimizer=torch.optim.SGD" in str(refusal.value)
    more = [float(size) for size in re.findall(r"([\d.]+) MiB more on", str(refusal.value))]
    assert len(plan([(40 + size) * MIB for size in more]).stages) >= 2


def test_a_refusal_offers_only_what_would_help():
    need = need_bytes(transformer([1], layers=2))
    problem = transformer([1, 1], microbatches=8, layers=2, capacities=[0.3 * need] * 2)
    with pytest.raises(DoesNotFitError, match=r'with recompute="auto", with a batch of about \d+%') as refusal:
        solve([problem], Goal(recompute=False))
    assert "SGD" not in str(refusal.value)


def test_a_module_too_large_for_any_device_is_named():
    with pytest.raises(DoesNotFitError, match=r"largest module there is 'site2', 20\.0 MiB"):
        solve([mlp([8, 1024, 1024, 8], 4, [1, 1, 1], capacities=[16 * MIB] * 3)], Goal())


def test_the_time_limit_returns_a_plan_and_says_so():
    need = need_bytes(transformer([1], layers=4))
    options = counts(transformer, [12, 24, 48], layers=4, capacities=[0.6 * need] * 3)
    solution = solve(options, Goal(recompute=False, time_limit_s=0.0))
    assert solution.timed_out
    assert evaluate(solution.problem, solution.stages).fits


def test_the_planner_loads_no_torch():
    program = "import sys, fxsplit.solve; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
