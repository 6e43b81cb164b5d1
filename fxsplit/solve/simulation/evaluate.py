"""Scores a placement by simulating its schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cost_models.actions import Schedule
from cost_models.memory import Memory
from cost_models.schedule import StageCost, Transfer, make_schedule
from cost_models.tokens import HOP_S
from fxsplit.solve.simulation.holdings import can_afford_to_put_off, simulate_memory
from fxsplit.solve.simulation.loading import Loading, simulate_loads
from fxsplit.solve.simulation.staged import Crossing, Staged
from fxsplit.solve.statement import Decoding, Problem, Stage


@dataclass(frozen=True)
class Evaluation:
    """What a placement costs.

    Attributes:
        memory: What each device holds when it is fullest.
        stage_memory: The most of each kind that each stage holds.
        stage_time_s: How long each stage keeps its device busy in a step.
        serial_s: The part of that for work on the whole batch, during which the other stages wait.
        stage_costs: For one micro-batch. The runtime makes the same schedule from them.
        without_loads: The pipelined part of the step, which both the time and the memory come from.
        loading: What streaming adds. The other figures include it.
    """

    step_time_s: float
    fits: bool
    memory: tuple[Memory, ...]
    stage_memory: tuple[Memory, ...]
    stage_time_s: tuple[float, ...]
    serial_s: tuple[float, ...]
    stage_costs: tuple[StageCost, ...]
    crossings: tuple[Crossing, ...]
    without_loads: Schedule
    loading: Loading

    @cached_property
    def schedule(self) -> Schedule:
        """With every micro-batch's loads, which are too many to list for each placement that the search tries."""
        return self.without_loads.with_loads(self.loading.loads)

    def with_answer_s(self, decoding: Decoding | None) -> float:
        """The step's time, and that of the tokens which follow it if it is a prompt."""
        if decoding is None:
            return self.step_time_s
        reads_s = sum(held.weights * speed for held, speed in zip(self.memory, decoding.s_per_byte, strict=True))
        hops_s = HOP_S * (len(self.stage_costs) - 1)
        return self.step_time_s + decoding.steps * (reads_s + hops_s + sum(at.time_s for at in self.loading.loads))


def evaluate(problem: Problem, stages: Sequence[Stage], timed_as: Sequence[StageCost] = ()) -> Evaluation:
    """Predict the step time and the memory of ``stages``. Raises FxsplitError if they are not a valid placement.

    ``timed_as`` gives each stage's times, in place of the problem's. A call of another shape than the planned one runs
    in the order that the plan's times give, so that is the order to check its memory in.
    """
    staged = Staged(problem, stages)
    loading = simulate_loads(staged)
    costs = tuple(_stage_costs(staged, loading))
    if timed_as:
        pairs = zip(timed_as, costs, strict=True)
        return _simulate(staged, loading, [timed.reading(each.source for each in own.receives) for timed, own in pairs])
    putting_off = tuple(_with_gradients_put_off(staged, index, cost) for index, cost in enumerate(costs))
    evaluation = _simulate(staged, loading, putting_off)
    return evaluation if evaluation.fits or putting_off == costs else _simulate(staged, loading, costs)


def _with_gradients_put_off(staged: Staged, index: int, cost: StageCost) -> StageCost:
    """A stage for which another device waits computes its weights' gradients last, if that takes little memory."""
    problem, stage = staged.problem, staged.stages[index]
    is_awaited = any(staged.stages[each.source].device != stage.device for each in cost.receives)
    if not is_awaited or stage.recompute or problem.microbatches == 1 or problem.in_order:
        return cost
    time_s = min(sum(each.put_off_s for each in staged.costs[index].values()), cost.backward_s)
    return replace(cost, put_off_s=time_s) if time_s and can_afford_to_put_off(staged, index) else cost


