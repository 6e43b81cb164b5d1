"""A problem with its stages: what each site costs where it is, and the values that are copied between devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxsplit.errors import FxsplitError
from fxsplit.solve.statement import Cost, Problem, Stage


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


class Staged:
    """Raises FxsplitError if ``stages`` are not a valid placement.

    Attributes:
        stage_of: Each site's stage.
        costs: For each stage, the cost of each of its sites on its device, in running order.
    """

    def __init__(self, problem: Problem, stages: Sequence[Stage]) -> None:
        self.problem, self.stages = problem, stages
        self.stage_of = _stage_of_each_site(problem, stages)
        self.costs = [{site: _cost(problem, site, stage.device) for site in stage.sites} for stage in stages]
        self.crossings = tuple(_crossings(problem, stages, self.stage_of))


def _stage_of_each_site(problem: Problem, stages: Sequence[Stage]) -> dict[int, int]:
    placings = Counter(site for stage in stages for site in stage.sites)
    for index, site in enumerate(problem.sites):
        if placings[index] != 1:
            raise FxsplitError(f"{site.name!r} is in {placings[index]} stages, not in one.")
    stage_of = {site: index for index, stage in enumerate(stages) for site in stage.sites}
    for value in problem.values:
        for consumer in value.consumers:
            if value.producer is not None and stage_of[consumer] < stage_of[value.producer]:
                early, late = problem.sites[consumer].name, problem.sites[value.producer].name
                raise FxsplitError(f"{early!r} needs the result of {late!r}, which is in a later stage.")
    return stage_of


def _cost(problem: Problem, site: int, device: int) -> Cost:
    if not 0 <= device < len(problem.devices):
        raise FxsplitError(f"A stage is on device {device}, but there are {len(problem.devices)} devices.")
    if (cost := problem.sites[site].costs[device]) is None:
        raise FxsplitError(f"{problem.sites[site].name!r} may not run on {problem.devices[device].name}; check `pin`.")
    return cost


def _crossings(problem: Problem, stages: Sequence[Stage], stage_of: dict[int, int]) -> Iterator[Crossing]:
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
