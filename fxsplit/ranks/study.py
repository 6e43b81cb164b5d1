"""The planning passes for a job, in order: from a model to the plan that every rank follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.fx import Node

from cost_models.link import SHARED_MEMORY
from fxsplit import solve
from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program, info
from fxsplit.capture.tracing import capture
from fxsplit.errors import FxsplitError
from fxsplit.measure.formulation import Cluster, formulate
from fxsplit.measure.profile import measure
from fxsplit.measure.timing import timers_for
from fxsplit.passes.batching import Batching
from fxsplit.planning.goal import first_site, stages_starting_at
from fxsplit.planning.step import step_of
from fxsplit.plans import Plan
from fxsplit.plans.paths import is_within
from fxsplit.ranks.choice import Choice, choose
from fxsplit.ranks.limits import for_ranks, needs_a_graph
from fxsplit.ranks.mesh import Mesh, Topology
from fxsplit.ranks.mesh_options import MeshOptions
from fxsplit.ranks.site_chain import chain_values, join_sites, traits_of
from fxsplit.ranks.stages import Dependencies, Staging
from fxsplit.ranks.tensor_groups import TensorGroup, find_groups, sharded_dims
from fxsplit.ranks.workload import Measured, Workload

_MAX_AUTOMATIC_MICROBATCHES = 64


@dataclass(frozen=True, repr=False)
class MeshPlan:
    """The plan that every rank of a job follows.

    Attributes:
        choices: The best way to use each of the best meshes. The first is the one that runs.
        pipeline: Its stages, each on one device that stands for the stage's ranks.
        stages: The stage of each site, by name.
        holders: The stages that have each parameter and buffer.
        dims: The dimension that ``tp`` divides, for each weight that it does.
        groups: The layers that ``tp`` divides together.
    """

    choices: Sequence[Choice]
    pipeline: Plan
    stages: Mapping[str, int]
    holders: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, int]
    groups: list[list[str]]

    @property
    def mesh(self) -> Mesh:
        return self.choices[0].mesh

    def __repr__(self) -> str:
        return f"<Plan for {self.pipeline.model}: {self.mesh}, microbatches={self.choices[0].microbatches}>"


class Study:
    """All that one rank can find out alone: the model's graph, the meshes that suit it, and its costs here."""

    def __init__(self, model: nn.Module, inputs: Inputs, options: MeshOptions) -> None:
        self._name, self._options = type(model).__name__, options.own
        step = step_of(model, _trace(model, inputs, options.own.devices[0].location), options.own)
        self._sites, self._dependencies = step.sites, Dependencies(step.program)
        batching, self._mixing = self._dependencies.runnable(step.batching)
        self._chain = join_sites(replace(step, batching=batching))
        self._groups = _groups(step.program, options.tensor_parallel)
        self._goal = solve.Goal(recompute=step.program.training and options.own.recompute, stages=self._by_hand())
        objections = {tp: _objection_to_tp(self._groups, tp) for tp in {mesh.tp for mesh in options.meshes}}
        sites, first = len(self._chain.sites), options.meshes[0]
        self.meshes = [mesh for mesh in options.meshes if mesh.pp <= sites and not objections[mesh.tp]]
        if not self.meshes:
            too_deep = f"pp={first.pp} needs as many layers with parameters, and the model has {sites}."
            raise FxsplitError(objections[first.tp] or too_deep)
        self._measure()

    def capacity_bytes(self, sharing: int = 1, group_bytes: int = 0) -> int:
        """What a rank may plan with, if ``sharing`` ranks use its memory and a process group takes ``group_bytes``."""
        (device,) = self._options.devices
        # A pipeline has a group of its own, one for its sends, and one for its tied weights.
        groups = max(3 * (mesh.pp > 1) + (mesh.dp > 1) + (mesh.tp > 1) for mesh in self.meshes)
        usable = device.less_reserve(max(device.free_bytes() / sharing - groups * group_bytes, 0))
        return int(min(self._options.max_memory.get(device.name, usable), usable))

    def plan(self, measured: Sequence[Measured], topology: Topology) -> MeshPlan:
        """``measured`` has the ``problems`` of each kind of rank."""
        choices, solution = choose(Workload(measured, self._traits, topology), self.meshes, self._goal)
        chain, groups = self._chain, self._groups if choices[0].mesh.tp > 1 else []
        stages = [index for index, stage in enumerate(solution.stages) for _ in stage.sites]
        stage_of = {node: stage for site, stage in zip(chain.sites, stages, strict=True) for node in site.nodes}
        inputs = tuple(f"{node.target}: {info(node)}" for node in chain.program.inputs)
        return MeshPlan(
            choices=choices,
            pipeline=Plan(self._name, inputs, "time", {}, solution, chain.batching.example, self._mixing),
            stages={site.name: stage_of[site.nodes[0]] for site in self._sites if site.nodes},
            holders=self._holders(stages, stage_of),
            dims=sharded_dims(groups),
            groups=[group.layers for group in groups],
        )

    def _measure(self) -> None:
        step, forced = self._chain, self._options.microbatches
        most = min(step.batching.example if step.batching.divisions else 1, forced or _MAX_AUTOMATIC_MICROBATCHES)
        counts = [most] if forced else sorted({most, *(2**power for power in range(most.bit_length()))})
        with torch.inference_mode(False), torch.enable_grad(), private.without_autocast():
            profiles = measure(step.program, step.batching, timers_for(self._options.devices), sorted({1, *counts}))
        stated = formulate(step, Cluster((solve.DeviceSpec("", 0),), ((SHARED_MEMORY,),), None), profiles, counts)
        values = tuple(chain_values(step, self._dependencies.staged))
        self.problems = {each.microbatches: replace(each, values=values) for each in stated}
        self._traits = list(traits_of(step, self._groups, profiles[0]))
        #: How long this rank computes for the whole model. It serves to compare ranks.
        self.time_s = sum(op.forward_s + op.backward_s for each in profiles[0].timings.values() for op in each.values())

    def _by_hand(self) -> tuple[solve.Stage, ...] | None:
        if (cuts := self._options.split_at) is None:
            return None
        starts = [0, *(first_site(cut, self._chain, self._options) for cut in cuts)]
        if len(stages := stages_starting_at(starts, len(self._chain.sites))) < len(starts):
            raise FxsplitError(f"split_at={cuts} leaves a stage without parameters, or is out of running order.")
        return stages

    def _holders(self, stages: Sequence[int], stage_of: Mapping[Node, int]) -> dict[str, tuple[int, ...]]:
        """Every stage that may read a tensor, whether a later call has micro-batches or not."""
        last = stages[-1]
        stagings = [Staging(self._dependencies, each, stage_of, last) for each in (self._chain.batching, Batching())]
        read = [{name for each in stagings for name in each.tensors(stage)} for stage in range(last + 1)]
        return {
            name: tuple(stage for stage, names in enumerate(read) if name in names) or (own,)
            for held, own in zip(self._chain.weights, stages, strict=True)
            for name in held
        }


