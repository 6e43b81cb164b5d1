"""Everyday jobs at their real size, beside accelerate's device_map, and the chart in the README.

    python examples/benchmarks/real_size.py [JOB ...] [--results results.json] [--chart docs/speed.svg]

The cards are simulated, at the speeds of real ones. Large tensors have no values, so an 8B model takes no memory, and
the host spends what it would with a GPU. Each figure is a share of the *limit*: the unsplit job's device time, shared
among the cards by their speed. --results keeps the figures of earlier runs, so that jobs can be measured one by one.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests import simdev

# isort: split
import accelerate
import torch
from real_size_jobs import JOBS, Job
from rich.console import Console
from rich.table import Table

import fxsplit
from fxsplit.files import write_atomically

SPARE = "sim:7"  # where models are built, and the limit is measured
PCIE = {"bytes_per_s": 12e9, "latency_s": 1e-5}
COLOURS = {"device_map": "#a8b0ba", "fxsplit": "#0b6bcb"}


@dataclass(frozen=True)
class Result:
    """``shares`` of the limit, one for each step; none if the job ran out of memory. Predictions are fxsplit's."""

    shares: list[float]
    step_s: float = 0.0
    first_call_s: float = 0.0
    peak_bytes: int = 0
    predicted_s: float | None = None
    predicted_bytes: int | None = None


Results = dict[str, dict[str, Result]]


def build(job: Job) -> Any:
    with torch.device(SPARE):
        return job.build()


def step_s(job: Job, model: Any, device: str) -> float:
    began = time.perf_counter()
    job.run(model, device)
    simdev.synchronize()
    return time.perf_counter() - began


def set_up_rig(job: Job) -> list[str]:
    gc.collect()
    simdev.reset()
    simdev.set_hollow(True)
    for index, card in enumerate(job.cards):
        simdev.set_card(index, card, memory=job.memory_bytes)
        for other in ("cpu", *range(index)):
            simdev.set_link(index, other, **PCIE)
    return [f"sim:{index}" for index in range(len(job.cards))]


def limit_s(job: Job) -> float:
    set_up_rig(job)
    alone_s = {}
    for card in set(job.cards):
        simdev.set_card(SPARE, card, memory=1 << 40)
        model, before_s = build(job), simdev.usage(SPARE).busy_s
        step_s(job, model, SPARE)
        alone_s[card] = simdev.usage(SPARE).busy_s - before_s
    return min(alone_s.values()) if job.is_serial else 1 / sum(1 / alone_s[card] for card in job.cards)


def with_fxsplit(job: Job, devices: list[str]) -> Any:
    return fxsplit.compile(build(job), devices=devices, **job.options)


def with_device_map(job: Job, devices: list[str], beside_labels: tuple[str, ...] = ("classifier",)) -> Any:
    """Whole blocks in equal shares, as ``device_map="auto"`` gives them. What one card cannot hold is offloaded."""
    model = build(job).cpu()
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    room: dict[Any, float] = {0: 0.8 * (job.memory_bytes or size), "cpu": size}
    if len(devices) > 1:
        room = dict.fromkeys(range(len(devices) - 1), 1.1 * size / len(devices)) | {len(devices) - 1: size}
    blocks = ["BertLayer", "BertEmbeddings", "LlamaDecoderLayer", "Bottleneck", "WanTransformerBlock"]
    found = accelerate.infer_auto_device_map(model, max_memory=room, no_split_module_classes=blocks)
    places = {name: place if place == "cpu" else devices[place] for name, place in found.items()}
    # accelerate's hooks do not bring the labels to the model's own loss.
    places |= {name: devices[0] for name in beside_labels if name in places}
    return accelerate.dispatch_model(model, places, main_device=devices[0])


