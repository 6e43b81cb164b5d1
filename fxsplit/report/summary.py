"""The figures of a report. Their names are the keys of ``Report.to_dict()``, so they are public."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from cost_models.actions import ScheduleKind
from cost_models.memory import Memory
from fxsplit.plans import Findings, LastCall, Plan
from fxsplit.report.alternatives import Alternative, even_split, moved_cut
from fxsplit.report.module_names import outermost
from fxsplit.report.streaming_figures import OffloadSummary, summarize_offload
from fxsplit.solve import Axis, Evaluation, Solution, Traffic


@dataclass(frozen=True)
class StageSummary:
    """One stage. ``modules`` are the smallest parts that were placed, and ``blocks`` the fewest modules that hold them.

    ``streamed`` are those of ``modules`` whose weights stay on the host. ``device`` is the first of the ``devices``
    that run the stage together, and ``memory_bytes`` is what that one holds.
    """

    device: str
    devices: list[str]
    modules: list[str]
    blocks: list[str]
    streamed: list[str]
    time_s: float
    flops: int
    recompute: bool
    memory_bytes: dict[str, int]


@dataclass(frozen=True)
class DeviceSummary:
    """``alone_s`` is the step time of the whole model on this device; None if it would not fit.

    ``share`` is its part of the samples, rows or tokens of a sharded stage; None if it has none.
    """

    name: str
    estimated: bool
    used: bool
    share: float | None
    busy_s: float
    alone_s: float | None
    capacity_bytes: int
    memory_bytes: dict[str, int]


@dataclass(frozen=True)
class TensorSummary:
    """A tensor that a stage receives. ``from_stage`` is None for an input of the model."""

    label: str
    size_bytes: int
    from_stage: int | None


@dataclass(frozen=True)
class CutSummary:
    """The beginning of a stage. ``transfer_s`` is its time on the links in a step, gradients included."""

    stage: int
    module: str
    source: str
    tensors: list[TensorSummary]
    transfer_s: float
    earlier: Alternative | None
    later: Alternative | None


@dataclass(frozen=True)
class Bottleneck:
    """Whatever is busy for the longest in a step."""

    kind: Literal["device", "link", "host", "whole_batch"]
    name: str
    busy_s: float


@dataclass(frozen=True)
class Summary:
    """``bubble`` is the share of a step for which the devices in use are idle, on average.

    ``divided`` is what the micro-batches are parts of; None if there is only one.
    ``sharded`` is what the devices of a stage divide among themselves, and ``exchanges`` what they send for that.
    In generation the step is the prompt's, and ``tokens_per_s`` counts the later tokens of all sequences.
    """

    model: str
    changes: list[str]
    inputs: list[str]
    training: bool
    schedule: ScheduleKind
    objective: str
    mode: Literal["graph", "eager"]
    microbatches: int
    divided: Literal["samples", "tokens"] | None
    sharded: Axis | None
    step_time_s: float
    bubble: float
    gap: float
    timed_out: bool
    fits: bool
    samples_per_s: float | None
    tokens_per_s: float | None
    first_token_s: float | None
    largest_batch: int | None
    speedup_over_one_device: float | None
    speedup_over_even_split: float | None
    even_split: Alternative | None
    bottleneck: Bottleneck
    peak_bytes: dict[str, int]
    devices: list[DeviceSummary]
    stages: list[StageSummary]
    cuts: list[CutSummary]
    exchanges: list[Traffic]
    offload: OffloadSummary | None

    @property
    def best_alone(self) -> DeviceSummary | None:
        """The fastest of the devices that can hold the whole model."""
        return min((each for each in self.devices if each.alone_s), key=lambda each: each.alone_s or 0, default=None)

    def share(self, time_s: float) -> float:
        """``time_s`` as a share of the step."""
        return time_s / self.step_time_s if self.step_time_s else 0.0


def summarize(plan: Plan, evaluation: Evaluation, last_call: LastCall | None) -> Summary:
    solution, problem = plan.solution, plan.solution.problem
    call = last_call or LastCall(
        "eager" if plan.eager else "graph", problem.microbatches, along_tokens=plan.is_along_tokens, sharded=plan.axis
    )
    stages, devices = _stages(solution, evaluation), _devices(solution, evaluation)
    used = [device for device in devices if device.used]
    step_s, offload = evaluation.step_time_s, summarize_offload(solution, evaluation)
    alone_s = min(filter(None, solution.alone_s), default=None)
    even = even_split(problem, any(stage.recompute for stage in solution.stages))
    # Without findings, a batch of 1 may be one that cannot be divided.
    found = plan.findings or Findings(plan.batch_size if plan.batch_size > 1 else 0)
    tokens, tokens_s = (found.samples, found.next_token_s) if found.next_token_s else (found.tokens, step_s)
    return Summary(
        model=plan.model,
        changes=list(found.changes),
        inputs=list(plan.inputs),
        training=problem.training,
        schedule=problem.schedule,
        objective=plan.objective,
        mode=call.mode,
        microbatches=call.microbatches,
        divided=None if call.microbatches == 1 else "tokens" if call.along_tokens else "samples",
        sharded=call.sharded,
        step_time_s=step_s,
        bubble=max(0.0, 1 - sum(device.busy_s for device in used) / (len(used) * step_s)) if step_s else 0.0,
        gap=solution.gap,
        timed_out=solution.timed_out,
        fits=evaluation.fits,
        samples_per_s=found.samples / step_s if found.samples and step_s and not found.next_token_s else None,
        tokens_per_s=tokens / tokens_s if tokens and tokens_s else None,
        first_token_s=step_s if found.next_token_s else None,
        largest_batch=found.largest_batch,
        speedup_over_one_device=alone_s / step_s if alone_s and step_s else None,
        speedup_over_even_split=even.step_time_s / step_s if even and even.fits and step_s else None,
        even_split=even,
        bottleneck=_bottleneck(solution, evaluation, used, offload),
        peak_bytes={device.name: sum(device.memory_bytes.values()) for device in used},
        devices=devices,
        stages=stages,
        cuts=[_cut(solution, evaluation, at, stages[at].blocks[0]) for at in range(1, len(stages))],
        exchanges=_exchanges(solution),
        offload=offload,
    )


def _by_kind(memory: Memory) -> dict[str, int]:
    """Parts that add up to the peak: ``temporary`` is what ops, copies or the optimizer need on top of the rest."""
    kinds = {kind: getattr(memory, kind) for kind in ("weights", "gradients", "optimizer", "activations", "cache")}
    return kinds | {"temporary": memory.peak_bytes - sum(kinds.values())}


def _stages(solution: Solution, evaluation: Evaluation) -> list[StageSummary]:
    problem = solution.problem
    names = [[problem.sites[site].name for site in stage.sites] for stage in solution.stages]
    return [
        StageSummary(
            device=problem.devices[stage.device].name,
            devices=[problem.devices[each].name for each in problem.group_of(stage.device).devices],
            modules=names[at],
            blocks=blocks,
            streamed=[problem.sites[site].name for site in stage.streamed],
            time_s=evaluation.stage_time_s[at],
            flops=sum(problem.sites[site].flops for site in stage.sites),
            recompute=stage.recompute,
            memory_bytes=_by_kind(evaluation.stage_memory[at]),
        )
        for at, (stage, blocks) in enumerate(zip(solution.stages, outermost(names), strict=True))
    ]


def _devices(solution: Solution, evaluation: Evaluation) -> list[DeviceSummary]:
    problem, busy_s, shares = solution.problem, defaultdict[int, float](float), {}
    for stage, time_s in zip(solution.stages, evaluation.stage_time_s, strict=True):
        if (group := problem.group_of(stage.device)) not in problem.groups:
            busy_s[stage.device] += time_s
            continue
        costs = list(filter(None, (problem.sites[site].costs[stage.device] for site in stage.sites)))
        for member, device in enumerate(group.devices):
            busy_s[device] += problem.microbatches * sum(cost.members[member].forward_s for cost in costs)
            shares[device] = group.shares[member] / sum(group.shares) if group.axis else None
    for slot in evaluation.schedule.slots:
        busy_s[solution.stages[slot.action.stage].device] -= slot.wait_s
    return [
        DeviceSummary(
            name=device.name,
            estimated=device.estimated,
            used=at in busy_s,
            share=shares.get(at),
            busy_s=busy_s.get(at, 0.0),
            alone_s=solution.alone_s[at] if solution.alone_s else None,
            capacity_bytes=device.capacity_bytes,
            memory_bytes=_by_kind(evaluation.memory[at]),
        )
        for at, device in enumerate(solution.problem.devices)
    ]


def _exchanges(solution: Solution) -> list[Traffic]:
    """A group's figures are for the whole model, of which it runs its stages' part."""
    problem, counts, sizes = solution.problem, Counter[str](), Counter[str]()
    for stage in solution.stages:
        part = len(stage.sites) / len(problem.sites)
        for each in problem.group_of(stage.device).traffic:
            counts[each.kind] += round(part * each.count)
            sizes[each.kind] += round(part * each.size_bytes)
    return [Traffic(kind, counts[kind], size_bytes) for kind, size_bytes in sizes.most_common()]


def _cut(solution: Solution, evaluation: Evaluation, stage: int, module: str) -> CutSummary:
    problem = solution.problem
    arriving = [(problem.values[each.value], each) for each in evaluation.crossings if each.target == stage]
    return CutSummary(
        stage=stage,
        module=module,
        source=problem.sites[solution.stages[stage].sites[0]].source,
        tensors=[TensorSummary(value.label, value.size_bytes, crossing.source) for value, crossing in arriving],
        transfer_s=sum(crossing.time_s for _, crossing in arriving),
        earlier=moved_cut(problem, solution.stages, stage, later=False),
        later=moved_cut(problem, solution.stages, stage, later=True),
    )


def _bottleneck(
    solution: Solution, evaluation: Evaluation, used: list[DeviceSummary], offload: OffloadSummary | None
) -> Bottleneck:
    problem, names = solution.problem, [device.name for device in solution.problem.devices]
    link_s: dict[str, float] = defaultdict(float)
    for crossing in evaluation.crossings:
        if crossing.origin is not None:
            link_s[f"{names[crossing.origin]} to {names[crossing.device]}"] += crossing.time_s
    for each in offload.devices if offload else ():
        link_s[f"the host to {each.device}"] += each.copy_s
    candidates = [
        *(Bottleneck("device", device.name, device.busy_s) for device in used),
        *(Bottleneck("link", name, busy_s) for name, busy_s in link_s.items()),
        Bottleneck("host", "Python", problem.microbatches * sum(cost.host_s for cost in evaluation.stage_costs)),
    ]
    if len(solution.stages) > 1 and len(used) > 1:
        in_turn_s = evaluation.serial_s if problem.microbatches > 1 else evaluation.stage_time_s
        candidates.append(Bottleneck("whole_batch", "the whole batch", sum(in_turn_s)))
    return max(candidates, key=lambda candidate: candidate.busy_s)
