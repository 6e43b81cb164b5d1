"""The plan that every rank of a job follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fxsplit.plans import Plan
from fxsplit.ranks.choice import Choice
from fxsplit.ranks.mesh import Mesh


@dataclass(frozen=True, repr=False)
class MeshPlan:
    """
    Attributes:
        choices: The best way to use each of the best meshes. The first is the one that runs.
        pipeline: Its stages, each on one device that stands for the stage's ranks.
        stages: The stage of each site, by name.
        holders: The stages that have each parameter and buffer.
        dims: The dimension that ``tp`` divides, for each weight that it does.
        groups: The layers that ``tp`` divides together.
    """

    choices: tuple[Choice, ...]
    pipeline: Plan
    stages: Mapping[str, int]
    holders: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, int]
    groups: tuple[tuple[str, ...], ...]

    @property
    def choice(self) -> Choice:
        return self.choices[0]

    @property
    def mesh(self) -> Mesh:
        return self.choice.mesh

    def __repr__(self) -> str:
        return f"<Plan for {self.pipeline.model}: {self.mesh}, microbatches={self.choice.microbatches}>"
