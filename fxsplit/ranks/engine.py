"""One rank's stage of a program, run by ``torch.distributed.pipelining``.

The engine moves tensors and orders the work. It sees neither the inputs nor the loss: each rank cuts its own
micro-batches, and the last one starts each backward with that micro-batch's share of the exact gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.fx import Node

from fxsplit.capture.program import info
from fxsplit.devices import Device
from fxsplit.lower.stage import DrawKey
from fxsplit.passes.linearity import is_linear
from fxsplit.passes.placements import shares_in
from fxsplit.ranks.flat_values import FlatValue, without_gradient
from fxsplit.ranks.given_gradients import deliver
from fxsplit.ranks.stages import Staging, differentiated
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.stage_graph import StageGraph

Values = dict[Node, torch.Tensor]


@dataclass(frozen=True)
class RankContext(Batch):
    """Draws depend on the seed and the op alone, so ranks that repeat an op draw the same numbers."""

    seed: int = 0

    def call(self, stage: StageGraph, values: Values, microbatch: int = 0) -> Values:
        outputs = stage.run([values[node] for node in stage.inputs], self, microbatch, hash((self.seed, microbatch)))
        return dict(zip(stage.outputs, outputs, strict=True))


class RankStage:
    """What this rank runs of one program."""

    def __init__(
        self, staging: Staging, mesh: DeviceMesh, device: Device, draw_key: DrawKey, *, recompute: bool
    ) -> None:
        self.staging, self.mesh, self.device = staging, mesh, device.location
        self.index, program = mesh.get_local_rank(), staging.program
        self.is_last = self.index == staging.last
        self.prelude, self.body, self.tail = staging.emit(self.index, device, draw_key, recompute=recompute)
        self.entering = staging.leaving(self.index - 1)
        self.differentiated = differentiated(program) if program.training else set()
        #: Whether the loss's gradient for each sample is known before the forward pass.
        self.is_linear = bool(staging.tail) and is_linear(program, staging.pipelined, staging.tail)
        divisions = staging.batching.divisions
        self.shares = shares_in({node: divisions[node] for node in staging.pipelined if divisions})


class Engine:
    """A stage at one set of sizes. All ranks of a pipeline must make theirs at the same call."""

    def __init__(self, stage: RankStage, context: RankContext) -> None:
        self.stage, self._turn, self._count = stage, _Turn(), len(context.rows)
        rows = context.rows
        nodes = (*stage.entering, *stage.body.outputs)
        self.shapes = [
            {node: context.shape(node, stage.shares.get(node), part) for node in nodes} for part in range(len(rows))
        ]
        self.flat_values = {
            node: FlatValue(math.prod(self.shapes[0][node]), info(node).dtype, node in stage.differentiated)
            for node in nodes
        }
        training = stage.staging.program.training
        nothing = (torch.empty(1, device="meta"),)
        pipeline_stage = PipelineStage(
            self._turn,
            stage.index,
            stage.mesh.size(),
            stage.device,
            input_args=self._described(stage.entering) or nothing,
            output_args=nothing if stage.is_last else self._described(stage.body.outputs) or nothing,
            group=stage.mesh.get_group(),
        )
        interleaves = training and stage.is_linear and len(rows) >= stage.mesh.size()
        self._schedule = (Schedule1F1B if interleaves else ScheduleGPipe)(
            pipeline_stage, len(rows), loss_fn=(lambda seed, _: seed.sum()) if training else None, scale_grads=False
        )

    def run(self, context: RankContext, sources: Values) -> Values:
        """The program's results, on the last rank. In training, gradients are left in the ``.grad`` of ``sources``."""
        stage = self.stage
        made = context.call(stage.prelude, sources)
        # All micro-batches share these, so their own backward runs once, at the end.
        shared = {node: _leaf(value) if node.op == "call_function" else value for node, value in made.items()}
        step = _Step(self, context, shared)
        self._turn.function = step.microbatch
        try:
            nothing = torch.empty(self._count, device=stage.device)
            self._schedule.step(*[nothing] * (stage.index == 0), target=nothing, return_outputs=False)
        finally:
            self._turn.function = None
        if roots := [node for node in made if shared[node] is not made[node] and shared[node].grad is not None]:
            torch.autograd.backward([made[node] for node in roots], [shared[node].grad for node in roots])
        return step.results

    def _described(self, nodes: Sequence[Node]) -> tuple[torch.Tensor, ...]:
        return tuple(self.flat_values[node].described() for node in nodes)