def measure(job: Job, spread: Callable[[Job, list[str]], Any], best_s: float, steps: int) -> Result:
    devices = set_up_rig(job)
    model = spread(job, devices)
    try:
        first_call_s = step_s(job, model, devices[0])
    except torch.OutOfMemoryError:
        return Result([])
    # A model that sets a flag in its first call is traced again in its second.
    step_s(job, model, devices[0])
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    steps_s = [step_s(job, model, devices[0]) for _ in range(steps)]
    if hazards := simdev.hazards():
        raise RuntimeError(f"On real cards, this could have gone wrong: {hazards}")
    # A plan predicts the first step of generation, not the later ones.
    report = fxsplit.explain(model).to_dict() if spread is with_fxsplit and not job.is_serial else None
    return Result(
        shares=[best_s / each for each in steps_s],
        step_s=statistics.median(steps_s),
        first_call_s=first_call_s,
        peak_bytes=sum(map(torch.accelerator.max_memory_allocated, devices)),
        predicted_s=report and report["step_time_s"],
        predicted_bytes=report and predicted_bytes(report),
    )


def predicted_bytes(report: dict[str, Any]) -> int:
    """The peak without the room for an optimizer, which no job has, and for gradients kept from an earlier step."""
    unused = (each["memory_bytes"][kind] for each in report["devices"] for kind in ("optimizer", "gradients"))
    return sum(report["peak_bytes"].values()) - sum(unused)


def print_table(results: Results) -> None:
    headings = "job", "method", "share", "spread", "step s", "predicted", "peak GiB", "predicted", "first call s"
    table = Table(*headings, title="Simulated", box=None)
    for name, methods in results.items():
        for method, each in methods.items():
            if not each.shares:
                table.add_row(name, method, "out of memory")
                continue
            table.add_row(
                name,
                method,
                f"{statistics.median(each.shares):.2f}",
                f"{min(each.shares):.2f}-{max(each.shares):.2f}",
                f"{each.step_s:.3f}",
                f"{each.predicted_s:.3f}" if each.predicted_s else "",
                f"{each.peak_bytes / 2**30:.1f}",
                f"{each.predicted_bytes / 2**30:.1f}" if each.predicted_bytes else "",
                f"{each.first_call_s:.0f}",
            )
    Console(width=130).print(table)


def draw(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fxsplit", "font.size": 9})
    names = [name for name in JOBS if name in results]
    figure, panel = plt.subplots(figsize=(8, 0.8 + 0.5 * len(names)), layout="constrained")
    for offset, (method, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
        shares = [statistics.median(results[name][method].shares or [0]) for name in names]
        bars = panel.barh([row + offset for row in range(len(names))], shares, 0.36, color=colour, label=method)
        panel.bar_label(bars, [f"{share:.2f}" if share else "out of memory" for share in shares], padding=3)
    panel.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
    panel.set_yticks(range(len(names)), [JOBS[name].title for name in names])
    panel.set(xlim=(0, 1.05), ylim=(len(names) - 0.5, -0.5), xticks=[])
    panel.set_title("Speed as a share of the limit, on simulated cards", loc="left", fontsize=10)
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; by default, all without results"
    )
    parser.add_argument("--steps", type=int, default=3, help="how many to time, after two that are not")
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    parser.add_argument("--chart", type=Path, help="draw the figures in this SVG or PNG file")
    flags = parser.parse_args(arguments)
    if unknown := [name for name in flags.jobs if name not in JOBS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(JOBS)}")

    torch.set_num_threads(1)
    saved = json.loads(flags.results.read_text()) if flags.results and flags.results.exists() else {}
    results = {name: {method: Result(**each) for method, each in own.items()} for name, own in saved.items()}
    for name in flags.jobs or [name for name in JOBS if name not in results]:
        job, best_s = JOBS[name], limit_s(JOBS[name])
        methods = zip(COLOURS, (with_device_map, with_fxsplit), strict=True)
        results[name] = {method: measure(job, spread, best_s, flags.steps) for method, spread in methods}
        if flags.results:
            write_atomically(flags.results, json.dumps(results, default=asdict, indent=1))
    print_table(results)
    if flags.chart:
        draw(results, flags.chart)


if __name__ == "__main__":
    main()
