"""The geometry of the report's pictures: boxes in rows, placed in per cent of the width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

from fxsplit.report.alternatives import work_of_s
from fxsplit.report.module_names import ancestry
from fxsplit.report.quantities import duration, size
from fxsplit.report.summary import DeviceSummary
from fxsplit.solve import Solution, evaluate

MAX_DEPTH = 5

#: Narrower boxes, in per cent, would be under two pixels.
MIN_WIDTH = 0.2


@dataclass(frozen=True)
class Box:
    """``device`` picks the colour, and ``style`` is a CSS class."""

    row: int
    left: float
    width: float
    tooltip: str
    label: str = ""
    device: int | None = None
    style: str = ""


def model_map(solution: Solution) -> list[Box]:
    """The stages in the first row, and below them the module tree: each as wide as its share of the work."""
    problem = solution.problem
    stage_of = {unit: at for at, stage in enumerate(solution.stages) for unit in stage.units}
    order = sorted(stage_of)
    device_of = [solution.stages[stage_of[unit]].device for unit in order]
    work_s = [work_of_s(problem, unit) for unit in order]
    total_s = sum(work_s) or 1.0
    edges = [0.0, *accumulate(100 * each_s / total_s for each_s in work_s)]

    def box(row: int, units: list[int], name: str, label: str) -> Box:
        devices = list(dict.fromkeys(device_of[unit] for unit in units))
        tooltip = f"{name} on {', '.join(problem.devices[device].name for device in devices)}"
        left, right = edges[units[0]], edges[units[-1] + 1]
        return Box(row, left, right - left, tooltip, label, devices[0] if len(devices) == 1 else None)

    boxes = [box(0, list(units), f"Stage {at}", str(at)) for at, units in groupby(order, stage_of.__getitem__)]
    paths = [ancestry(unit.name) for unit in problem.units]
    for depth in range(MAX_DEPTH):
        level = [path[depth] if depth < len(path) else "" for path in paths]
        for path, units in groupby(order, level.__getitem__):
            if path:
                boxes.append(box(depth + 1, list(units), path, path.rpartition(".")[2]))
    return [box for box in boxes if box.width >= MIN_WIDTH]


def timeline(solution: Solution) -> list[Box]:
    """A row for each device in use, in the order of the devices, with a box for each task of the schedule."""
    evaluation = evaluate(solution.problem, solution.stages)
    rows = sorted({stage.device for stage in solution.stages})
    scale = 100 / (evaluation.step_time_s or 1.0)
    boxes = []
    for stage, part, backward, start_s, end_s in evaluation.slots:
        device, direction = solution.stages[stage].device, "backward" if backward else "forward"
        tooltip = f"Stage {stage}, micro-batch {part}, {direction}: {duration(end_s - start_s)}"
        width = scale * (end_s - start_s)
        boxes.append(Box(rows.index(device), scale * start_s, width, tooltip, str(part), device, direction))
    end_s = max((slot.end_s for slot in evaluation.slots), default=0.0)
    rest_s = evaluation.step_time_s - end_s
    if scale * rest_s >= MIN_WIDTH:
        tooltip = f"Work and copies on the whole batch, wherever in the step they fall: {duration(rest_s)}"
        boxes += [Box(row, scale * end_s, scale * rest_s, tooltip, style="whole") for row in range(len(rows))]
    return boxes


def memory_bars(devices: list[DeviceSummary]) -> Iterator[Box]:
    """A row for each device: its capacity, and over that what it holds by kind, all on one scale."""
    largest = max(max(device.capacity_bytes, sum(device.memory_bytes.values()), 1) for device in devices)
    for row, device in enumerate(devices):
        yield Box(
            row, 0, 100 * device.capacity_bytes / largest, f"Capacity: {size(device.capacity_bytes)}", style="free"
        )
        left = 0.0
        for kind, size_bytes in device.memory_bytes.items():
            yield Box(row, left, 100 * size_bytes / largest, f"{kind}: {size(size_bytes)}", style=kind)
            left += 100 * size_bytes / largest
