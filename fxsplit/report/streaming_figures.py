"""The figures of a plan that streams weights from the host. Their names are keys of ``Report.to_dict()``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cost_models.actions import Load
from fxsplit.report.quantities import duration, size
from fxsplit.solve import Evaluation, Solution

HEADERS = ("Weights of", "Resident", "Streamed", "Buffer", "Copying", "Waiting", "Hidden")


@dataclass(frozen=True)
class StreamSummary:
    """The weights of one device. In a step, its link carries them for ``copy_s``, and it waits for ``wait_s``."""

    device: str
    resident_bytes: int
    streamed_bytes: int
    buffer_bytes: int
    copy_s: float
    wait_s: float


@dataclass(frozen=True)
class OffloadSummary:
    """The streamed weights of a plan.

    Attributes:
        hidden: The share of the copying during which the devices compute.
        host_bytes: What the host holds of the streamed weights, their gradients and their optimizer's state.
        file_bytes: The weights that stay in their files instead.
    """

    hidden: float
    host_bytes: int
    file_bytes: int
    devices: list[StreamSummary]


def summarize_offload(solution: Solution, evaluation: Evaluation) -> OffloadSummary | None:
    problem, loading = solution.problem, evaluation.loading
    if not loading.loads:
        return None
    devices = [_device(solution, evaluation, at) for at in sorted({stage.device for stage in solution.stages})]
    file_bytes = max(loading.stored_bytes - max(loading.host_spare_bytes(problem, evaluation.memory), 0), 0)
    hidden = _hidden(sum(each.copy_s for each in devices), sum(each.wait_s for each in devices))
    return OffloadSummary(hidden, loading.host_bytes - file_bytes, file_bytes, devices)


def rows(offload: OffloadSummary) -> Iterator[tuple[str, ...]]:
    """The table under ``HEADERS``."""
    for each in offload.devices:
        sizes = map(size, (each.resident_bytes, each.streamed_bytes, each.buffer_bytes))
        hidden = f"{_hidden(each.copy_s, each.wait_s):.0%}" if each.copy_s else "-"
        yield each.device, *sizes, duration(each.copy_s), duration(each.wait_s), hidden


def host_share(offload: OffloadSummary) -> str:
    words = f"The host holds {size(offload.host_bytes)}."
    if not offload.file_bytes:
        return words
    return f"{words} {size(offload.file_bytes)} more stays in its files. The time to read those is not counted."


def _device(solution: Solution, evaluation: Evaluation, device: int) -> StreamSummary:
    problem, stages = solution.problem, [stage for stage in solution.stages if stage.device == device]
    streamed = (problem.sites[site].streamable for stage in stages for site in stage.streamed)
    slots = (slot for slot in evaluation.schedule.slots if solution.stages[slot.action.stage].device == device)
    loads = [slot for slot in slots if isinstance(slot.action, Load)]
    return StreamSummary(
        device=problem.devices[device].name,
        resident_bytes=evaluation.memory[device].weights,
        streamed_bytes=sum(each.size_bytes for each in streamed if each),
        buffer_bytes=max(stage.buffer_bytes for stage in stages),
        copy_s=sum(load.time_s for load in loads),
        wait_s=sum(load.wait_s for load in loads),
    )


def _hidden(copy_s: float, wait_s: float) -> float:
    return max(1 - wait_s / copy_s, 0.0) if copy_s else 1.0
