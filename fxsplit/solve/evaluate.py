"""Scores a placement by simulating its schedule. It shares no formula with the search, so it can check it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cost_models.actions import Schedule
from cost_models.memory import Memory
from cost_models.occupancy import Sample
from cost_models.schedule import StageCost, Transfer, make_schedule
from fxsplit.errors import FxsplitError
from fxsplit.solve.crossings import Crossing, find_crossings
from fxsplit.solve.holdings import can_afford_to_put_off, simulate_memory
from fxsplit.solve.loading import Loading, with_loads
from fxsplit.solve.problem import Cost, Problem, Stage


@dataclass(frozen=True)
class Evaluation:
    """What a placement costs.

    Attributes:
        memory: What each device holds when it is fullest.
        memory_over_time: What each device holds during each of its actions.
        stage_memory: The most of each kind that each stage holds.
        stage_time_s: How long each stage keeps its device busy in a step.
        stage_costs: For one micro-batch. The runtime makes the same schedule from them.
        schedule: The pipelined part of the step, which both the time and the memory come from.
        loading: What streaming adds. The other figures include it.
    """

    step_time_s: float
    fits: bool
    memory: tuple[Memory, ...]
    memory_over_time: tuple[tuple[Sample, ...], ...]
    stage_memory: tuple[Memory, ...]
    stage_time_s: tuple[float, ...]
    stage_costs: tuple[StageCost, ...]
    crossings: tuple[Crossing, ...]
    schedule: Schedule
    loading: Loading


def evaluate(problem: Problem, stages: Sequence[Stage], timed_as: Sequence[StageCost] = ()) -> Evaluation:
    """Predict the step time and the memory of ``stages``. Raises FxsplitError if they are not a valid placement.

    ``timed_as`` gives each stage's times, in place of the problem's. A call of another shape than the planned one runs
    in the order that the plan's times give, so that is the order to check its memory in.
    """
    stage_of = _stage_of_each_site(problem, stages)
    costs, loading = with_loads(problem, stages, [_costs(problem, stage) for stage in stages])
    crossings = tuple(find_crossings(problem, stages, stage_of))
    stage_costs = _stage_costs(problem, stages, costs, stage_of, crossings)
    simulate = functools.partial(_simulate, problem, stages, costs, stage_of, crossings, loading)
    if timed_as:
        pairs = zip(timed_as, stage_costs, strict=True)
        return simulate(tuple(timed.reading(each.source for each in own.receives) for timed, own in pairs))
    putting_off = _with_gradients_put_off(problem, stages, costs, stage_costs)
    evaluation = simulate(putting_off)
    return evaluation if evaluation.fits or putting_off == stage_costs else simulate(stage_costs)


def _with_gradients_put_off(
    problem: Problem, stages: Sequence[Stage], costs: list[list[Cost]], stage_costs: tuple[StageCost, ...]
) -> tuple[StageCost, ...]:
    """A stage for which another device waits computes its weights' gradients last, if that takes little memory."""
    if not problem.training or problem.microbatches == 1 or problem.in_order:
        return stage_costs

    def put_off_s(stage: Stage, own: list[Cost], cost: StageCost) -> float:
        is_awaited = any(stages[each.source].device != stage.device for each in cost.receives)
        time_s = min(sum(each.put_off_s for each in own), cost.backward_s) if is_awaited and not stage.recompute else 0
        return time_s if time_s and can_afford_to_put_off(own, problem.microbatches) else 0.0

    return tuple(replace(each[2], put_off_s=put_off_s(*each)) for each in zip(stages, costs, stage_costs, strict=True))


def _simulate(
    problem: Problem,
    stages: Sequence[Stage],
    costs: list[list[Cost]],
    stage_of: dict[int, int],
    crossings: tuple[Crossing, ...],
    loading: Loading,
    stage_costs: tuple[StageCost, ...],
) -> Evaluation:
    schedule = make_schedule(stage_costs, problem.microbatches, problem.schedule, spare=not problem.in_order)
    memory = simulate_memory(
        problem, stages, costs, stage_of, crossings, schedule, [each.put_off_s > 0 for each in stage_costs]
    )
    serial_s = [sum(cost.serial_s for cost in each) for each in costs]
    return Evaluation(
        step_time_s=sum(serial_s) + _with_copies_s(problem, crossings, schedule.end_s),
        fits=all(held.peak_bytes <= at.capacity_bytes for held, at in zip(memory.devices, problem.devices, strict=True))
        and loading.host_spare_bytes(problem, memory.devices) >= 0,
        memory=memory.devices,
        memory_over_time=memory.over_time,
        stage_memory=memory.stages,
        stage_time_s=tuple(
            whole_s + problem.microbatches * (cost.forward_s + cost.backward_s)
            for whole_s, cost in zip(serial_s, stage_costs, strict=True)
        ),
        stage_costs=stage_costs,
        crossings=crossings,
        schedule=schedule,
        loading=loading,
    )


