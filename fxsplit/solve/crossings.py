"""The values that pass from one stage to another, and the copies between devices that they need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fxsplit.solve.problem import Problem, Stage


class Crossing(NamedTuple):
    """A value's one trip to another device.

    Attributes:
        source: The stage that makes it; None for an input of the model.
        readers: The stages on ``device`` that use it, in order. There are none if it only returns to the caller.
        origin: The device that it leaves; None for an input that starts on none of the devices.
        copies: One for each micro-batch, or one in all.
        forward_s: The time of one copy.
        backward_s: The time of its gradient's way back.
    """

    value: int
    source: int | None
    readers: tuple[int, ...]
    origin: int | None
    device: int
    copies: int
    forward_s: float
    backward_s: float

    @property
    def target(self) -> int | None:
        """The stage that receives it."""
        return self.readers[0] if self.readers else None

    @property
    def time_s(self) -> float:
        """Its time on the links in a step."""
        return self.copies * (self.forward_s + self.backward_s)


def find_crossings(problem: Problem, stages: Sequence[Stage], stage_of: Mapping[int, int]) -> Iterator[Crossing]:
    for index, value in enumerate(problem.values):
        source = None if value.producer is None else stage_of[value.producer]
        origin = problem.home if source is None else stages[source].device
        readers: dict[int, list[int]] = {}
        for stage in sorted({stage_of[consumer] for consumer in value.consumers}):
            readers.setdefault(stages[stage].device, []).append(stage)
        if value.returned and problem.home is not None:
            readers.setdefault(problem.home, [])
        copies = problem.microbatches if value.split else 1
        for device in readers if value.size_bytes else ():
            if device == origin:
                continue
            forward_s = backward_s = 0.0
            if origin is not None:
                forward_s = problem.links[origin][device].time_s(value.size_bytes / copies)
                if problem.training and value.differentiable:
                    backward_s = problem.links[device][origin].time_s(value.size_bytes / copies)
            yield Crossing(index, source, tuple(readers[device]), origin, device, copies, forward_s, backward_s)
