"""Lowers one rank's share of a program, by the job's plan."""

from __future__ import annotations

import functools

from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Node

from fxsplit.capture.program import Program, base_of, has_gradient, writes, written_bases
from fxsplit.errors import FxsplitError, warn
from fxsplit.lower.builder import may_draw
from fxsplit.lower.partition import Place, assign_stages
from fxsplit.lower.stage import lower_stage
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching
from fxsplit.passes.linearity import is_linear
from fxsplit.passes.placements import shares_in
from fxsplit.passes.regions import checkpoint_regions, recompute_regions
from fxsplit.passes.sites import Site, find_sites
from fxsplit.ranks.stages import Dependencies, Staging
from fxsplit.ranks.study import MeshPlan
from fxsplit.ranks.tensor_shards import shard


class RankProgram:
    """This rank's ``prelude``, ``body`` and ``tail``, which ``ranks.stages`` describes.

    Attributes:
        entering: What the body receives from the rank before.
        shares: Where the samples are in each tensor that is divided into micro-batches.
        differentiated: The nodes that the loss's gradient reaches. ``trained`` names the parameters among them.
        written: The buffers that the program changes, on any rank.
        is_linear: Whether the loss's gradient for each sample is known before the forward pass.
    """

    def __init__(self, program: Program, plan: MeshPlan, options: Options, mesh: DeviceMesh) -> None:
        program, sharded = shard(program, plan.dims, mesh["tp"])
        self.program, self.pipeline, self.device = program, mesh["pp"], options.devices[0].location
        self.index = stage = self.pipeline.get_local_rank()
        self.is_last = stage == plan.mesh.pp - 1
        self.count = options.microbatches or plan.choices[0].microbatches
        dependencies, sites = Dependencies(program), find_sites(program, options.keep_together)
        batching, mixing = dependencies.runnable(find_batching(program) if self.count > 1 else Batching())
        if mixing:
            warn(f"The batch passes whole, not in {self.count} micro-batches: {mixing} can mix samples. That is exact.")
        staging = Staging(dependencies, batching, _planned_stages(plan, sites, dependencies), plan.mesh.pp - 1)
        self.written = sorted(str(node.target) for node in written_bases(program.graph) if node.op == "get_attr")
        _check_holders(staging, self.written, plan)

        recomputes = plan.pipeline.solution.stages[stage].recompute
        regions = recompute_regions(program, sites) if recomputes else checkpoint_regions(program)
        regions = {node: region for node, region in regions.items() if node in staging.bodies}
        places = {node: Place(stage, options.devices[0], regions.get(node)) for node in program.ops}
        # The ranks of tp draw the same numbers for a whole tensor, and different ones for their own shards.
        keys = {name: f"{name} {mesh.get_local_rank('tp')}" for name in sharded}
        lower = functools.partial(lower_stage, draw_key=lambda node: keys.get(node.name, node.name))
        self.body = lower(staging.body(stage), places, batching.divisions, outputs=staging.leaving(stage))
        tail, results = (staging.tail, program.output.all_input_nodes) if self.is_last else ([], [])
        self.tail, needed = lower(tail, places, {}, outputs=results), staging.prelude(stage)
        read = [node for node in dict.fromkeys([*self.body.inputs, *self.tail.inputs]) if node in needed]
        self.prelude = lower([node for node in program.ops if node in needed], places, {}, outputs=read)

        self.batching, self.entering = batching, staging.leaving(stage - 1)
        self.shares = shares_in({node: batching.divisions[node] for node in staging.bodies if batching.divisions})
        self.differentiated = _differentiated(program) if program.training else set()
        self.trained = {str(node.target) for node in self.differentiated if node.op == "get_attr"}
        self.is_linear = program.training and is_linear(program, list(staging.bodies), staging.tail)
        self.is_random = any(map(may_draw, program.ops))


def _planned_stages(plan: MeshPlan, sites: list[Site], dependencies: Dependencies) -> dict[Node, int]:
    """The stage of each op. A site that the plan does not know goes where its operands and weights are."""

    def choose(site: Site, earliest: int) -> int:
        if site.name in plan.stages:
            return max(earliest, plan.stages[site.name])
        before = (each for node in site.nodes for each in dependencies.before[node])
        held = (plan.holders.get(str(node.target), ()) for node in before if node.op == "get_attr")
        return max([earliest, *(min((each for each in stages if each >= earliest), default=0) for stages in held)])

    stages = assign_stages(sites, lambda node: dependencies.before[node] & dependencies.staged, choose)
    return {node: stage for site, stage in zip(sites, stages, strict=True) for node in site.nodes}


def _check_holders(staging: Staging, written: list[str], plan: MeshPlan) -> None:
    for stage in range(plan.mesh.pp):
        for name in sorted(staging.tensors(stage) & plan.holders.keys()):
            if stage not in plan.holders[name]:
                raise FxsplitError(
                    f"This call needs {name} in stage {stage}, and the plan has it in stage {plan.holders[name][0]}. "
                    "Compile with example inputs that take the same path through the model, in the same mode."
                )
    if shared := [name for name in written if len(plan.holders[name]) > 1]:
        raise FxsplitError(
            f"The model changes the buffer {shared[0]}, which several stages use. "
            "Name the module that holds all its uses in keep_together=, or use pp=1."
        )


def _differentiated(program: Program) -> set[Node]:
    tracked = {node for node in program.graph.nodes if has_gradient(node)}
    # Writing such a value into a tensor makes that tensor and its views require gradients, with no edge to show it.
    writers = set(filter(writes, tracked))
    written, found = set(map(base_of, writers)), {program.output, *writers}
    for node in reversed(program.graph.nodes):
        if not found.isdisjoint(node.users) and (node in tracked or base_of(node) in written):
            found.add(node)
    return found
