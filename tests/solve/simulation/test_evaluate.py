"""The scorer, against sums done by hand."""

from dataclasses import replace

import pytest

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from cost_models.schedule import Transfer
from fxsplit.errors import FxsplitError
from fxsplit.solve import Cost, DeviceSpec, Problem, SiteCosts, Stage, Value, evaluate

COST = Cost(1.0, 2.0, memory=Memory(weights=100, activations=50, transient=7), recomputing=Memory(weights=100))
LINK = Link(latency_s=0.0, bytes_per_s=40.0)
HALVES = (Stage(0, (0, 1)), Stage(1, (2, 3)))


def chain(*more_values, **fields):
    return Problem(
        sites=tuple(SiteCosts(name, (COST, COST)) for name in "abcd"),
        values=(*(Value(site, (site + 1,), 80) for site in range(3)), *more_values),
        devices=(DeviceSpec("gpu:0", 400), DeviceSpec("gpu:1", 400)),
        links=((SHARED_MEMORY, LINK), (LINK, SHARED_MEMORY)),
        **{"microbatches": 4, **fields},
    )


def test_a_step_is_the_pipeline_in_both_directions():
    evaluation = evaluate(chain(), HALVES)
    assert evaluation.step_time_s == (5 * 2 + 0.5) + (5 * 4 + 0.5)
    assert evaluation.stage_time_s == (24, 24)
    assert [(each.value, each.source, each.target, each.time_s) for each in evaluation.crossings] == [(1, 0, 1, 4.0)]


def test_whole_batch_work_and_copies_are_added_to_the_pipeline():
    problem = chain(Value(0, (3,), 120, split=False, differentiable=False))
    last = SiteCosts("d", (replace(COST, serial_s=10.0),) * 2)
    assert evaluate(replace(problem, sites=(*problem.sites[:3], last)), HALVES).step_time_s == 31 + 3 + 10


def test_a_slow_link_for_the_inputs_limits_the_step():
    problem = chain(Value(None, (0,), 4000, differentiable=False), home=1)
    assert evaluate(problem, HALVES).step_time_s == 100


def test_a_value_goes_once_to_a_device_and_later_stages_wait_for_that_copy():
    stages = [Stage(site % 2, (site,)) for site in range(4)]
    problem = replace(chain(), values=(Value(0, (1, 2, 3), 80),))
    evaluation = evaluate(problem, stages)
    assert [(each.source, each.target) for each in evaluation.crossings] == [(0, 1)]
    assert evaluation.stage_costs[3].receives == (Transfer(0), Transfer(1))


def test_a_device_keeps_what_it_receives_only_in_training():
    stages = [Stage(site % 2, (site,)) for site in range(4)]
    assert evaluate(chain(microbatches=1), stages).memory[1] == Memory(weights=200, activations=100 + 160, transient=7)
    assert not evaluate(chain(microbatches=1), stages).fits
    inference = evaluate(chain(microbatches=1, schedule="inference"), stages)
    assert inference.memory[1] == Memory(weights=200, activations=50 + 80, transient=7)
    assert inference.fits


def test_a_flush_holds_every_microbatch_and_1f1b_only_those_in_flight():
    def activations(schedule, **fields):
        return [
            each.activations for each in evaluate(chain(microbatches=10, schedule=schedule, **fields), HALVES).memory
        ]

    assert activations("flush") == [100, 100]
    assert activations("1f1b") == [30, 10]
    assert activations("1f1b", in_order=True) == [20, 10]


def test_1f1b_does_not_free_what_ops_on_the_whole_batch_keep():
    cost = replace(COST, memory=Memory(activations=50, undivided=40))
    problem = chain(microbatches=10, schedule="1f1b")
    problem = replace(problem, sites=tuple(SiteCosts(name, (cost, cost)) for name in "abcd"))
    assert evaluate(problem, HALVES).memory[1].activations == 80 + 2


def test_a_device_is_fullest_when_forward_has_ended():
    assert evaluate(chain(microbatches=2), [Stage(0, (0, 1, 2, 3))]).memory[0].peak_bytes == 400 + 200 + 7


def test_a_sites_temporaries_take_the_room_of_later_sites_activations():
    first = SiteCosts("a", (replace(COST, memory=replace(COST.memory, transient=100)),) * 2)
    problem = chain(microbatches=2)
    problem = replace(problem, sites=(first, *problem.sites[1:]))
    assert evaluate(problem, [Stage(0, (0, 1, 2, 3))]).memory[0].transient == 100 - 3 * 25


def test_side_streams_keep_pools_for_values_and_for_gradients():
    """A gradient's pool has the one being read, the one before it, and the next, which was sent meanwhile."""
    assert [each.copies for each in evaluate(chain(microbatches=10), HALVES).memory] == [3 * 8, 80]


@pytest.mark.parametrize("microbatches", [1, 4])
def test_an_input_from_the_host_is_copied_to_each_device_that_reads_it(microbatches):
    plain, fed = (chain(*values, microbatches=microbatches) for values in ([], [Value(None, (0, 1, 3), 4000)]))
    for before, after in zip(evaluate(plain, HALVES).memory, evaluate(fed, HALVES).memory, strict=True):
        assert after.peak_bytes == before.peak_bytes + 4000


def test_outputs_return_home_in_parts_and_are_joined_there():
    before, after = (evaluate(chain(*values, home=0), HALVES) for values in ([], [Value(3, (), 40, returned=True)]))
    assert (after.crossings[-1].target, after.crossings[-1].time_s) == (None, 2.0)
    assert after.memory[0].activations == before.memory[0].activations + 40
    assert after.memory[0].copies >= 40


def test_a_problem_without_times_is_checked_in_the_order_of_a_plans_times():
    problem = chain(microbatches=10, schedule="1f1b")
    cost = replace(COST, forward_s=0.0, backward_s=0.0)
    untimed = replace(problem, sites=tuple(SiteCosts(name, (cost, cost)) for name in "abcd"))
    untimed = replace(untimed, links=((Link(0.0, float("inf")),) * 2,) * 2)
    planned = evaluate(problem, HALVES)
    assert evaluate(untimed, HALVES, planned.stage_costs).memory == planned.memory != evaluate(untimed, HALVES).memory


def test_recomputing_trades_memory_for_a_second_forward():
    evaluation = evaluate(chain(), (replace(HALVES[0], recompute=True), HALVES[1]))
    assert evaluation.stage_costs[0].backward_s == 6
    assert evaluation.stage_memory[0].activations == 0


def test_the_host_pays_for_each_task_and_copy():
    costs = evaluate(chain(task_s=0.25, transfer_s=0.125), HALVES).stage_costs
    assert [cost.host_s for cost in costs] == [0.5, 0.75]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (HALVES[:1], "'c' is in 0 stages"),
        ((*HALVES, Stage(0, (3,))), "'d' is in 2 stages"),
        (HALVES[::-1], "'c' needs the result of 'b'"),
        ((HALVES[0], Stage(2, (2, 3))), "there are 2 devices"),
        ((Stage(1, (0, 1, 2, 3)),), "'a' may not run on gpu:1"),
    ],
)
def test_invalid_stages_are_refused(stages, message):
    problem = chain()
    with pytest.raises(FxsplitError, match=message):
        evaluate(replace(problem, sites=(SiteCosts("a", (COST, None)), *problem.sites[1:])), stages)
