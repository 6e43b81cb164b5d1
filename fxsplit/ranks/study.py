"""The planning passes for a job, in order: from a model to the plan that every rank follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn

from cost_models.link import SHARED_MEMORY
from fxsplit import solve
from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program, info
from fxsplit.capture.tracing import capture, named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.integrations.caches import cache_switch
from fxsplit.measure import formulation
from fxsplit.measure.profile import measure
from fxsplit.passes.batching import Batching
from fxsplit.planning.goal import first_site
from fxsplit.planning.step import step_of
from fxsplit.plans import Plan
from fxsplit.plans.paths import is_within
from fxsplit.ranks.choice import choose
from fxsplit.ranks.mesh import Mesh, Topology, all_meshes
from fxsplit.ranks.mesh_options import MeshOptions
from fxsplit.ranks.mesh_plan import MeshPlan
from fxsplit.ranks.refusals import check_program, refusal
from fxsplit.ranks.site_chain import chain_values, join_sites
from fxsplit.ranks.stages import Dependencies, Staging
from fxsplit.ranks.tensor_groups import Group, find_groups, sharded_dims
from fxsplit.ranks.traits import SiteTraits, traits_of
from fxsplit.ranks.workload import Arrangement, Measured, Workload

_MAX_AUTOMATIC_MICROBATCHES = 64


class Study:
    """All that one rank can find out alone: the model's graph, the meshes that suit it, and its costs here."""

    def __init__(self, model: nn.Module, inputs: Inputs, options: MeshOptions, world_size: int) -> None:
        self._model, self._options = model, options
        step = step_of(model, _trace(model, inputs, options.own.devices[0].location), options.own)
        self._program = program = step.program
        self._dependencies = Dependencies(program)
        self._obstacle = self._dependencies.obstacle(step.batching)
        self._step = replace(step, batching=Batching()) if self._obstacle else step
        self._chain, self._joined_at = join_sites(self._step)
        self._groups = _groups(program, options)
        self._goal = solve.Goal(recompute=program.training and options.own.recompute, stages=self._stages_by_hand())
        self.meshes = self._find_meshes(world_size)
        self._shardings = _shardings(model, options.data_parallel)
        self.problems, self._traits = self._measure()

    @property
    def time_s(self) -> float:
        """For a step of the whole model on this rank."""
        costs = [cost for problem in self.problems.values() for site in problem.sites if (cost := site.costs[0])]
        return sum(cost.forward_s + cost.backward_s for cost in costs)

    def plan(self, measured: Sequence[Measured], topology: Topology) -> MeshPlan:
        """``measured`` has the ``problems`` of each kind of rank."""
        arrangements = [
            Arrangement(mesh, sharded)
            for mesh in self.meshes
            for sharded in (self._shardings if mesh.dp > 1 else [False])
        ]
        choices, solution = choose(Workload(measured, self._traits, topology), arrangements, self._goal)
        stage_of = {site: index for index, stage in enumerate(solution.stages) for site in stage.sites}
        stages = [stage_of[site] for site in self._joined_at]
        groups = self._groups if choices[0].mesh.tp > 1 else []
        return MeshPlan(
            choices=tuple(choices),
            pipeline=Plan(
                model=type(self._model).__name__,
                inputs=tuple(f"{node.target}: {info(node)}" for node in self._program.inputs),
                objective="time",
                weights={},
                solution=solution,
                batch_size=self._step.batching.example,
                mixing=self._obstacle,
            ),
            stages={site.name: stage for site, stage in zip(self._step.sites, stages, strict=True)},
            holders=self._holders(stages),
            dims=sharded_dims(groups),
            groups=tuple(tuple(group.layers) for group in groups),
        )

    def _measure(self) -> tuple[Measured, list[SiteTraits]]:
        step, forced = self._chain, self._options.own.microbatches
        most = min(step.batching.example if step.batching.divisions else 1, forced or _MAX_AUTOMATIC_MICROBATCHES)
        counts = [most] if forced else sorted({most, *(2**power for power in range(most.bit_length()))})
        alone = formulation.Cluster((solve.DeviceSpec("", 0),), ((SHARED_MEMORY,),), None)
        with torch.inference_mode(False), torch.enable_grad(), private.without_autocast():
            profiles = measure(step.program, step.batching, self._options.own.devices, sorted({1, *counts}))
        values = tuple(chain_values(step, self._dependencies))
        stated = [replace(each, values=values) for each in formulation.formulate(step, alone, profiles, counts)]
        return dict(zip(counts, stated, strict=True)), traits_of(step, self._groups, profiles[0])

    def _find_meshes(self, world_size: int) -> list[Mesh]:
        asked = [self._options.mesh] if self._options.mesh else list(all_meshes(world_size))
        objections = {tp: _objection_to_tp(self._groups, tp) for tp in {mesh.tp for mesh in asked}}
        faults = {mesh: objections[mesh.tp] or self._objection_to_pp(mesh.pp) for mesh in asked}
        if all(faults.values()):
            raise FxsplitError(faults[asked[0]])
        return [mesh for mesh in asked if not faults[mesh]]

    def _objection_to_pp(self, pp: int) -> str | None:
        if pp > len(self._chain.sites):
            return f"pp={pp} needs as many layers with parameters, and the model has {len(self._chain.sites)}."
        if self._goal.stages and pp != len(self._goal.stages):
            return f"split_at makes {len(self._goal.stages)} stages, which does not divide the number of ranks."
        return None

    def _stages_by_hand(self) -> tuple[solve.Stage, ...] | None:
        if (cuts := self._options.own.split_at) is None:
            return None
        starts, end = [0], len(self._chain.sites)
        for cut in cuts:
            # A cut inside a joined site moves to its end.
            site = first_site(cut, self._step, self._options.own)
            starts.append(self._joined_at[site - 1] + 1 if site else 0)
            if not starts[-2] < starts[-1] < end:
                raise FxsplitError(f"The cut at {cut} leaves a stage without parameters, or is out of running order.")
        return tuple(solve.Stage((stage,), tuple(range(*span))) for stage, span in enumerate(pairwise([*starts, end])))

    def _holders(self, stages: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Every stage that may read a tensor: a later call may be pipelined or not."""
        step, last = self._step, max(stages)
        stage_of = {node: stage for site, stage in zip(step.sites, stages, strict=True) for node in site.nodes}
        stagings = [
            Staging(self._program, self._dependencies, batching, step.sites, stage_of, last)
            for batching in (step.batching, Batching())
        ]
        read = [{name for each in stagings for name in each.tensors(stage)} for stage in range(last + 1)]
        return {
            name: tuple(stage for stage, names in enumerate(read) if name in names) or (own,)
            for held, own in zip(step.weights, stages, strict=True)
            for name in held
        }


def _trace(model: nn.Module, inputs: Inputs, device: torch.device) -> Program:
    with cache_switch(model)():
        program = capture(model, lambda *args, **kwargs: model(*args, **kwargs), inputs, device).program
    if program.rejected:
        raise FxsplitError(f"The model rejects the example inputs: it {program.fallback_reasons[0]}") from program.error
    if program.fallback_reasons:
        raise refusal(program.fallback_reasons[0])
    check_program(program, {name for name, _ in named_tensors(model)})
    return program


def _groups(program: Program, options: MeshOptions) -> list[Group]:
    paths = options.tensor_parallel
    if paths is None:
        return find_groups(program)
    groups = find_groups(program, lambda name: any(is_within(name, path) for path in paths))
    divided = sharded_dims(groups)
    for path in paths:
        if not any(is_within(name, path) for name in divided):
            possible = "; ".join(map(str, find_groups(program)[:4])) or "none"
            raise FxsplitError(
                f"tensor_parallel names {path}, which cannot be divided with the other layers named. Name all of "
                f"some linear layers with only elementwise work or attention between them. Found: {possible}."
            )
    return groups


def _objection_to_tp(groups: Sequence[Group], tp: int) -> str | None:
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


def _shardings(model: nn.Module, asked: str) -> list[bool]:
    """Whether ``dp`` may shard the weights, or replicate them, or either."""
    scalar = next((name for name, each in model.named_parameters() if not each.dim()), None)
    is_mixed = len({each.dtype for each in model.parameters()}) > 1
    if asked == "sharded" and (scalar or is_mixed):
        fault = f"{scalar}, a scalar" if scalar else "parameters of several dtypes"
        raise FxsplitError(f'fully_shard cannot shard {fault}. Use data_parallel="replicated".')
    if asked == "auto":
        return [False] if scalar or is_mixed else [True, False]
    return [asked == "sharded"]