class _Turn(nn.Module):
    function: Callable[..., Any] | None = None

    def forward(self, *received: torch.Tensor) -> Any:
        assert self.function is not None
        return self.function(received)


class _Step:
    """One call. Both schedules run the micro-batches in order."""

    def __init__(self, engine: Engine, context: RankContext, shared: Values) -> None:
        self.results: Values = {}
        self._stage, self._shapes, self._context, self._shared = engine.stage, engine.shapes, context, shared
        self._flat_values = engine.flat_values
        self._training = self._stage.staging.program.training
        self._next = 0
        self._outputs: list[Values] = []
        self._gradients: list[list[torch.Tensor | None]] = [[] for _ in context.rows]
        self._knows_gradients = self._training and self._stage.is_last and self._stage.is_linear
        if self._knows_gradients:
            self._differentiate({node: self._zeros(node) for node in self._stage.body.outputs})

    def microbatch(self, received: Sequence[torch.Tensor]) -> Any:
        stage, part = self._stage, self._next
        self._next += 1
        shapes = self._shapes[part]
        values = {
            node: self._part(node, self._shared[node], part) for node in stage.body.inputs if node in self._shared
        }
        for node, flat in zip(stage.entering, received, strict=False):
            values[node] = self._flat_values[node].unpack(flat, shapes[node])
        if not stage.entering:
            without_gradient(received[0])
        outputs = self._context.call(stage.body, values, part)
        if not stage.is_last:
            packed = tuple(self._flat_values[node].pack(output) for node, output in outputs.items())
            return packed or torch.zeros(1, device=stage.device)
        self._outputs.append({node: output.detach() for node, output in outputs.items()})
        if self._next == len(self._context.rows):
            self._finish()
        # Some versions of torch check this against the shape that the stage declared.
        return deliver(list(outputs.values()), self._gradients[part], stage.device).view(1)

    def _finish(self) -> None:
        stage = self._stage
        whole = {node: self._join(node, [each[node] for each in self._outputs]) for node in stage.body.outputs}
        if self._training and not self._knows_gradients:
            results = self._differentiate(whole)
        else:
            with torch.no_grad():
                results = self._context.call(stage.tail, self._shared | whole)
        self.results = {node: result.detach() for node, result in results.items()}

    def _differentiate(self, whole: Values) -> Values:
        """Run the tail and its backward, and set aside each micro-batch's gradients."""
        whole = {node: value.requires_grad_(node in self._stage.differentiated) for node, value in whole.items()}
        results = self._context.call(self._stage.tail, self._shared | whole)
        torch.autograd.backward(list(results.values()))
        for part, gradients in enumerate(self._gradients):
            gradients += [
                None if each.grad is None else self._part(node, each.grad, part) for node, each in whole.items()
            ]
        return results

    def _zeros(self, node: Node) -> torch.Tensor:
        return torch.zeros(self._context.shape(node), dtype=info(node).dtype, device=self._stage.device)

    def _part(self, node: Node, whole: torch.Tensor, part: int) -> torch.Tensor:
        share = self._stage.shares.get(node)
        return self._context.split(whole, share)[part] if share else whole

    def _join(self, node: Node, parts: list[torch.Tensor]) -> torch.Tensor:
        return self._context.join(parts, self._stage.shares[node]) if len(parts) > 1 else parts[0]


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
