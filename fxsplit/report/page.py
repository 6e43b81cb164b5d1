"""The report as HTML, for a notebook or a file. The template escapes every name."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from jinja2 import Environment, PackageLoader, StrictUndefined

from fxsplit.report import charts, quantities, shard_figures, streaming_figures, wording
from fxsplit.report.module_names import span
from fxsplit.report.summary import Summary
from fxsplit.solve import Evaluation, Solution


def as_html(solution: Solution, evaluation: Evaluation, summary: Summary, reasons: Sequence[str]) -> str:
    """A fragment whose styles reach nothing around it."""
    loader = PackageLoader(__package__, ".")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(duration=quantities.duration, size=quantities.size, work=quantities.work, span=span)
    timeline, sends, loads = charts.timeline(solution, evaluation)
    used = [device for device in summary.devices if device.used]
    return templates.get_template("report.html").render(
        summary=summary,
        reasons=reasons,
        wording=wording,
        offloading=streaming_figures,
        sharding=shard_figures,
        used=used,
        position={device.name: at for at, device in enumerate(summary.devices)},
        model_map=charts.model_map(solution),
        timeline=timeline,
        sends=sends,
        loads=loads,
        memory_bars=list(charts.memory_bars(used)),
    )


def as_page(summary: Summary, fragment: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{escape(wording.heading(summary))}</title>
</head>
<body style="margin: 0; display: flex; justify-content: center; background: light-dark(#fff, #15181d)">
{fragment}
</body>
</html>
"""
