"""The report for a terminal: 80 columns, and no meaning in colour."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from fxsplit.report import shard_figures, streaming_figures, wording
from fxsplit.report.module_names import shortened, span
from fxsplit.report.quantities import duration, size, work
from fxsplit.report.summary import Summary

WIDTH = 80
MAX_CUTS = 7


def render(blocks: Iterable[RenderableType]) -> str:
    page = io.StringIO()
    console = Console(file=page, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False)
    for block in blocks:
        console.print(block)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def details(summary: Summary, reasons: Sequence[str]) -> Iterator[RenderableType]:
    """All of the report but its verdict."""
    yield plain(wording.heading(summary))
    if summary.inputs:
        yield plain(f"Inputs: {', '.join(summary.inputs[:6])}{', ...' if len(summary.inputs) > 6 else ''}")
    yield from (plain(wording.basis(summary)), "")
    yield from (table("<><", None, wording.overview(summary)), "")
    yield from (_stages(summary), "", _memory(summary), "")
    if summary.offload:
        yield table("<>>>>>>", streaming_figures.HEADERS, streaming_figures.rows(summary.offload))
        yield from (streaming_figures.host_share(summary.offload), "")
    if summary.exchanges:
        yield from (table("<>>", shard_figures.SHARE_HEADERS, shard_figures.shares(summary)), "")
        yield from (table("<>><", shard_figures.EXCHANGE_HEADERS, shard_figures.exchanges(summary)), "")
    if summary.cuts:
        yield from (*_cuts(summary), "")
    yield "Why"
    yield table("<<", None, [("-", reason) for reason in reasons], gap=1)


def _stages(summary: Summary) -> Table:
    headers = ("#", "Stage on", "FLOPs", "Time", "Memory")
    figures = [
        (
            str(index),
            wording.group(stage),
            work(stage.flops),
            duration(stage.time_s),
            size(sum(stage.memory_bytes.values())),
        )
        for index, stage in enumerate(summary.stages)
    ]
    room = WIDTH - sum(max(map(len, column)) + 2 for column in zip(headers, *figures, strict=True))
    rows = [
        (*row, span(shortened(name, room - len(" to")) for name in stage.blocks) + " (recomputed)" * stage.recompute)
        for row, stage in zip(figures, summary.stages, strict=True)
    ]
    return table("><>>><", (*headers, "Modules"), rows)


def _memory(summary: Summary) -> Table:
    kinds = wording.memory_kinds(summary)
    used = [device for device in summary.devices if device.used]
    largest = max(summary.peak_bytes.values())
    unit, scale = ("GiB", 2**30) if largest >= 2**30 else ("MiB", 2**20) if largest >= 2**20 else ("KiB", 2**10)
    rows = [
        (
            device.name,
            *(f"{device.memory_bytes[kind] / scale:.1f}" for kind in kinds),
            f"{summary.peak_bytes[device.name] / scale:.1f}",
            size(device.capacity_bytes),
        )
        for device in used
    ]
    short = {"gradients": "grads", "optimizer": "optim", "temporary": "temp"}
    headers = (f"Memory, {unit}", *(short.get(kind, kind) for kind in kinds), "peak", "capacity")
    return table("<" + ">" * (len(kinds) + 2), headers, rows)


def _cuts(summary: Summary) -> Iterator[RenderableType]:
    costliest = sorted(summary.cuts, key=lambda cut: -cut.transfer_s)[:MAX_CUTS]
    rows = []
    for cut in sorted(costliest, key=lambda cut: cut.stage):
        moves = (wording.change(summary, outcome) for outcome in (cut.earlier, cut.later))
        rows.append((str(cut.stage), shortened(cut.module, 48), duration(cut.transfer_s), *moves))
        rows.append(("", "; ".join(filter(None, (wording.line(cut), wording.cargo(cut, 1))))))
    yield table("><>>>", ("#", "Cut before", "Transfer", "Earlier", "Later"), rows)
    yield "Earlier, later: the change in step time if the cut moved by one layer."
    if len(summary.cuts) > MAX_CUTS:
        yield f"These are the {MAX_CUTS} costliest of {len(summary.cuts)} cuts; the HTML and JSON have all."


def table(alignment: str, headers: Sequence[str] | None, rows: Iterable[Sequence[str]], gap: int = 2) -> Table:
    """``alignment`` has ``<`` for each column of words, which may wrap, and ``>`` for each of figures."""
    columns = [
        Column(header, justify="left" if side == "<" else "right", no_wrap=side == ">", overflow="fold")
        for side, header in zip(alignment, headers or [""] * len(alignment), strict=True)
    ]
    grid = Table(*columns, box=None, show_header=bool(headers), padding=(0, gap, 0, 0), pad_edge=False)
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def plain(words: str) -> Text:
    """Names come from the user's files, so neither markup nor terminal escapes in them may take effect."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(words.split())))
