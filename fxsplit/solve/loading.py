"""What streaming does to a placement's costs: memory that moves to the host, and the time that devices wait for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cost_models.link import Link
from cost_models.memory import Memory
from cost_models.streaming import Use, waits
from fxsplit.errors import FxsplitError
from fxsplit.solve.problem import Cost, Problem, Stage, Streamable


class PlannedLoad(NamedTuple):
    """One load of a site's weights. ``end_s`` counts from the start of the stage's forward or backward action."""

    stage: int
    site: int
    is_backward: bool
    time_s: float
    end_s: float
    wait_s: float


@dataclass(frozen=True)
class Loading:
    """
    Attributes:
        loads: Those of one micro-batch.
        host_bytes: What the streamed weights, their gradients and their optimizer's state need on the host.
        stored_bytes: The part of that which may stay in files.
    """

    loads: tuple[PlannedLoad, ...] = ()
    host_bytes: int = 0
    stored_bytes: int = 0

    @property
    def wait_s(self) -> float:
        return sum(load.wait_s for load in self.loads)

    def host_spare_bytes(self, problem: Problem, memory: Sequence[Memory]) -> int:
        """What the host has left if all that may stay in files does. ``memory`` is that of the devices."""
        if problem.host is None or not self.loads:
            return 0
        workers_bytes = sum(memory[device].peak_bytes for device in problem.host.workers)
        return problem.host.capacity_bytes - workers_bytes - self.host_bytes + self.stored_bytes


def with_loads(problem: Problem, stages: Sequence[Stage], costs: list[list[Cost]]) -> tuple[list[list[Cost]], Loading]:
    """``costs`` are those of each stage's sites with all weights resident. Returns what they are with streaming."""
    streamed = {site: _streamable(problem, stage, site) for stage in stages for site in stage.streamed}
    if not streamed:
        return costs, Loading()
    assert problem.host is not None
    reads = {site: [site] for site in streamed}
    # A shared weight belongs to its first user, and is loaded again for each later one.
    for holder, *others in problem.ties:
        for other in others if holder in streamed else ():
            reads.setdefault(other, []).append(holder)
    by_site = {site: [streamed[holder] for holder in holders] for site, holders in reads.items()}
    loads: list[PlannedLoad] = []
    changed, unreserved = [], dict(_reserved_bytes(problem, stages))
    for index, (stage, each) in enumerate(zip(stages, costs, strict=True)):
        own = dict(zip(stage.sites, each, strict=True))
        for site in stage.streamed:
            own[site] = without(own[site], streamed[site].freed)
            reserved = Memory(copies=unreserved.pop(stage.device, 0))
            own[site] = replace(
                own[site], memory=own[site].memory + reserved, recomputing=own[site].recomputing + reserved
            )
        for load in list(_loads(problem, stages, index, own, by_site)):
            cost, loads = own[load.site], [*loads, load]
            waited = "backward_s" if load.is_backward else "forward_s"
            own[load.site] = replace(
                cost, host_s=cost.host_s + problem.host.load_s, **{waited: getattr(cost, waited) + load.wait_s}
            )
            # ``evaluate`` adds a recomputing stage's forward time to its backward, and so this wait.
            if stage.recompute and not load.is_backward:
                own[load.site] = replace(own[load.site], backward_s=cost.backward_s - load.wait_s)
        changed.append(list(own.values()))
    host_bytes, stored_bytes = (sum(getattr(each, kind) for each in streamed.values()) for kind in _ON_HOST)
    return changed, Loading(tuple(loads), host_bytes, stored_bytes)


_ON_HOST = ("host_bytes", "stored_bytes")


def without(cost: Cost, freed: Memory) -> Cost:
    """A site's cost once ``freed`` has left its device. Autocast's copies are then made for one op at a time."""
    memory = cost.memory - freed
    memory = replace(
        memory, undivided=max(memory.undivided - freed.activations, 0), transient=memory.transient + freed.activations
    )
    return replace(cost, memory=memory, recomputing=cost.recomputing - replace(freed, activations=0))


def load_times_s(weights: Streamable, link: Link, *, recompute: bool) -> tuple[float, list[float]]:
    """The time on the link for forward, and for each load in backward. The last includes the gradient's way back."""
    load_s = link.time_s(weights.size_bytes)
    backward_s = [load_s] * (2 if recompute and weights.backward_loads else weights.backward_loads)
    if backward_s and weights.gradient_bytes:
        backward_s[-1] += link.time_s(weights.gradient_bytes)
    return load_s, backward_s


def _streamable(problem: Problem, stage: Stage, site: int) -> Streamable:
    weights = problem.sites[site].streamable
    if weights is None or problem.host is None or problem.host.links[stage.device] is None:
        raise FxsplitError(f"{problem.sites[site].name!r} cannot be streamed to {problem.devices[stage.device].name}.")
    return weights


def _reserved_bytes(problem: Problem, stages: Sequence[Stage]) -> Counter[int]:
    """For each device: its buffer, and one gradient that is on its way to the host."""
    buffers, gradients = Counter[int](), Counter[int]()
    for stage in stages:
        for weights in (_streamable(problem, stage, site) for site in stage.streamed):
            buffers[stage.device] = max(buffers[stage.device], stage.buffer_bytes, weights.size_bytes)
            gradients[stage.device] = max(gradients[stage.device], weights.gradient_bytes)
    return buffers + gradients


def _loads(
    problem: Problem,
    stages: Sequence[Stage],
    index: int,
    costs: Mapping[int, Cost],
    reads: Mapping[int, Sequence[Streamable]],
) -> Iterator[PlannedLoad]:
    stage = stages[index]
    if problem.host is None or (link := problem.host.links[stage.device]) is None:
        return
    forward: list[tuple[int, Use]] = []
    backward: list[tuple[int, Use]] = []
    for site, cost in costs.items():
        times = [
            (each.size_bytes, *load_times_s(each, link, recompute=stage.recompute)) for each in reads.get(site, ())
        ]
        forward += _uses(site, cost.forward_s, [(size_bytes, load_s) for size_bytes, load_s, _ in times])
        again = [(size_bytes, load_s) for size_bytes, _, each in times for load_s in each]
        backward += _uses(site, cost.backward_s + stage.recompute * cost.forward_s, again)[::-1]
    buffer_bytes = max(other.buffer_bytes for other in stages if other.device == stage.device)
    passes = [(forward, index > 0), (backward[::-1], index < len(stages) - 1)][: 1 + problem.training]
    for is_backward, (uses, prefilled) in enumerate(passes):
        waited = waits((use for _, use in uses), buffer_bytes, prefilled=prefilled)
        for (site, use), (end_s, wait_s) in zip(uses, waited, strict=True):
            if use.size_bytes:
                yield PlannedLoad(index, site, bool(is_backward), use.load_s, end_s, wait_s)


def _uses(site: int, compute_s: float, loads: Sequence[tuple[int, float]]) -> list[tuple[int, Use]]:
    return [(site, Use(compute_s / len(loads), *load)) for load in loads] or [(site, Use(compute_s))]
