"""Orders the actions of a step, by simulating the host, the devices and the links.

Four stages on two devices and three micro-batches, forward; ``b1`` is stage b on micro-batch 1::

    device 0   a0 a1 a2 c0.... c1.... c2....
    device 1      b0.... b1.... b2.... d0 d1 d2

One Python thread issues the actions. Each device runs its own in that order, and each direction of a
link carries one copy at a time, in the order of the ``Send`` actions.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cost_models.actions import Action, Backward, Forward, Schedule, ScheduleKind, Send, Slot, WeightGradients

#: Makes an action. The planner simulates thousands of schedules, and looking one up is faster than making it.
_action: Callable[..., Any] = functools.lru_cache(maxsize=1 << 14)(operator.call)


class Transfer(NamedTuple):
    """What a stage needs from an earlier one for each micro-batch, and the gradients' way back."""

    source: int
    forward_s: float = 0.0
    backward_s: float = 0.0


@dataclass(frozen=True)
class StageCost:
    """One stage's times for one micro-batch.

    ``host_s`` is what the one Python thread spends issuing its forward and its backward. It is
    divided between them as their device time is. ``put_off_s`` is the part of ``backward_s``
    that is an action of its own, after the inputs' gradients have been sent.
    """

    device: int
    forward_s: float
    backward_s: float
    host_s: float = 0.0
    receives: tuple[Transfer, ...] = ()
    put_off_s: float = 0.0

    def reading(self, sources: Iterable[int]) -> StageCost:
        """The same times for a stage that reads from ``sources``. A copy that was not foreseen takes no time."""
        known = {transfer.source: transfer for transfer in self.receives}
        return replace(self, receives=tuple(known.get(source, Transfer(source)) for source in sources))

    def scaled(self, work: float, size: float) -> StageCost:
        """The times for a micro-batch of ``work`` times the device time, whose tensors are ``size`` times as large."""
        receives = tuple(Transfer(source, size * there_s, size * back_s) for source, there_s, back_s in self.receives)
        return replace(self, forward_s=work * self.forward_s, backward_s=work * self.backward_s, receives=receives)


def make_schedule(stages: Sequence[StageCost], microbatches: int, kind: ScheduleKind, spare: bool = True) -> Schedule:
    """The schedule of one step. Equal arguments give equal schedules.

    With ``spare``, a stage under ``"1f1b"`` may keep one more micro-batch, to work on while its copies are under way.
    """
    if kind == "1f1b":
        return Schedule(tuple(_one_forward_one_backward(stages, microbatches, spare).slots))
    first = _fastest_pass(_forward_jobs(stages, alone=kind == "inference"), microbatches, 0.0, 0.0)
    if kind == "inference":
        return Schedule(tuple(first.slots))
    second = _fastest_pass(_backward_jobs(stages), microbatches, first.end_s, first.host_s)
    return Schedule((*first.slots, *second.slots))


def most_in_flight(devices: int) -> int:
    """The most micro-batches whose activations any stage keeps under ``"1f1b"``."""
    return 2 * devices


def _in_flight(stages: Sequence[StageCost], spare: bool) -> list[int]:
    """How many micro-batches each stage may keep: one, and one for each stage on the longest path after it."""
    depth = [0] * len(stages)
    for index in reversed(range(len(stages))):
        for source, _, _ in stages[index].receives:
            depth[source] = max(depth[source], depth[index] + 1)
    spare = spare and any(transfer.forward_s for stage in stages for transfer in stage.receives)
    most = most_in_flight(len({stage.device for stage in stages}))
    return [min(after + 1 + spare, most) if after else 1 for after in depth]


@dataclass(frozen=True)
class _Job:
    """One kind of action of one stage. It ``feeds`` later jobs, each by a copy of so many seconds.

    The last ``put_off_s`` of ``time_s`` are for the weights' gradients, and the copies start before them.
    """

    stage: int
    action: type[Action]
    device: int
    time_s: float
    host_s: float
    feeds: list[tuple[int, float]] = field(default_factory=list)
    put_off_s: float = 0.0


def _forward_host_s(stage: StageCost) -> float:
    both_s = stage.forward_s + stage.backward_s
    return stage.host_s * (stage.forward_s / both_s if both_s else 0.5)


def _forward_jobs(stages: Sequence[StageCost], alone: bool = False) -> list[_Job]:
    jobs = [
        _Job(index, Forward, stage.device, stage.forward_s, stage.host_s if alone else _forward_host_s(stage))
        for index, stage in enumerate(stages)
    ]
    for index, stage in enumerate(stages):
        for source, forward_s, _ in stage.receives:
            jobs[source].feeds.append((index, forward_s))
    return jobs


def _backward_jobs(stages: Sequence[StageCost], offset: int = 0) -> list[_Job]:
    """From the last stage to the first, for a list in which they begin at ``offset``."""
    jobs, last = [], offset + len(stages) - 1
    for index, stage in reversed(list(enumerate(stages))):
        feeds = [(last - source, backward_s) for source, _, backward_s in stage.receives]
        host_s = stage.host_s - _forward_host_s(stage)
        jobs.append(_Job(index, Backward, stage.device, stage.backward_s, host_s, feeds, stage.put_off_s))
    return jobs