def _stage_of_each_site(problem: Problem, stages: Sequence[Stage]) -> dict[int, int]:
    if sorted(site for stage in stages for site in stage.sites) != list(range(len(problem.sites))):
        raise FxsplitError(f"The stages must hold each of the model's {len(problem.sites)} parts exactly once.")
    stage_of = {site: index for index, stage in enumerate(stages) for site in stage.sites}
    for value in problem.values:
        for consumer in value.consumers:
            if value.producer is not None and stage_of[consumer] < stage_of[value.producer]:
                early, late = problem.sites[consumer].name, problem.sites[value.producer].name
                raise FxsplitError(f"{early!r} needs the result of {late!r}, which is in a later stage.")
    return stage_of


def _costs(problem: Problem, stage: Stage) -> list[Cost]:
    if not 0 <= stage.device < len(problem.devices):
        raise FxsplitError(f"A stage is on device {stage.device}, but there are {len(problem.devices)} devices.")
    costs = []
    for site in (problem.sites[index] for index in stage.sites):
        if (cost := site.costs[stage.device]) is None:
            raise FxsplitError(f"{site.name!r} may not run on {problem.devices[stage.device].name}; check `pin`.")
        costs.append(cost)
    return costs


def _stage_costs(
    problem: Problem,
    stages: Sequence[Stage],
    costs: list[list[Cost]],
    stage_of: dict[int, int],
    crossings: Sequence[Crossing],
) -> tuple[StageCost, ...]:
    needs: list[dict[int, Transfer]] = [{} for _ in stages]
    copies = [0] * len(stages)

    def need(target: int, source: int, forward_s: float = 0.0, backward_s: float = 0.0) -> None:
        if source != target:
            known = needs[target].get(source, Transfer(source))
            needs[target][source] = Transfer(source, known.forward_s + forward_s, known.backward_s + backward_s)

    for value in problem.values:
        if value.producer is not None:
            for consumer in value.consumers:
                need(stage_of[consumer], stage_of[value.producer])
    for crossing in crossings:
        value = problem.values[crossing.value]
        if value.split and crossing.target is not None:
            copies[crossing.target] += 1 + bool(problem.training and value.differentiable)
            if crossing.source is not None:
                need(crossing.target, crossing.source, crossing.forward_s, crossing.backward_s)
                # Later stages on that device use the copy that the first one received.
                for reader in crossing.readers:
                    need(reader, crossing.target)
    return tuple(
        _stage_cost(problem, stage, each, count, tuple(sorted(needed.values())))
        for stage, each, count, needed in zip(stages, costs, copies, needs, strict=True)
    )


def _stage_cost(
    problem: Problem, stage: Stage, costs: list[Cost], copies: int, receives: tuple[Transfer, ...]
) -> StageCost:
    forward_s = sum(cost.forward_s for cost in costs)
    backward_s = sum(cost.backward_s for cost in costs) if problem.training else 0.0
    host_s = sum(cost.host_s for cost in costs)
    if stage.recompute and problem.training:
        backward_s, host_s = backward_s + forward_s, host_s * 4 / 3  # forward is about a third of the work
    host_s += (1 + problem.training) * problem.task_s + copies * problem.transfer_s
    return StageCost(stage.device, forward_s, backward_s, host_s, receives)


def _with_copies_s(problem: Problem, crossings: Sequence[Crossing], pipeline_s: float) -> float:
    """Add the copies that the schedule leaves out: whole-batch values, and the model's inputs and outputs."""
    exposed_s = 0.0
    hidden_s: dict[tuple[int | None, int], float] = defaultdict(float)
    for each in crossings:
        if not problem.values[each.value].split or each.source is None or each.target is None:
            exposed_s += each.time_s / each.copies
            hidden_s[each.origin, each.device] += each.time_s - each.time_s / each.copies
    return exposed_s + max([pipeline_s, *hidden_s.values()])
