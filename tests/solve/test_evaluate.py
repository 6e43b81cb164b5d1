"""The scorer, against sums done by hand."""

from dataclasses import replace

import pytest

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from cost_models.schedule import Transfer
from fxsplit.errors import FxsplitError
from fxsplit.solve import Cost, Crossing, Device, Problem, Stage, Unit, Value, evaluate

COST = Cost(1.0, 2.0, memory=Memory(weights=100, activations=50, transient=7), recomputing=Memory(weights=100))
LINK = Link(latency_s=0.0, bytes_per_s=40.0)
HALVES = (Stage(0, (0, 1)), Stage(1, (2, 3)))


def chain(*more_values, **fields):
    return Problem(
        units=tuple(Unit(name, (COST, COST)) for name in "abcd"),
        values=(*(Value(unit, (unit + 1,), 80) for unit in range(3)), *more_values),
        devices=(Device("gpu:0", 400), Device("gpu:1", 400)),
        links=((SHARED_MEMORY, LINK), (LINK, SHARED_MEMORY)),
        **{"microbatches": 4, **fields},
    )


def test_a_step_is_the_pipeline_in_both_directions():
    evaluation = evaluate(chain(), HALVES)
    assert evaluation.step_time_s == (5 * 2 + 0.5) + (5 * 4 + 0.5)
    assert evaluation.stage_time_s == (24, 24)
    assert evaluation.crossings == (Crossing(1, 0, 1, 4.0),)


def test_whole_batch_work_and_copies_are_added_to_the_pipeline():
    problem = chain(Value(0, (3,), 120, split=False, differentiable=False))
    last = Unit("d", (replace(COST, serial_s=10.0),) * 2)
    assert evaluate(replace(problem, units=(*problem.units[:3], last)), HALVES).step_time_s == 31 + 3 + 10


def test_a_slow_link_for_the_inputs_limits_the_step():
    problem = chain(Value(None, (0,), 4000, differentiable=False), home=1)
    assert evaluate(problem, HALVES).step_time_s == 100


def test_a_value_goes_once_to_a_device_and_later_stages_wait_for_that_copy():
    stages = [Stage(unit % 2, (unit,)) for unit in range(4)]
    problem = replace(chain(), values=(Value(0, (1, 2, 3), 80),))
    evaluation = evaluate(problem, stages)
    assert [(each.source, each.target) for each in evaluation.crossings] == [(0, 1)]
    assert evaluation.stage_costs[3].receives == (Transfer(0), Transfer(1))


def test_a_device_keeps_what_it_receives_only_in_training():
    stages = [Stage(unit % 2, (unit,)) for unit in range(4)]
    assert evaluate(chain(), stages).memory[1] == Memory(weights=200, activations=100 + 160, transient=7)
    assert evaluate(chain(training=False), stages).memory[1] == Memory(weights=200, activations=100, transient=87)
    assert not evaluate(chain(), stages).fits
    assert evaluate(chain(training=False), stages).fits


def test_outputs_return_home():
    evaluation = evaluate(chain(Value(3, (), 40, returned=True), home=0), HALVES)
    assert evaluation.crossings[-1] == Crossing(3, 1, None, 2.0)
    assert evaluation.memory[0].activations == 140


def test_recomputing_trades_memory_for_a_second_forward():
    evaluation = evaluate(chain(), (replace(HALVES[0], recompute=True), HALVES[1]))
    assert evaluation.stage_costs[0].backward_s == 6
    assert evaluation.stage_memory[0] == Memory(weights=200)


def test_the_host_pays_for_each_task_and_copy():
    costs = evaluate(chain(task_s=0.25, transfer_s=0.125), HALVES).stage_costs
    assert [cost.host_s for cost in costs] == [0.5, 0.75]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (HALVES[:1], "exactly once"),
        ((*HALVES, Stage(0, (3,))), "exactly once"),
        (HALVES[::-1], "'c' needs the result of 'b'"),
        ((HALVES[0], Stage(2, (2, 3))), "there are 2 devices"),
        ((Stage(1, (0, 1, 2, 3)),), "'a' may not run on gpu:1"),
    ],
)
def test_invalid_stages_are_refused(stages, message):
    problem = chain()
    with pytest.raises(FxsplitError, match=message):
        evaluate(replace(problem, units=(Unit("a", (COST, None)), *problem.units[1:])), stages)
