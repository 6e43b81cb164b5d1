"""Derives a graph's cuts from a plan, which may have been made for another graph of the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Node

from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import Program, base_of, writes
from fxsplit.devices import Device
from fxsplit.integrations import OpaqueLayer
from fxsplit.passes.regions import checkpoint_regions, recompute_regions
from fxsplit.passes.sites import Site, find_sites
from fxsplit.paths import nearest
from fxsplit.plans import Plan


class UnplaceableError(Exception):
    """A node must run where a tensor is, and the plan has it elsewhere."""


@dataclass(frozen=True)
class Place:
    """
    Attributes:
        rank: Its stage's position. A graph that needs a stage out of turn goes round the plan's stages again.
        region: Neighbouring nodes of one region are recomputed together in backward.
        other_kind: A device of another type, which runs the node if ``device`` has no kernel for it.
    """

    rank: int
    device: Device
    region: int | None = None
    other_kind: torch.device | None = None


class StageFinder:
    """Looks up sites in a plan."""

    def __init__(self, plan: Plan) -> None:
        sites, self._stages = plan.solution.problem.sites, plan.solution.stages
        self._planned = {sites[site].name: index for index, stage in enumerate(self._stages) for site in stage.sites}
        self._paths = {name: index for name, index in self._planned.items() if "@" not in name}

    def ranks(self, sites: Sequence[Site], after: Mapping[Node, Sequence[Node]] | None = None) -> list[int]:
        """For each site, the first turn of its planned device that is no earlier than any of its operands."""
        ranks: list[int] = []
        rank_of: dict[Node, int] = {}
        for index, site in enumerate(sites):
            planned = self._planned.get(site.name)
            if planned is None:
                planned = self._paths[nearest(site.path, self._paths)] if self._paths else 0
            earlier = (each for node in site.nodes for each in (*node.all_input_nodes, *(after or {}).get(node, ())))
            rank = max(planned, *(rank_of.get(each, 0) for each in earlier), 0)
            # A layer that did not run stays between its neighbours.
            if index and not (site.nodes and sites[index - 1].nodes):
                rank = max(rank, ranks[-1])
            while self._stages[rank % len(self._stages)].device != self._stages[planned].device:
                rank += 1
            ranks.append(rank)
            rank_of.update(dict.fromkeys(site.nodes, rank))
        return ranks


def partition(
    program: Program, plan: Plan, devices: Sequence[Device], uncut: Collection[nn.Module]
) -> dict[Node, Place]:
    """``devices`` stand for the plan's, by position."""
    sites = find_sites(program, uncut)
    after: dict[Node, list[Node]] = {}
    for group, later_readers in write_groups(program.graph):
        for reader in later_readers:
            after.setdefault(reader, []).append(group[-1])
    stages = plan.solution.stages
    checkpointed = checkpoint_regions(program)
    recomputed = recompute_regions(program, sites) if any(stage.recompute for stage in stages) else {}

    places = {}
    for site, rank in zip(sites, StageFinder(plan).ranks(sites, after), strict=True):
        stage = stages[rank % len(stages)]
        device, regions = devices[stage.device], recomputed if stage.recompute else checkpointed
        for node in site.nodes:
            places[node] = Place(rank, device, regions.get(node), _other_kind(device, devices))
            _check_local(program, node, device)
    return places


def _other_kind(device: Device, devices: Sequence[Device]) -> torch.device | None:
    others = (each for each in devices if not each.remote and each.location.type != device.location.type)
    return None if device.remote else next((each.location for each in others), None)


def _check_local(program: Program, node: Node, device: Device) -> None:
    """Other tensors can be sent to a node, but not those that it changes, or that it reaches by itself."""
    needed = node.all_input_nodes[1:] if isinstance(node.target, OpaqueLayer) else map(base_of, writes(node))
    for operand in needed:
        if operand.op == "get_attr" and program.tensors[str(operand.target)].device != device.location:
            raise UnplaceableError(f"needs {operand.target} in place on {device.name}, and it is elsewhere")
