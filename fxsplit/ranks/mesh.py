"""The shape of a job, and the hardware under it, as plain numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sympy import divisors

from cost_models.link import Link
from fxsplit.errors import FxsplitError

MAX_STAGES = 64


@dataclass(frozen=True)
class Mesh:
    """Ranks count through ``tp`` fastest and ``pp`` slowest. ``sharded`` replicas use ``fully_shard``."""

    pp: int = 1
    dp: int = 1
    tp: int = 1
    sharded: bool = False

    def __str__(self) -> str:
        return f"pp={self.pp}, dp={self.dp}, tp={self.tp}"

    @property
    def sizes(self) -> dict[str, int]:
        return {"pp": self.pp, "dp": self.dp, "tp": self.tp}

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.dp * self.tp, (stage + 1) * self.dp * self.tp)


class Rank(NamedTuple):
    """Ranks of one ``kind`` take the same time for everything."""

    node: int
    kind: int
    capacity_bytes: int


@dataclass(frozen=True)
class Topology:
    """The ranks of a job, the link ``inside`` a node, and the link ``between`` nodes, which a node's ranks share."""

    ranks: tuple[Rank, ...]
    inside: Link
    between: Link
    estimated: bool = False

    def link(self, first: int, last: int, at_once: int = 1) -> Link:
        """The slowest link among the ranks from ``first`` to ``last``, when ``at_once`` neighbours do the same."""
        node = self.ranks[first].node
        if node == self.ranks[last].node:
            return self.inside
        sharing = sum(rank.node == node for rank in self.ranks[first : first + at_once])
        return Link(self.between.latency_s, self.between.bytes_per_s / sharing)


def parse_meshes(value: Any, world_size: int) -> list[Mesh]:
    """The mesh in ``{"pp": 2, "tp": 2}`` or ``"pp=2,tp=2"``. For None or ``"auto"``, all that there are."""
    if value is None or str(value).strip().lower() == "auto":
        depths = [pp for pp in divisors(world_size) if pp <= MAX_STAGES]
        return [Mesh(pp, world_size // (pp * tp), tp) for pp in depths for tp in divisors(world_size // pp)]
    text = ",".join(f"{axis}={size}" for axis, size in value.items()) if isinstance(value, Mapping) else str(value)
    items = re.findall(r"[^,;\s]+", re.sub(r"\s*[=:]\s*", "=", text.lower()))
    sizes: Any = {item[:2]: int(item[3:]) for item in items if re.fullmatch(r"[pdt]p=[1-9]\d{0,8}", item)}
    if len(sizes) < len(items):
        raise FxsplitError(
            f'mesh must give whole sizes for pp, dp and tp, such as {{"pp": 2, "dp": 4}}; got {value!r}.'
        )
    mesh = Mesh(**sizes)
    if (needed := mesh.pp * mesh.dp * mesh.tp) != world_size:
        raise FxsplitError(
            f"The mesh {mesh} needs {needed} ranks, but the world size is {world_size}. "
            f"Start {needed}, give sizes whose product is {world_size}, or leave the mesh out."
        )
    if mesh.pp > MAX_STAGES:
        raise FxsplitError(f"pp={mesh.pp} is past the limit of {MAX_STAGES} stages. Give the other ranks to dp.")
    return [mesh]