def _trace(model: nn.Module, inputs: Inputs, device: torch.device) -> Program:
    program = capture(model, lambda *args, **kwargs: model(*args, **kwargs), inputs, device).program
    if program.rejected:
        raise FxsplitError(f"The model rejects the example inputs: it {program.fallback_reasons[0]}") from program.error
    if program.fallback_reasons:
        raise needs_a_graph(program.fallback_reasons[0])
    return for_ranks(program, model)


def _groups(program: Program, paths: Sequence[str] | None) -> list[TensorGroup]:
    groups = find_groups(program, lambda name: paths is None or any(is_within(name, path) for path in paths))
    divided = sharded_dims(groups)
    for path in paths or ():
        if not any(is_within(name, path) for name in divided):
            possible = "; ".join(map(str, find_groups(program)[:4])) or "none"
            raise FxsplitError(
                f"tensor_parallel names {path}, which cannot be divided with the other layers named. Name all of "
                f"some linear layers with only elementwise work or attention between them. Found: {possible}."
            )
    return groups


def _objection_to_tp(groups: Sequence[TensorGroup], tp: int) -> str | None:
    if tp > 1 and not groups:
        return (
            f"tp={tp} has nothing to divide: the model has no pair of linear layers with only elementwise work "
            "between them, and no attention with separate projections. Give those ranks to pp or dp."
        )
    if group := next((group for group in groups if tp > 1 and group.divide(tp) is None), None):
        parts = group.most_parts()
        what = f"the width {parts}" if parts == group.width else f"the {parts} heads"
        return (
            f"tp={tp} does not divide {what} of {group}. Use a tp that divides {parts}, or name only other layers "
            "in tensor_parallel=."
        )
    return None