def _simulate(staged: Staged, loading: Loading, costs: Sequence[StageCost]) -> Evaluation:
    problem = staged.problem
    schedule = make_schedule(costs, problem.microbatches, problem.schedule, spare=not problem.in_order)
    memory = simulate_memory(staged, costs, schedule)
    serial_s = tuple(sum(cost.serial_s for cost in each.values()) for each in staged.costs)
    return Evaluation(
        step_time_s=sum(serial_s) + _with_copies_s(problem, staged.crossings, schedule.end_s),
        fits=all(held.peak_bytes <= at.capacity_bytes for held, at in zip(memory.devices, problem.devices, strict=True))
        and loading.host_spare_bytes(problem, memory.devices) >= 0,
        memory=memory.devices,
        stage_memory=memory.stages,
        stage_time_s=tuple(
            whole_s + problem.microbatches * (cost.forward_s + cost.backward_s)
            for whole_s, cost in zip(serial_s, costs, strict=True)
        ),
        serial_s=serial_s,
        stage_costs=tuple(costs),
        crossings=staged.crossings,
        without_loads=schedule,
        loading=loading,
    )


def _stage_costs(staged: Staged, loading: Loading) -> Iterator[StageCost]:
    problem, (receives, copies) = staged.problem, _transfers(staged)
    for index, (stage, costs) in enumerate(zip(staged.stages, staged.costs, strict=True)):
        forward_s = sum(cost.forward_s for cost in costs.values())
        backward_s = sum(cost.backward_s for cost in costs.values()) if problem.training else 0.0
        host_s = sum(cost.host_s for cost in costs.values())
        if stage.recompute and problem.training:
            backward_s, host_s = backward_s + forward_s, host_s * 4 / 3  # forward is about a third of the work
        loads = [load for load in loading.loads if load.action.stage == index]
        forward_s += sum(load.wait_s for load in loads if not load.action.is_backward)
        backward_s += sum(load.wait_s for load in loads if load.action.is_backward)
        host_s += (1 + problem.training) * problem.task_s + copies[index] * problem.transfer_s
        host_s += len(loads) * problem.host.load_s if problem.host else 0.0
        yield StageCost(stage.device, forward_s, backward_s, host_s, tuple(sorted(receives[index].values())))


def _transfers(staged: Staged) -> tuple[list[dict[int, Transfer]], list[int]]:
    """For each stage: what it needs from each earlier one, and how many copies it takes for one micro-batch."""
    problem, stage_of = staged.problem, staged.stage_of
    needs: list[dict[int, Transfer]] = [{} for _ in staged.stages]
    copies = [0] * len(staged.stages)

    def need(target: int, source: int, forward_s: float = 0.0, backward_s: float = 0.0) -> None:
        if source != target:
            known = needs[target].get(source, Transfer(source))
            needs[target][source] = Transfer(source, known.forward_s + forward_s, known.backward_s + backward_s)

    for value in problem.values:
        if value.producer is not None:
            for consumer in value.consumers:
                need(stage_of[consumer], stage_of[value.producer])
    for crossing in staged.crossings:
        value = problem.values[crossing.value]
        if value.split and crossing.target is not None:
            copies[crossing.target] += 1 + bool(problem.training and value.differentiable)
            if crossing.source is not None:
                need(crossing.target, crossing.source, crossing.forward_s, crossing.backward_s)
                # Later stages on that device use the copy that the first one received.
                for reader in crossing.readers:
                    need(reader, crossing.target)
    return needs, copies


def _with_copies_s(problem: Problem, crossings: Sequence[Crossing], pipeline_s: float) -> float:
    """Add the copies that the schedule leaves out: whole-batch values, and the model's inputs and outputs."""
    exposed_s = 0.0
    hidden_s: dict[tuple[int | None, int], float] = defaultdict(float)
    for each in crossings:
        if not problem.values[each.value].split or each.source is None or each.target is None:
            exposed_s += each.time_s / each.copies
            hidden_s[each.origin, each.device] += each.time_s - each.time_s / each.copies
    return exposed_s + max([pipeline_s, *hidden_s.values()])
