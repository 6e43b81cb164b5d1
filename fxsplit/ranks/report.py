"""The report of a plan for many ranks: the mesh and its runners-up, and then the pipeline as usual."""

from __future__ import annotations

from dataclasses import replace
from html import escape
from typing import Any

from fxsplit.plans import Findings, LastCall
from fxsplit.ranks.choice import Choice
from fxsplit.ranks.study import MeshPlan
from fxsplit.report import Report
from fxsplit.report.quantities import count, duration, size
from fxsplit.report.text import plain, render, table

_HEADERS = ("pp", "dp", "tp", "Weights", "Micro-batches", "Step", "Gradients", "Peak", "Speed")


class MeshReport(Report):
    def __init__(self, plan: MeshPlan, last_call: LastCall | None = None) -> None:
        pipeline, replicas = plan.pipeline, plan.mesh.dp
        own = pipeline.findings or Findings(pipeline.batch_size)
        findings = replace(own, samples=replicas * own.samples, tokens=own.tokens and replicas * own.tokens)
        super().__init__(replace(pipeline, findings=findings), last_call)
        self._mesh_plan = plan

    def to_dict(self) -> dict[str, Any]:
        meshes = list(map(self._figures, self._mesh_plan.choices))
        chosen = {key: meshes[0][key] for key in ("mesh", "data_parallel")}
        return super().to_dict() | chosen | {"tensor_parallel": self._mesh_plan.groups, "meshes": meshes}

    def _details(self) -> str:
        return f"{self._meshes()}\n\n{super()._details()}"

    def _repr_html_(self) -> str:
        return super()._repr_html_().replace("</style>", f"</style><pre>{escape(self._meshes())}</pre>", 1)

    def _figures(self, choice: Choice) -> dict[str, Any]:
        speed = self._mesh_plan.choices[0].batch_time_s / (choice.batch_time_s or 1)
        weights = "sharded" if choice.mesh.sharded else "replicated"
        return choice._asdict() | {"mesh": choice.mesh.sizes, "data_parallel": weights, "relative_speed": speed}

    def _row(self, choice: Choice) -> list[str]:
        figures = self._figures(choice)
        return [
            *map(str, choice.mesh.sizes.values()),
            figures["data_parallel"] if choice.mesh.dp > 1 else "-",
            f"{choice.microbatches}{', recomputed' * choice.recompute}",
            *map(duration, (choice.step_time_s, choice.gradients_s)),
            size(choice.peak_bytes),
            f"{figures['relative_speed']:.0%}",
        ]

    def _meshes(self) -> str:
        plan, mesh = self._mesh_plan, self._mesh_plan.mesh
        blocks: list[Any] = [
            f"Mesh {mesh} on {count(mesh.pp * mesh.dp * mesh.tp, 'rank')}\n",
            table(">>><>>>>>", _HEADERS, map(self._row, plan.choices), gap=1),
            "Speed is in samples a second, with each replica taking a batch like the example. "
            "Gradients is the part of the step spent combining them over ranks.",
        ]
        if plan.groups:
            more = f", and {count(len(plan.groups) - 2, 'more group')}" if len(plan.groups) > 2 else ""
            blocks.append(plain(f"tp divides {'; '.join(', '.join(group) for group in plan.groups[:2])}{more}."))
        return render([*blocks, "Below, a device is one rank of a stage, and stage 0's time includes Gradients."])
