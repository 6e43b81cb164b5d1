"""The geometry of the report's pictures: boxes in rows, placed in per cent of the width."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

from cost_models.actions import Backward, Forward
from fxsplit.report.alternatives import work_of_s
from fxsplit.report.module_names import ancestry
from fxsplit.report.quantities import duration, size
from fxsplit.report.summary import DeviceSummary, whole_batch_s
from fxsplit.solve import Solution, evaluate
from fxsplit.solve.simulation.loading import PlannedLoad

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
    stage_of = {site: at for at, stage in enumerate(solution.stages) for site in stage.sites}
    order = sorted(stage_of)
    device_of = [solution.stages[stage_of[site]].device for site in order]
    work_s = [work_of_s(problem, site) for site in order]
    total_s = sum(work_s) or 1.0
    edges = [0.0, *accumulate(100 * each_s / total_s for each_s in work_s)]

    def box(row: int, sites: list[int], name: str, label: str) -> Box:
        devices = list(dict.fromkeys(device_of[site] for site in sites))
        tooltip = f"{name} on {', '.join(problem.devices[device].name for device in devices)}"
        left, right = edges[sites[0]], edges[sites[-1] + 1]
        return Box(row, left, right - left, tooltip, label, devices[0] if len(devices) == 1 else None)

    boxes = [box(0, list(sites), f"Stage {at}", str(at)) for at, sites in groupby(order, stage_of.__getitem__)]
    paths = [ancestry(site.name) for site in problem.sites]
    for depth in range(MAX_DEPTH):
        level = [path[depth] if depth < len(path) else "" for path in paths]
        for path, sites in groupby(order, level.__getitem__):
            if path:
                boxes.append(box(depth + 1, list(sites), path, path.rpartition(".")[2]))
    return [box for box in boxes if box.width >= MIN_WIDTH]


def timeline(solution: Solution) -> list[Box]:
    """A row for each device in use, in the order of the devices, with a box for each action of the schedule."""
    evaluation = evaluate(solution.problem, solution.stages)
    rows = sorted({stage.device for stage in solution.stages})
    scale = 100 / (evaluation.step_time_s or 1.0)
    boxes = []
    for action, start_s, end_s in evaluation.schedule.slots:
        device, kind = (
            solution.stages[action.stage].device,
            "-".join(re.findall("[A-Z][a-z]*", type(action).__name__)).lower(),
        )
        tooltip = f"Stage {action.stage}, micro-batch {action.microbatch}, {kind}: {duration(end_s - start_s)}"
        width = scale * (end_s - start_s)
        boxes.append(Box(rows.index(device), scale * start_s, width, tooltip, str(action.microbatch), device, kind))
    # The model of the step adds up work on the whole batch without saying when it runs, so it is drawn last.
    start_s = evaluation.schedule.end_s
    for at, (stage, whole_s) in enumerate(zip(solution.stages, whole_batch_s(solution), strict=True)):
        if scale * whole_s >= MIN_WIDTH:
            tooltip = f"Stage {at}, on the whole batch: {duration(whole_s)}"
            boxes.append(Box(rows.index(stage.device), scale * start_s, scale * whole_s, tooltip, "all", style="whole"))
        start_s += whole_s
    return boxes


def loads(solution: Solution) -> list[Box]:
    """On the scale of ``timeline``, and with its rows: the loads of streamed weights, and the waits for them."""
    evaluation = evaluate(solution.problem, solution.stages)
    rows = sorted({stage.device for stage in solution.stages})
    scale = 100 / (evaluation.step_time_s or 1.0)
    by_action: dict[tuple[int, type], list[PlannedLoad]] = defaultdict(list)
    for load in evaluation.loading.loads:
        by_action[load.stage, Backward if load.is_backward else Forward].append(load)
    boxes = []
    for action, start_s, _ in evaluation.schedule.slots:
        device = solution.stages[action.stage].device
        for load in by_action[action.stage, type(action)]:
            tooltip = f"Loading {solution.problem.sites[load.site].name}: {duration(load.time_s)}"
            end_s, row = start_s + load.end_s, rows.index(device)
            boxes.append(Box(row, scale * (end_s - load.time_s), scale * load.time_s, tooltip, "", device, "load"))
            if load.wait_s:
                tooltip = f"{tooltip}, of which the device waits for {duration(load.wait_s)}"
                boxes.append(Box(row, scale * (end_s - load.wait_s), scale * load.wait_s, tooltip, style="wait"))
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
