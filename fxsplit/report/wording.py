"""The phrases that the text and the page share."""

from __future__ import annotations

from collections import Counter
from pathlib import PureWindowsPath

from fxsplit.report.alternatives import Alternative
from fxsplit.report.quantities import count, duration, rate, size
from fxsplit.report.summary import CutSummary, StageSummary, Summary


def verdict(summary: Summary) -> str:
    """Whether it fits, how fast it runs, and how much more would fit."""
    if not summary.fits:
        return "It does not fit."
    rates = {"tokens": summary.tokens_per_s, "samples": summary.samples_per_s}
    if not any(rates.values()) and summary.step_time_s:
        rates = {"batches": 1 / summary.step_time_s}
    speed = " or ".join(f"{rate(each)} {noun}" for noun, each in rates.items() if each)
    if summary.first_token_s:
        words = f"It fits: {duration(summary.first_token_s)} to the first token, then {speed} per second."
    else:
        words = f"It fits, at {speed} per second." if speed else "It fits."
    return f"{words} {largest_batch(summary.largest_batch)}".strip()


def largest_batch(samples: int | None) -> str:
    if samples is None:
        return ""
    return f"The largest batch that fits is {samples:,}." if samples else "Not even a batch of 1 fits."


def heading(summary: Summary) -> str:
    task = "training" if summary.training else "generation" if summary.first_token_s else "inference"
    changes = f" with {' and '.join(summary.changes)}" if summary.changes else ""
    return f"{summary.model}{changes}, {task} on {count(len(summary.peak_bytes), 'device')}"


def basis(summary: Summary) -> str:
    estimated = [device.name for device in summary.devices if device.estimated]
    if not estimated:
        return "Predicted from ops timed on these devices."
    subject = "Estimated" if len(estimated) == len(summary.devices) else f"{', '.join(estimated)}: estimated"
    return f"{subject} from published figures, not measured."


def overview(summary: Summary) -> list[tuple[str, str, str]]:
    """The headline figures, each as its name, its value and what that means."""
    layout = f"{count(len(summary.stages), 'stage')} and {count(summary.microbatches, 'micro-batch')}"
    if summary.sharded:
        layout = f"shards of {summary.sharded}" + (f", {layout}" if len(summary.stages) > 1 else "")
    rows = [
        ("Step", duration(summary.step_time_s), f"in {layout}, {summary.mode} mode"),
        ("Bubble", f"{summary.bubble:.0%}", "of the devices' time is idle"),
    ]
    if summary.best_alone and summary.speedup_over_one_device and list(summary.peak_bytes) != [summary.best_alone.name]:
        rows.append(("Speed-up", f"{summary.speedup_over_one_device:.2f}x", f"over {summary.best_alone.name} alone"))
    if summary.speedup_over_even_split:
        rows.append(("Speed-up", f"{summary.speedup_over_even_split:.2f}x", "over an even split, pipelined alike"))
    elif summary.even_split and not summary.even_split.fits:
        rows.append(("Speed-up", "-", "over an even split, which would not fit"))
    return [*rows, ("Gap", f"{summary.gap:.1%}", f"at most, from the best {summary.objective} for this layout")]


def group(stage: StageSummary) -> str:
    return stage.device + (f" and {len(stage.devices) - 1} more" if len(stage.devices) > 1 else "")


def memory_kinds(summary: Summary) -> list[str]:
    """The kinds of memory that this plan uses at all."""
    kinds = summary.devices[0].memory_bytes
    return [kind for kind in kinds if any(device.memory_bytes[kind] for device in summary.devices if device.used)]


def line(cut: CutSummary) -> str:
    """The user's file and line, without its folders. Windows paths split at either kind of slash."""
    return PureWindowsPath(cut.source).name


def cargo(cut: CutSummary, most: int) -> str:
    """The ``most`` largest kinds of tensor that cross a cut, and the size of all."""
    labels = Counter(tensor.label or "a tensor" for tensor in sorted(cut.tensors, key=lambda each: -each.size_bytes))
    shown = [f"{times} x " * (times > 1) + label.replace(", ", ",") for label, times in labels.items()]
    others = sum(list(labels.values())[most:])
    listing = ", ".join(shown[:most]) + (f" and {others} more" if others else "")
    return f"{size(sum(tensor.size_bytes for tensor in cut.tensors))}: {listing}" if labels else "nothing crosses"


def change(summary: Summary, outcome: Alternative | None) -> str:
    """What a moved cut does to the step time."""
    if outcome is None:
        return "fixed"
    return f"{summary.share(outcome.step_time_s - summary.step_time_s):+z.1%}" if outcome.fits else "no room"
