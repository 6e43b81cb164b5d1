"""Turns a call into this rank's engine, in step with the other ranks."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Node

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program
from fxsplit.capture.program_cache import ProgramCache
from fxsplit.capture.sizes import Shapes, read_sizes
from fxsplit.capture.tracing import Capture, capture
from fxsplit.errors import FxsplitError, warn
from fxsplit.integrations.caches import cache_switch
from fxsplit.lower.builder import may_draw
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching
from fxsplit.passes.simplify import simplified
from fxsplit.passes.sites import find_sites
from fxsplit.ranks.engine import Engine, RankContext, RankStage
from fxsplit.ranks.mesh_plan import MeshPlan
from fxsplit.ranks.refusals import check_program, refusal
from fxsplit.ranks.stages import Dependencies, Staging, stages_of_ranks, written_tensors
from fxsplit.ranks.tensor_shards import shard
from fxsplit.ranks.world import World
from fxsplit.runtime.batch import Batch

#: Each engine keeps buffers for all that it receives in a step.
_MAX_ENGINES = 3
_SAMPLED_ELEMENTS = 1024


@dataclass(frozen=True, eq=False)
class RankProgram:
    """A program, ready for this rank.

    Attributes:
        trained: The parameters that get a gradient, on any rank.
        written: The buffers that it changes.
    """

    program: Program
    stage: RankStage
    trained: list[str]
    written: list[str]
    is_random: bool


class Calls:
    """The programs of a model, and the engines for their latest sizes."""

    def __init__(self, model: nn.Module, plan: MeshPlan, options: Options, world: World, mesh: DeviceMesh) -> None:
        self._model, self._plan, self._options, self._world, self._mesh = model, plan, options, world, mesh
        self._without_caches = cache_switch(model)
        self._caches: dict[str, ProgramCache] = {}
        self._engines: dict[tuple[RankProgram, Shapes], Engine] = {}

    def begin(
        self, function: Callable[..., Any], inputs: Inputs, check: Callable[[RankProgram], None]
    ) -> tuple[RankProgram, Engine, RankContext]:
        """Every call starts with one small exchange, so that a fault on any rank raises on all."""
        try:
            compiled = self._compile(function, inputs)
            batch = _fingerprint(inputs) if self._plan.mesh.dp < self._world.size else 0
            check(compiled)
        except Exception as error:
            self._world.gather_numbers(1, 0, 0, 0, 0)
            self._world.share_failure(error)
            raise
        key = compiled, inputs.shapes
        seed = int(torch.randint(1 << 62, (), device="cpu")) if compiled.is_random else 0
        work = zlib.crc32(str((function.__name__, compiled.trained, compiled.written)).encode())
        rows = self._world.gather_numbers(0, key not in self._engines, seed, batch, work)
        failed, is_new, seeds, batches, works = zip(*rows, strict=True)
        if any(failed):
            self._world.share_failure(None)
        replicas = self._mesh.mesh.transpose(0, 1).flatten(1).tolist()
        _check_agreement(replicas, batches, works)
        dp_rank = self._mesh.get_local_rank("dp")
        context = self._context(compiled, inputs, hash((seeds[replicas[dp_rank][0]], dp_rank)))
        engine = self._engines.pop(key, None)
        if engine is None or any(is_new[rank] for rank in replicas[dp_rank]):
            engine = Engine(compiled.stage, context)
        self._engines = dict([*self._engines.items(), (key, engine)][-_MAX_ENGINES:])
        return compiled, engine, context

    def _compile(self, function: Callable[..., Any], inputs: Inputs) -> RankProgram:
        def trace(inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
            return capture(self._model, function, inputs, self._world.device, earlier=earlier)

        with self._without_caches():
            entry = self._caches.setdefault(function.__name__, ProgramCache()).lookup(inputs, trace)
        if not entry.signature and not inputs.opaque:
            # The cache has given up tracing, and ranks have no eager mode to fall back on.
            warn(f"The model {entry.reason}, and is traced again each time. Pass numbers that change as tensors.")
            del self._caches[function.__name__]
            return self._compile(function, inputs)
        if entry.program is None:
            raise refusal(entry.reason)
        if RankProgram not in entry.built:
            entry.built[RankProgram] = self._build(simplified(entry.program))
        if entry.effects:
            entry.effects(*inputs.tensors)
        return entry.built[RankProgram]

    def _build(self, program: Program) -> RankProgram:
        plan, pipeline = self._plan, self._mesh["pp"]
        check_program(program, plan.holders)
        program, sharded = shard(program, plan.dims, self._mesh["tp"])
        dependencies, sites = Dependencies(program), find_sites(program, self._options.keep_together)
        stage_of = stages_of_ranks(sites, dependencies, plan.stages, plan.holders)
        staging = Staging(
            program, dependencies, self._batching(program, dependencies), sites, stage_of, plan.mesh.pp - 1
        )
        _check_holders(staging, plan)
        recompute = plan.pipeline.solution.stages[pipeline.get_local_rank()].recompute
        tp_rank = self._mesh.get_local_rank("tp")

        def draw_key(node: Node) -> str:
            return f"{node.name} {tp_rank * (node.name in sharded)}"

        stage = RankStage(staging, pipeline, self._options.devices[0], draw_key, recompute=recompute)
        trained = [
            str(node.target) for node in program.graph.nodes if node.op == "get_attr" and node in stage.differentiated
        ]
        return RankProgram(program, stage, trained, written_tensors(program), any(map(may_draw, program.ops)))

    def _batching(self, program: Program, dependencies: Dependencies) -> Batching:
        if self._count == 1:
            return Batching()
        batching = find_batching(program)
        if (obstacle := dependencies.obstacle(batching)) is None:
            return batching
        warn(
            f"The batch passes through the stages whole, not in {self._count} micro-batches: {obstacle} can mix "
            "samples. The results are exact."
        )
        return Batching()

    @property
    def _count(self) -> int:
        return self._options.microbatches or self._plan.choice.microbatches

    def _context(self, compiled: RankProgram, inputs: Inputs, seed: int) -> RankContext:
        batch, batching = Batch(read_sizes(compiled.program.symbols, *inputs.tensors)), compiled.stage.staging.batching
        rows = batch.divided(batching.size if batching.divisions else 1, self._count).rows
        return RankContext(batch.sizes, rows, seed=seed)


def _fingerprint(inputs: Inputs) -> int:
    """Of the shapes and some elements of each input. Reading all would take as long as a small step."""
    crc = zlib.crc32(str(inputs.shapes).encode())
    for tensor in inputs.tensors:
        sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_ELEMENTS | 1]
        crc = zlib.crc32(sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data, crc)
    return crc


def _check_agreement(replicas: Sequence[Sequence[int]], batches: Sequence[int], works: Sequence[int]) -> None:
    if other := next((rank for rank, work in enumerate(works) if work != works[0]), None):
        raise FxsplitError(
            f"Ranks 0 and {other} made different calls, or their calls train different parameters. "
            "Every rank must make the same calls, in the same order and mode."
        )
    for dp_rank, (first, *others) in enumerate(replicas):
        if other := next((rank for rank in others if batches[rank] != batches[first]), None):
            raise FxsplitError(
                f"Ranks {first} and {other} both have dp_rank {dp_rank}, but were given different batches. Divide the "
                "data by model.dp_rank and model.dp_size, and seed any random augmentation by model.dp_rank."
            )


def _check_holders(staging: Staging, plan: MeshPlan) -> None:
    for stage in range(plan.mesh.pp):
        for name in sorted(staging.tensors(stage) & plan.holders.keys()):
            if stage not in plan.holders[name]:
                raise FxsplitError(
                    f"This call needs {name} in stage {stage}, and the plan has it in stage {plan.holders[name][0]}. "
                    "Compile with example inputs that take the same path through the model, in the same mode."
                )
    for name in written_tensors(staging.program):
        if len(plan.holders[name]) > 1:
            raise FxsplitError(
                f"The model changes the buffer {name}, which several stages use. "
                "Name the module that holds all its uses in keep_together=, or use pp=1."
            )
