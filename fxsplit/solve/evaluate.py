"""Scores a placement from the problem alone. It shares no code with the search, so it can check it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cost_models.memory import Memory
from cost_models.schedule import Slot, StageCost, Transfer, timeline
from fxsplit.errors import FxsplitError
from fxsplit.solve.problem import Cost, Problem, Stage


class Crossing(NamedTuple):
    """A value's one trip to a device, with its time on the links in a step, gradient included.

    ``source`` and ``target`` are stages; None stands for the model's inputs and its outputs.
    """

    value: int
    source: int | None
    target: int | None
    time_s: float


@dataclass(frozen=True)
class Evaluation:
    """What a placement costs.

    Attributes:
        memory: For each device.
        stage_time_s: How long each stage keeps its device busy in a step.
        stage_costs: For one micro-batch.
        slots: The pipelined part of the step, under ``"flush"`` or ``"inference"``.
    """

    step_time_s: float
    fits: bool
    memory: tuple[Memory, ...]
    stage_memory: tuple[Memory, ...]
    stage_time_s: tuple[float, ...]
    stage_costs: tuple[StageCost, ...]
    crossings: tuple[Crossing, ...]
    slots: tuple[Slot, ...]


class _Trip(NamedTuple):
    """A crossing, with the time of one of its ``copies`` in each direction."""

    value: int
    source: int | None
    target: int | None
    link: tuple[int, int]
    copies: int
    forward_s: float
    backward_s: float

    @property
    def time_s(self) -> float:
        return self.copies * (self.forward_s + self.backward_s)


def evaluate(problem: Problem, stages: Sequence[Stage]) -> Evaluation:
    """Predict the step time and the memory of ``stages``. Raises FxsplitError if they are not a valid placement."""
    stage_of = _stage_of_each_unit(problem, stages)
    costs = [_costs(problem, stage) for stage in stages]
    trips = list(_trips(problem, stages, stage_of))
    stage_costs = _stage_costs(problem, stages, costs, stage_of, trips)
    slots = timeline(stage_costs, problem.microbatches, "flush" if problem.training else "inference")
    serial_s = [sum(cost.serial_s for cost in each) for each in costs]
    stage_memory, memory = _memory(problem, stages, costs, trips)
    return Evaluation(
        step_time_s=sum(serial_s) + _with_copies_s(problem, trips, max((slot.end_s for slot in slots), default=0.0)),
        fits=all(held.peak_bytes <= at.capacity_bytes for held, at in zip(memory, problem.devices, strict=True)),
        memory=memory,
        stage_memory=stage_memory,
        stage_time_s=tuple(
            whole_s + problem.microbatches * (cost.forward_s + cost.backward_s)
            for whole_s, cost in zip(serial_s, stage_costs, strict=True)
        ),
        stage_costs=stage_costs,
        crossings=tuple(Crossing(trip.value, trip.source, trip.target, trip.time_s) for trip in trips),
        slots=slots,
    )


def _stage_of_each_unit(problem: Problem, stages: Sequence[Stage]) -> dict[int, int]:
    if sorted(unit for stage in stages for unit in stage.units) != list(range(len(problem.units))):
        raise FxsplitError(f"The stages must hold each of the model's {len(problem.units)} parts exactly once.")
    stage_of = {unit: index for index, stage in enumerate(stages) for unit in stage.units}
    for value in problem.values:
        for consumer in value.consumers:
            if value.producer is not None and stage_of[consumer] < stage_of[value.producer]:
                early, late = problem.units[consumer].name, problem.units[value.producer].name
                raise FxsplitError(f"{early!r} needs the result of {late!r}, which is in a later stage.")
    return stage_of


def _costs(problem: Problem, stage: Stage) -> list[Cost]:
    if not 0 <= stage.device < len(problem.devices):
        raise FxsplitError(f"A stage is on device {stage.device}, but there are {len(problem.devices)} devices.")
    costs = []
    for unit in (problem.units[index] for index in stage.units):
        if (cost := unit.costs[stage.device]) is None:
            raise FxsplitError(f"{unit.name!r} may not run on {problem.devices[stage.device].name}; check `pin`.")
        costs.append(cost)
    return costs


def _trips(problem: Problem, stages: Sequence[Stage], stage_of: dict[int, int]) -> Iterator[_Trip]:
    for index, value in enumerate(problem.values):
        source = None if value.producer is None else stage_of[value.producer]
        origin = problem.home if source is None else stages[source].device
        if origin is None or not value.size_bytes:
            continue
        first_user: dict[int, int | None] = {}
        for stage in sorted(stage_of[consumer] for consumer in value.consumers):
            first_user.setdefault(stages[stage].device, stage)
        if value.returned and problem.home is not None:
            first_user.setdefault(problem.home, None)
        first_user.pop(origin, None)
        copies = problem.microbatches if value.split else 1
        for device, target in first_user.items():
            there, back = problem.links[origin][device], problem.links[device][origin]
            back_s = back.time_s(value.size_bytes / copies) if problem.training and value.differentiable else 0.0
            yield _Trip(
                index, source, target, (origin, device), copies, there.time_s(value.size_bytes / copies), back_s
            )


def _stage_costs(
    problem: Problem, stages: Sequence[Stage], costs: list[list[Cost]], stage_of: dict[int, int], trips: list[_Trip]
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
    for trip in trips:
        value = problem.values[trip.value]
        if value.split and trip.target is not None:
            copies[trip.target] += 1 + bool(problem.training and value.differentiable)
            if trip.source is not None:
                need(trip.target, trip.source, trip.forward_s, trip.backward_s)
                # Later stages on that device use the copy that the first one received.
                for user in {stage_of[consumer] for consumer in value.consumers}:
                    if stages[user].device == stages[trip.target].device:
                        need(user, trip.target)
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


def _with_copies_s(problem: Problem, trips: list[_Trip], pipeline_s: float) -> float:
    """Add the copies that the timeline leaves out: whole-batch values, and the model's inputs and outputs."""
    exposed_s = 0.0
    hidden_s: dict[tuple[int, int], float] = defaultdict(float)
    for trip in trips:
        if not problem.values[trip.value].split or trip.source is None or trip.target is None:
            exposed_s += trip.time_s / trip.copies
            hidden_s[trip.link] += trip.time_s - trip.time_s / trip.copies
    return exposed_s + max([pipeline_s, *hidden_s.values()])


def _memory(
    problem: Problem, stages: Sequence[Stage], costs: list[list[Cost]], trips: list[_Trip]
) -> tuple[tuple[Memory, ...], tuple[Memory, ...]]:
    """What each stage holds, and each device."""
    received = [0] * len(stages)
    devices = [Memory() for _ in problem.devices]
    for trip in trips:
        size_bytes = problem.values[trip.value].size_bytes
        if trip.target is None:
            devices[trip.link[1]] += Memory(activations=size_bytes)
        else:
            received[trip.target] += size_bytes
    held = []
    for stage, each, size_bytes in zip(stages, costs, received, strict=True):
        recompute = stage.recompute and problem.training
        memory = _total([cost.recomputing if recompute else cost.memory for cost in each])
        if problem.training:
            memory = replace(memory, activations=memory.activations + size_bytes)
        else:
            memory = replace(memory, transient=memory.transient + size_bytes)
        held.append(memory)
        devices[stage.device] += memory
    return tuple(held), tuple(devices)


def _total(parts: list[Memory]) -> Memory:
    """As ``sum``, without making an object for each part."""
    sums = Memory(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))
    return replace(sums, transient=max((part.transient for part in parts), default=0))
