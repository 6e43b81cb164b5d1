"""The shape of a job, and the hardware under it, as plain numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cost_models.actions import ScheduleKind
from cost_models.link import Link
from fxsplit.errors import FxsplitError

AXES = ("pp", "dp", "tp")
MAX_STAGES = 64


@dataclass(frozen=True)
class Mesh:
    """Ranks count through ``tp`` fastest and ``pp`` slowest, so the heaviest traffic is between neighbours."""

    pp: int = 1
    dp: int = 1
    tp: int = 1

    def __str__(self) -> str:
        return f"pp={self.pp}, dp={self.dp}, tp={self.tp}"

    @property
    def process_groups(self) -> int:
        """How many a rank may join. A pipeline counts for its own, its sends, and that of its tied weights."""
        return 3 * (self.pp > 1) + (self.dp > 1) + (self.tp > 1)

    def training_schedule(self, microbatches: int) -> ScheduleKind:
        """torch's 1F1B needs a micro-batch for each stage."""
        return "1f1b" if microbatches >= self.pp else "flush"

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.dp * self.tp, (stage + 1) * self.dp * self.tp)


@dataclass(frozen=True)
class Rank:
    """Ranks of one ``kind`` take the same time for everything."""

    node: int
    kind: int
    capacity_bytes: int


@dataclass(frozen=True)
class Topology:
    """The ranks of a job, and the links between them.

    Attributes:
        inside: The link between two ranks of one node.
        between: The link between two nodes. The ranks of a node that use it at once share it.
    """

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


def parse_mesh(value: Any, world_size: int) -> Mesh | None:
    """From ``{"pp": 2, "tp": 2}`` or ``"pp=2,tp=2"``. None leaves the choice to the planner."""
    if value is None or str(value).strip().lower() == "auto":
        return None
    sizes = _sizes(value)
    if sizes is None:
        raise FxsplitError(
            f'mesh must give whole sizes for pp, dp and tp, such as {{"pp": 2, "dp": 4}}; got {value!r}.'
        )
    mesh = Mesh(**sizes)
    if (needed := math.prod(sizes.values())) != world_size:
        raise FxsplitError(
            f"The mesh {mesh} needs {needed} ranks, but the world size is {world_size}. "
            f"Start {needed}, give sizes whose product is {world_size}, or leave the mesh out."
        )
    if mesh.pp > MAX_STAGES:
        raise FxsplitError(f"pp={mesh.pp} is past the limit of {MAX_STAGES} stages. Give the other ranks to dp.")
    return mesh


def all_meshes(world_size: int) -> Iterator[Mesh]:
    for pp in divisors(world_size):
        if pp <= MAX_STAGES:
            yield from (Mesh(pp, world_size // (pp * tp), tp) for tp in divisors(world_size // pp))


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _sizes(value: Any) -> dict[str, int] | None:
    pairs: list[Sequence[Any]]
    if isinstance(value, str):
        pairs = [item.split("=") for item in re.findall(r"[^,;\s]+", re.sub(r"\s*[=:]\s*", "=", value))]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        return None
    sizes = {str(pair[0]).strip().lower(): str(pair[-1]).strip() for pair in pairs if len(pair) == 2}
    if len(sizes) == len(pairs) and all(axis in AXES and re.fullmatch(r"[1-9]\d{0,8}", sizes[axis]) for axis in sizes):
        return {axis: int(size) for axis, size in sizes.items()}
    return None