class _Run:
    """Devices, links and the host, as actions are issued. Each job takes its micro-batches in order."""

    def __init__(self, jobs: list[_Job], microbatches: int, begin_s: float = 0.0, host_s: float = 0.0) -> None:
        self.jobs, self.microbatches, self.host_s = jobs, microbatches, host_s
        self.slots: list[Slot] = []
        self.issued = [0] * len(jobs)
        self.ready_s = [[begin_s] * microbatches for _ in jobs]
        self.missing = [[0] * microbatches + [1] for _ in jobs]  # the micro-batch after the last never comes
        for job in jobs:
            for target, _ in job.feeds:
                self.missing[target] = [count + 1 for count in self.missing[target]]
        self.device_s = {job.device: begin_s for job in jobs}
        self.link_s: dict[tuple[int, int], float] = {}

    def issue(self, index: int) -> float:
        """Book the actions of a job's next micro-batch, and return when the first one starts."""
        job, part = self.jobs[index], self.issued[index]
        self.issued[index] += 1
        later = job.put_off_s and job.put_off_s / job.time_s
        start_s, end_s = self._compute(job.action, job, part, 1 - later, self.ready_s[index][part])
        self._send(job, part, end_s)
        if later:
            self._compute(WeightGradients, job, part, later, end_s)
        return start_s

    def _compute(self, kind: type[Action], job: _Job, part: int, share: float, ready_s: float) -> tuple[float, float]:
        """Book an action that is a ``share`` of ``job`` on its device, and return when it starts and ends."""
        start_s = max(ready_s, self.device_s[job.device], self.host_s)
        self.host_s += share * job.host_s
        self.device_s[job.device] = end_s = max(start_s + share * job.time_s, self.host_s)
        self.slots.append(Slot(_action(kind, job.stage, part), start_s, end_s))
        return start_s, end_s

    def _send(self, job: _Job, part: int, ready_s: float) -> None:
        """Book the copies to the jobs that ``job`` feeds. One ``Send`` spans them all."""
        start_s, end_s = math.inf, ready_s
        for target, copy_s in job.feeds:
            arrival_s = ready_s
            if copy_s:
                link = (job.device, self.jobs[target].device)
                leaving_s = max(ready_s, self.link_s.get(link, 0.0))
                self.link_s[link] = arrival_s = leaving_s + copy_s
                start_s, end_s = min(start_s, leaving_s), max(end_s, arrival_s)
            self.ready_s[target][part] = max(self.ready_s[target][part], arrival_s)
            self.missing[target][part] -= 1
        send = _action(Send, job.stage, part, job.action.is_backward)
        self.slots.append(Slot(send, min(start_s, end_s), end_s))

    @property
    def end_s(self) -> float:
        return max(self.device_s.values())

    def earliest_first(self, priority: Sequence[int], ahead: Sequence[int] = ()) -> _Run:
        """Always issue the action that can start soonest.

        Forward job j leads its stage's backward job, the j-th from the end, by at most ``ahead[j]`` micro-batches.
        """
        jobs, issued, missing, ready_s, device_s = self.jobs, self.issued, self.missing, self.ready_s, self.device_s
        for _ in range(len(jobs) * self.microbatches):
            chosen, soonest_s = -1, float("inf")
            for index in priority:
                part = issued[index]
                if missing[index][part] or (index < len(ahead) and part - issued[~index] >= ahead[index]):
                    continue
                start_s = max(ready_s[index][part], device_s[jobs[index].device], self.host_s)
                if start_s < soonest_s or chosen < 0:
                    chosen, soonest_s = index, start_s
            self.issue(chosen)
        return self


def _fastest_pass(jobs: list[_Job], microbatches: int, begin_s: float, host_s: float) -> _Run:
    """The better of two orders: never leave a device idle, or let it finish one stage before its next.

    The planner's formula describes the second. The first usually beats it, but can delay an urgent action.
    """
    eager = _Run(jobs, microbatches, begin_s, host_s).earliest_first(range(len(jobs)))
    if len({job.device for job in jobs}) == len(jobs):
        return eager
    plain = _Run([replace(job, host_s=0.0, put_off_s=0.0) for job in jobs], microbatches)
    starts_s = [(plain.issue(index), index) for index in range(len(jobs)) for _ in range(microbatches)]
    looped = _Run(jobs, microbatches, begin_s, host_s)
    for _, index in sorted(starts_s):
        looped.issue(index)
    return looped if looped.end_s < eager.end_s else eager


def _one_forward_one_backward(stages: Sequence[StageCost], microbatches: int, spare: bool) -> _Run:
    forward, count = _forward_jobs(stages), len(stages)
    # The loss may read any stage that feeds no other, so all of those end before any turns round.
    ends = [job for job in forward if not job.feeds]
    for job in ends:
        job.feeds.extend((2 * count - 1 - end.stage, 0.0) for end in ends)
    run = _Run(forward + _backward_jobs(stages, offset=count), microbatches)
    return run.earliest_first(range(2 * count - 1, -1, -1), ahead=_in_flight(stages, spare))
