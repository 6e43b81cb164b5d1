"""Derives a graph's cuts from a plan, which may have been made for another graph of the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn
from torch.fx import Node

from fxsplit._compat.dynamo import Compiler
from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import Program, base_of, writes
from fxsplit.devices import Device
from fxsplit.integrations import OpaqueLayer
from fxsplit.passes.regions import checkpoint_regions, recompute_regions, snapshots
from fxsplit.passes.shards.sharding import Sharding
from fxsplit.passes.sites import Site, find_sites
from fxsplit.plans import Plan
from fxsplit.plans.paths import nearest


class UnplaceableError(Exception):
    """A node must run where a tensor is, and the plan has it elsewhere."""


class CompiledPart(NamedTuple):
    """``layer`` is the call of a repeated layer; None for the ops between those."""

    compiler: Compiler
    layer: Call | None


class DeviceGroup(NamedTuple):
    """The devices that run a stage together, and their ``shares`` of the work."""

    devices: tuple[Device, ...]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class Place:
    """Where an op runs.

    Attributes:
        stage: Its index, modulo the plan's number of stages. It is larger if the graph returns to an earlier device.
        device: In a group, the one that has the op's weights, and runs it unless it is divided.
        region: Neighbouring ops of one region are recomputed together in backward.
        fallback: A device of another type, which runs the op if ``device`` has no kernel for it.
        compiled: Neighbouring ops that have the same one go to ``torch.compile`` as one graph.
        snapshots: The operands that it reads from a copy, because it is recomputed and they may change meanwhile.
        group: Set if its stage has several devices. They work together only in calls that have a ``sharding``.
    """

    stage: int
    device: Device
    region: int | None = None
    fallback: torch.device | None = None
    compiled: CompiledPart | None = None
    snapshots: frozenset[Node] = field(default=frozenset(), compare=False)
    group: DeviceGroup | None = None
    sharding: Sharding | None = None

    @property
    def devices(self) -> tuple[Device, ...]:
        """Those that run its stage. The first takes the stage's inputs, and gives its results."""
        return self.group.devices if self.group and self.sharding else (self.device,)

    def on(self, device: Device) -> Place:
        """The place of the op's part that one of its ``devices`` runs."""
        return replace(self, device=device, fallback=_fallback(device, self.devices))


def assign_stages(
    sites: Sequence[Site], before: Callable[[Node], Iterable[Node]], choose: Callable[[Site, int], int]
) -> list[int]:
    """A stage for each site, such that no op comes earlier than those that must run ``before`` it.

    ``choose`` is given a site and the earliest stage that it may have, and picks that one or a later one.
    """
    stages: list[int] = []
    stage_of: dict[Node, int] = {}
    for index, site in enumerate(sites):
        earliest = max((stage_of.get(each, 0) for node in site.nodes for each in before(node)), default=0)
        # A layer that did not run stays between its neighbours.
        if index and not (site.nodes and sites[index - 1].nodes):
            earliest = max(earliest, stages[-1])
        stages.append(choose(site, earliest))
        stage_of.update(dict.fromkeys(site.nodes, stages[-1]))
    return stages


def planned_stages(plan: Plan, sites: Sequence[Site], after: Mapping[Node, Sequence[Node]] | None = None) -> list[int]:
    """For each site, the first possible stage on its planned device. ``after`` adds to the ops that a node follows."""
    stages = plan.solution.stages
    stage_of = dict(zip(sites, _as_planned(plan, sites, lambda site, index: index), strict=True))

    def choose(site: Site, earliest: int) -> int:
        planned = stage_of[site]
        later = itertools.count(max(planned, earliest))
        return next(index for index in later if stages[index % len(stages)].device == stages[planned].device)

    return assign_stages(sites, lambda node: (*node.all_input_nodes, *(after or {}).get(node, ())), choose)


def homes_in(plan: Plan, sites: Sequence[Site]) -> list[int]:
    """For each site, the planned device of its weights."""
    problem, stages = plan.solution.problem, plan.solution.stages
    return _as_planned(plan, sites, lambda site, index: problem.home_of(site, stages[index].device))


def _as_planned(plan: Plan, sites: Sequence[Site], read: Callable[[int, int], int]) -> list[int]:
    """For each site, ``read`` of the indices of the plan's site with the nearest name, and of that one's stage."""
    stages, known = plan.solution.stages, plan.solution.problem.sites
    by_name = {known[site].name: read(site, index) for index, stage in enumerate(stages) for site in stage.sites}
    by_path = {name: each for name, each in by_name.items() if "@" not in name} or {"": next(iter(by_name.values()), 0)}
    return [by_name[site.name] if site.name in by_name else by_path[nearest(site.path, by_path)] for site in sites]


def partition(
    program: Program, plan: Plan, devices: Sequence[Device], uncut: Collection[nn.Module]
) -> dict[Node, Place]:
    """The place of each of the program's ops. ``devices`` stand for the plan's, by position."""
    sites = find_sites(program, uncut)
    after: dict[Node, list[Node]] = {}
    for writers, later_readers in write_groups(program.graph):
        for reader in later_readers:
            after.setdefault(reader, []).append(writers[-1])
    stages = plan.solution.stages
    checkpointed = checkpoint_regions(program)
    recomputed = recompute_regions(program, sites) if any(stage.recompute for stage in stages) else {}

    places = {}
    for site, index, home in zip(sites, planned_stages(plan, sites, after), homes_in(plan, sites), strict=True):
        stage = stages[index % len(stages)]
        device, regions = devices[home], recomputed if stage.recompute else checkpointed
        planned = plan.solution.problem.group_of(stage.device)
        group = DeviceGroup(tuple(devices[at] for at in planned.devices), planned.shares)
        for node in site.nodes:
            places[node] = Place(
                index,
                device,
                regions.get(node),
                _fallback(device, devices),
                snapshots=snapshots(program, node, regions),
                group=group if len(group.devices) > 1 else None,
            )
            _check_local(program, node, device)
    return places


def _fallback(device: Device, devices: Sequence[Device]) -> torch.device | None:
    others = (each for each in devices if each.backend.runs_python and each.location.type != device.location.type)
    return next((each.location for each in others), None) if device.backend.runs_python else None


def _check_local(program: Program, node: Node, device: Device) -> None:
    """Raise if an op is not on the device of a weight or buffer that it writes, or that its opaque layer reads."""
    needed = node.all_input_nodes[1:] if isinstance(node.target, OpaqueLayer) else map(base_of, writes(node))
    for operand in needed:
        if operand.op == "get_attr" and program.tensors[str(operand.target)].device != device.location:
            raise UnplaceableError(f"needs {operand.target} in place on {device.name}, and it is elsewhere")
