"""Each device's memory over a schedule.

An allocator hands out and takes back memory as the host issues actions, whenever the device gets to run them. So
memory follows the schedule's order alone, and an error in its times changes nothing here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cost_models.actions import Action, Schedule
from cost_models.memory import Memory

#: A kind of action, and the stage that does it.
Event = tuple[type[Action], int]


class Buffer(NamedTuple):
    """Memory that a stage holds for each micro-batch, from the start of one action to the end of another.

    A ``pooled`` buffer receives a copy on a side stream. That stream keeps the most memory that it has ever used, and
    reuses a buffer only once the device has finished reading it, which is taken to be one micro-batch later.
    """

    stage: int
    size_bytes: float
    taken_by: Event
    freed_by: Event
    pooled: bool = False


class StageMemory(NamedTuple):
    """What a stage has all through the step. ``memory.transient`` counts only while one of its actions runs."""

    device: int
    memory: Memory


class Sample(NamedTuple):
    """The most that a device holds during the action that it starts at ``time_s``."""

    time_s: float
    size_bytes: int


@dataclass(frozen=True)
class Occupancy:
    """The memory of one step.

    Attributes:
        stages: The most of each kind that each stage holds.
        devices: What each device holds when it is fullest.
        over_time: For each device, one sample for each of its actions. The optimizer's update comes after them.
    """

    stages: tuple[Memory, ...]
    devices: tuple[Memory, ...]
    over_time: tuple[tuple[Sample, ...], ...]


def occupancy(
    schedule: Schedule, stages: Sequence[StageMemory], buffers: Iterable[Buffer], outside: Sequence[Memory]
) -> Occupancy:
    """Follow the buffers through the schedule. ``outside`` is what each device holds for no stage."""
    ledger = _Ledger([stage.device for stage in stages], buffers, len(outside))
    moments: list[list[_Moment]] = [[] for _ in outside]
    for action, start_s, _ in schedule.slots:
        device, memory = stages[action.stage]
        ledger.begin(action)
        moments[device].append(_Moment(start_s, round(ledger.device_bytes[device]), memory.transient))
        ledger.end(action)

    by_stage, lasting = [], list(outside)
    for index, (device, memory) in enumerate(stages):
        memory += Memory(copies=round(ledger.most_bytes[index, True]))
        by_stage.append(memory + Memory(activations=round(ledger.most_bytes[index, False])))
        lasting[device] += replace(memory, transient=0)
    devices, over_time = [], []
    for memory, own in zip(lasting, moments, strict=True):
        fullest = max(own, key=lambda moment: moment.buffers + moment.transient, default=_Moment(0.0, 0, 0))
        devices.append(memory + Memory(activations=fullest.buffers, transient=fullest.transient))
        base_bytes = memory.lasting_bytes + memory.activations
        over_time.append(tuple(Sample(time_s, base_bytes + held + transient) for time_s, held, transient in own))
    return Occupancy(tuple(by_stage), tuple(devices), tuple(over_time))


class _Moment(NamedTuple):
    time_s: float
    buffers: int
    transient: int


class _Ledger:
    """The bytes in buffers: now on each device, without the pools, and at most for each (stage, pooled)."""

    def __init__(self, device_of: Sequence[int], buffers: Iterable[Buffer], devices: int) -> None:
        self.device_bytes = [0.0] * devices
        self.most_bytes: dict[tuple[int, bool], float] = defaultdict(float)
        self._device_of = device_of
        self._held_bytes: dict[tuple[int, bool], float] = defaultdict(float)
        self._taken: dict[Event, list[Buffer]] = defaultdict(list)
        self._freed: dict[Event, list[Buffer]] = defaultdict(list)
        for buffer in buffers:
            self._taken[buffer.taken_by].append(buffer)
            self._freed[buffer.freed_by].append(buffer)

    def begin(self, action: Action) -> None:
        for buffer in self._taken[type(action), action.stage]:
            self._add(buffer, buffer.size_bytes)

    def end(self, action: Action) -> None:
        for buffer in self._freed[type(action), action.stage]:
            if action.microbatch or not buffer.pooled:  # a pool gets back the previous micro-batch's buffer
                self._add(buffer, -buffer.size_bytes)

    def _add(self, buffer: Buffer, size_bytes: float) -> None:
        owner = buffer.stage, buffer.pooled
        self._held_bytes[owner] = held_bytes = self._held_bytes[owner] + size_bytes
        self.most_bytes[owner] = max(self.most_bytes[owner], held_bytes)
        if not buffer.pooled:
            self.device_bytes[self._device_of[buffer.stage]] += size_bytes
