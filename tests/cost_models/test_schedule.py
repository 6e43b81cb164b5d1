"""Schedules obey their dependencies and match the textbook formulas."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cost_models.actions import Backward, Forward, Load, Send, Slot
from cost_models.schedule import StageCost, Transfer, make_schedule, most_in_flight

times = st.sampled_from([0.0, 0.0, 0.5, 1.0, 3.0])


@st.composite
def dags(draw):
    stages = []
    for index in range(draw(st.integers(1, 7))):
        sources = sorted(draw(st.sets(st.integers(0, index - 1), max_size=3))) if index else []
        receives = tuple(Transfer(source, draw(times), draw(times)) for source in sources)
        stages.append(StageCost(draw(st.integers(0, 2)), draw(times), draw(times), draw(times), receives))
    return stages


def chain(devices, copy_s=0.0, host_s=0.0):
    return [
        StageCost(device, 1.0, 2.0, host_s, (Transfer(index - 1, copy_s, copy_s),) if index else ())
        for index, device in enumerate(devices)
    ]


def length_s(stages, microbatches, kind):
    return make_schedule(stages, microbatches, kind).end_s


def most_held(schedule):
    held, most = Counter(), Counter()
    for action in schedule.actions:
        held[action.stage] += isinstance(action, Forward) - isinstance(action, Backward)
        most[action.stage] = max(most[action.stage], held[action.stage])
    return most


@pytest.mark.parametrize("kind", ["inference", "flush", "1f1b"])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(dags(), st.integers(1, 9))
def test_each_task_comes_once_and_after_all_that_it_needs(kind, stages, microbatches):
    ended_s, free_s = {}, defaultdict(float)
    sent = set()
    for action, start_s, end_s, _ in make_schedule(stages, microbatches, kind).slots:
        stage, part, backward = action.stage, action.microbatch, action.is_backward
        if isinstance(action, Send):
            assert ended_s[stage, part, backward] <= start_s <= end_s
            sent.add((stage, part, backward))
            continue
        cost = stages[stage]
        needs = [((source, part, False), copy_s) for source, copy_s, _ in cost.receives]
        if backward:
            parts = range(microbatches) if kind == "flush" else [part]
            needs = [((other, each, False), 0.0) for other in range(len(stages)) for each in parts]
            needs += [
                ((later, part, True), copy_s)
                for later, user in enumerate(stages)
                for source, _, copy_s in user.receives
                if source == stage
            ]
        assert (stage, part, backward) not in ended_s
        assert all(task in sent and ended_s[task] + copy_s <= start_s for task, copy_s in needs)
        assert free_s[cost.device] <= start_s
        assert start_s + (cost.backward_s if backward else cost.forward_s) <= end_s
        ended_s[stage, part, backward] = free_s[cost.device] = end_s
    assert len(sent) == len(ended_s) == len(stages) * microbatches * (1 if kind == "inference" else 2)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(dags())
def test_1f1b_holds_a_bounded_number_of_microbatches(stages):
    most = most_held(make_schedule(stages, 24, "1f1b"))
    assert max(most.values()) <= most_in_flight(3)


def test_without_a_spare_1f1b_is_the_textbook_one():
    assert most_held(make_schedule(chain(range(4), copy_s=0.1), 8, "1f1b", spare=False)) == {0: 4, 1: 3, 2: 2, 3: 1}


def test_a_flush_divides_into_the_call_and_its_backward():
    schedule = make_schedule(chain([0]), 2, "flush")
    assert schedule.forward_pass == (Forward(0, 0), Send(0, 0), Forward(0, 1), Send(0, 1))
    assert schedule.backward_pass == (Backward(0, 0), Send(0, 0, True), Backward(0, 1), Send(0, 1, True))


def test_a_stages_loads_are_repeated_for_each_microbatch():
    schedule = make_schedule(chain([0, 1]), 2, "flush").with_loads([Slot(Load(1, 0, 7), 0.0, 0.5)])
    loads = [slot for slot in schedule.slots if isinstance(slot.action, Load)]
    assert loads == [Slot(Load(1, 0, 7), 1.0, 1.5), Slot(Load(1, 1, 7), 2.0, 2.5)]


@pytest.mark.parametrize(("kind", "task_s"), [("inference", 1), ("flush", 3), ("1f1b", 3)])
def test_equal_stages_take_microbatches_plus_stages_minus_one_turns(kind, task_s):
    assert length_s(chain(range(4)), 8, kind) == (8 + 4 - 1) * task_s


def test_interleaving_shrinks_the_bubble():
    assert length_s(chain([0, 1, 2, 3] * 2), 8, "flush") == (2 * 8 + 4 - 1) * 3


def test_interleaved_1f1b_keeps_the_devices_mostly_busy():
    assert length_s(chain([0, 1] * 4, copy_s=0.1), 32, "1f1b") <= 1.1 * 32 * 4 * 3


def test_copies_overlap_with_compute_but_queue_on_their_link():
    assert length_s(chain([0, 1], copy_s=0.5), 8, "inference") == 9.5
    assert length_s(chain([0, 1], copy_s=4.0), 8, "inference") == 1 + 8 * 4 + 1


def test_a_slow_host_sets_the_pace():
    assert length_s(chain([0, 1], host_s=12.0), 4, "flush") == pytest.approx(2 * 4 * 12)


def test_parallel_branches_run_at_once():
    towers = [StageCost(0, 5.0, 0.0), StageCost(1, 5.0, 0.0), StageCost(0, 1.0, 0.0, 0.0, (Transfer(0), Transfer(1)))]
    assert length_s(towers, 1, "inference") == 6
