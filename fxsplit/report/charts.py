"""The geometry of the report's pictures: boxes in rows, placed in per cent of the width."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

from cost_models.actions import Load, Send
from fxsplit.report.alternatives import work_of_s
from fxsplit.report.module_names import ancestry
from fxsplit.report.quantities import duration, size
from fxsplit.report.summary import DeviceSummary
from fxsplit.solve import Evaluation, Solution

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
    device_of = [problem.home_of(site, solution.stages[stage_of[site]].device) for site in order]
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


def timeline(solution: Solution, evaluation: Evaluation) -> tuple[list[Box], list[Box], list[Box]]:
    """The schedule as three charts, with a row for each device in use: what it computes, sends and loads."""
    groups = [solution.problem.group_of(stage.device).devices for stage in solution.stages]
    rows, scale = sorted(set().union(*groups)), 100 / (evaluation.step_time_s or 1.0)

    def boxes(stage: int, end_s: float, time_s: float, tooltip: str, style: str, label: str = "") -> Iterator[Box]:
        for device in groups[stage][: 1 if style == "send" else None]:
            colour = None if style in ("whole", "wait") else device
            yield Box(rows.index(device), scale * (end_s - time_s), scale * time_s, tooltip, label, colour, style)

    actions, sends, loads = list[Box](), list[Box](), list[Box]()
    for action, start_s, end_s, wait_s in evaluation.schedule.slots:
        stage, time_s = action.stage, end_s - start_s
        if isinstance(action, Load):
            tooltip = f"Loading {solution.problem.sites[action.weights].name}: {duration(time_s)}"
            loads.extend(boxes(stage, end_s, time_s, tooltip, "load"))
            loads.extend(
                boxes(stage, end_s, wait_s, f"{tooltip}, of which the device waits for {duration(wait_s)}", "wait")
            )
            continue
        kind = "-".join(re.findall("[A-Z][a-z]*", type(action).__name__)).lower()
        tooltip = f"Stage {stage}, micro-batch {action.microbatch}, {kind}: {duration(time_s)}"
        chart = sends if isinstance(action, Send) else actions
        chart.extend(boxes(stage, end_s, time_s, tooltip, kind, str(action.microbatch)))
    # The simulation adds up work on the whole batch without saying when it runs, so it is drawn last.
    end_s = evaluation.schedule.end_s
    for stage, time_s in enumerate(evaluation.serial_s):
        end_s += time_s
        if scale * time_s >= MIN_WIDTH:
            actions.extend(
                boxes(stage, end_s, time_s, f"Stage {stage}, on the whole batch: {duration(time_s)}", "whole", "all")
            )
    return actions, sends, loads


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
