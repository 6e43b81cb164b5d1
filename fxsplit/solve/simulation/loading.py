"""When streamed weights are loaded, how long devices wait for them, and what the host holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cost_models.actions import Load, Slot
from cost_models.link import Link
from cost_models.memory import Memory
from cost_models.streaming import Use, timed_loads
from fxsplit.errors import FxsplitError
from fxsplit.solve.simulation.staged import Staged
from fxsplit.solve.statement import Problem, Streamable


@dataclass(frozen=True)
class Loading:
    """What streaming adds to a step.

    Attributes:
        loads: Those of the first micro-batch, each timed from the start of the action that it is for.
        host_bytes: What the streamed weights, their gradients and their optimizer's state need on the host.
        stored_bytes: The part of that which may stay in files.
    """

    loads: tuple[Slot, ...] = ()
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


def simulate_loads(staged: Staged) -> Loading:
    problem, streamed = staged.problem, {}
    for stage in staged.stages:
        for site in stage.streamed:
            if not ((weights := problem.sites[site].streamable) and problem.host and problem.host.links[stage.device]):
                name = problem.devices[stage.device].name
                raise FxsplitError(f"{problem.sites[site].name!r} cannot be streamed to {name}.")
            streamed[site] = weights
    reads = {site: [weights] for site, weights in streamed.items()}
    # A shared weight belongs to its first user, and is loaded again for each later one.
    for holder, *others in problem.ties:
        for other in others if holder in streamed else ():
            reads.setdefault(other, []).append(streamed[holder])
    return Loading(
        tuple(load for index in range(len(staged.stages)) if reads for load in _loads(staged, index, reads)),
        sum(each.host_bytes for each in streamed.values()),
        sum(each.stored_bytes for each in streamed.values()),
    )


def load_times_s(weights: Streamable, link: Link, *, recompute: bool) -> tuple[float, list[float]]:
    """The time on the link for forward, and for each load in backward. The last includes the gradient's way back."""
    load_s = link.time_s(weights.size_bytes)
    backward_s = [load_s] * (2 if recompute and weights.backward_loads else weights.backward_loads)
    if backward_s and weights.gradient_bytes:
        backward_s[-1] += link.time_s(weights.gradient_bytes)
    return load_s, backward_s


def _loads(staged: Staged, index: int, reads: Mapping[int, Sequence[Streamable]]) -> Iterator[Slot]:
    problem, stages, stage = staged.problem, staged.stages, staged.stages[index]
    if problem.host is None or (link := problem.host.links[stage.device]) is None:
        return
    forward: list[Use] = []
    backward: list[Use] = []
    for site, cost in staged.costs[index].items():
        times = [(at.size_bytes, *load_times_s(at, link, recompute=stage.recompute)) for at in reads.get(site, ())]
        forward += _uses(cost.forward_s, (index, 0, site, False), [(size, load_s) for size, load_s, _ in times])
        again = [(size, load_s) for size, _, each in times for load_s in each]
        backward += _uses(cost.backward_s + stage.recompute * cost.forward_s, (index, 0, site, True), again)[::-1]
    buffer_bytes = max(other.buffer_bytes for other in stages if other.device == stage.device)
    yield from timed_loads(forward, buffer_bytes, prefilled=index > 0)
    if problem.training:
        yield from timed_loads(reversed(backward), buffer_bytes, prefilled=index < len(stages) - 1)


def _uses(compute_s: float, load: tuple[int, int, int, bool], copies: Sequence[tuple[int, float]]) -> list[Use]:
    """A site's work, divided among its ``copies``, each of so many bytes and seconds."""
    return [Use(compute_s / len(copies), Load(*load), *copy) for copy in copies] or [Use(compute_s)]
