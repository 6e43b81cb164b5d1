"""Each device's memory over a schedule.

An allocator hands out and takes back memory as the host issues actions, whenever the device gets to run them. So
memory follows the schedule's order alone, and an error in its times changes nothing here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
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


class Occupancy(NamedTuple):
    """The most of each kind of memory that each stage holds, and what each device holds when it is fullest."""

    stages: tuple[Memory, ...]
    devices: tuple[Memory, ...]


def occupancy(
    schedule: Schedule,
    device_of: Sequence[int],
    held: Sequence[Memory],
    buffers: Iterable[Buffer],
    outside: Sequence[Memory],
) -> Occupancy:
    """Follow the buffers through the schedule.

    ``held`` is what each stage has all through the step, though its ``transient`` counts only while one of its actions
    runs. ``outside`` is what each device holds for no stage.
    """
    taken, freed = defaultdict(list), defaultdict(list)
    for buffer in buffers:
        taken[buffer.taken_by].append(buffer)
        freed[buffer.freed_by].append(buffer)
    events = {*taken, *freed}  # No other action can make a device fuller.
    # By (stage, pooled). A pool never shrinks, so only the other buffers come and go on a device.
    now_bytes, most_bytes = defaultdict[tuple[int, bool], float](float), defaultdict[tuple[int, bool], float](float)
    device_bytes, fullest = [0.0] * len(outside), [(0, 0)] * len(outside)

    def add(buffer: Buffer, size_bytes: float) -> None:
        owner = buffer.stage, buffer.pooled
        now_bytes[owner] += size_bytes
        most_bytes[owner] = max(most_bytes[owner], now_bytes[owner])
        device_bytes[device_of[buffer.stage]] += 0 if buffer.pooled else size_bytes

    for action in schedule.actions:
        if (event := (type(action), action.stage)) not in events:
            continue
        device = device_of[action.stage]
        for buffer in taken[event]:
            add(buffer, buffer.size_bytes)
        fullest[device] = max(fullest[device], (round(device_bytes[device]), held[action.stage].transient), key=sum)
        for buffer in freed[event]:
            if action.microbatch or not buffer.pooled:  # a pool gets back the previous micro-batch's buffer
                add(buffer, -buffer.size_bytes)

    stages = []
    devices = [own + Memory(activations=a, transient=t) for own, (a, t) in zip(outside, fullest, strict=True)]
    for index, memory in enumerate(held):
        memory += Memory(copies=round(most_bytes[index, True]))
        stages.append(memory + Memory(activations=round(most_bytes[index, False])))
        devices[device_of[index]] += replace(memory, transient=0)
    return Occupancy(tuple(stages), tuple(devices))
