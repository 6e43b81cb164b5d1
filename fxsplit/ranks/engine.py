"""Runs one rank's share of a program with ``torch.distributed.pipelining``.

torch's schedule moves tensors and orders the work. It sees neither the inputs nor the loss: each rank cuts its own
micro-batches, and the last one starts each backward with that micro-batch's share of the exact gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.fx import Node

from fxsplit._compat import torch_private as private
from fxsplit.capture.program import info
from fxsplit.capture.sizes import read_sizes
from fxsplit.ranks.flat_values import FlatValue, without_gradient
from fxsplit.ranks.rank_program import RankProgram
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.stage_graph import StageGraph

Values = dict[Node, torch.Tensor]


class Engine:
    """A rank's program at the sizes of ``inputs``. All ranks of a pipeline must make theirs at the same call."""

    def __init__(self, own: RankProgram, inputs: Sequence[torch.Tensor]) -> None:
        samples = own.batching.size if own.batching.divisions else 1
        self.own, self.batch = own, Batch(read_sizes(own.program.symbols, *inputs)).divided(samples, own.count)
        self.count, nodes = len(self.batch.rows), (*own.entering, *own.body.outputs)
        shapes = {n: [self.batch.shape(n, own.shares.get(n), part) for part in range(self.count)] for n in nodes}
        self.flat = {node: FlatValue(shapes[node], info(node).dtype, node in own.differentiated) for node in nodes}
        # torch wants every stage to take and to return a tensor.
        nothing = (torch.empty(1, device="meta"),)
        taken = tuple(self.flat[node].described for node in own.entering) or nothing
        sent = tuple(self.flat[node].described for node in own.body.outputs if not own.is_last) or nothing
        stages, group = own.pipeline.size(), own.pipeline.get_group()
        self._stage = PipelineStage(nn.Identity(), own.index, stages, own.device, taken, sent, group=group)
        schedule = Schedule1F1B if own.is_linear and self.count >= stages else ScheduleGPipe
        loss_fn = (lambda anchor, _: anchor.sum()) if own.program.training else None
        self._schedule = schedule(self._stage, self.count, loss_fn=loss_fn, scale_grads=False)

    def run(self, inputs: Sequence[torch.Tensor], seed: int, held: Mapping[Any, torch.Tensor]) -> Values:
        """The program's results, on the last rank. In training, gradients are left in the ``.grad`` of ``held``."""
        own, tensors = self.own, {**self.own.program.tensors, **held}
        given = dict(zip(own.program.inputs, inputs, strict=True))
        sources = {node: given[node] if node in given else tensors[str(node.target)] for node in own.prelude.inputs}
        nothing = torch.empty(self.count, device=own.device)
        # Autocast's casts are nodes of the graph.
        with private.without_autocast():
            step = self._stage.submod = _Step(self, {node: each.to(own.device) for node, each in sources.items()}, seed)
            try:
                self._schedule.step(*[nothing] * (own.index == 0), target=nothing, return_outputs=False)
            finally:
                self._stage.submod = nn.Identity()
            return step.finish()


class _Step(nn.Module):
    """One call. The schedule calls ``forward`` for each micro-batch, in order."""

    def __init__(self, engine: Engine, sources: Values, seed: int) -> None:
        super().__init__()
        self._own, self._batch, self._flat, self._seed = engine.own, engine.batch, engine.flat, seed
        self._next, self._results = 0, Values()
        self._outputs: list[Values] = []
        self._gradients: list[list[torch.Tensor | None]] = [[] for _ in range(engine.count)]
        # All micro-batches read the prelude's results, so those are detached, and its backward runs once, at the end.
        prelude = self._run(self._own.prelude, sources)
        self._made = {node: value for node, value in prelude.items() if value.grad_fn and node.op == "call_function"}
        self._shared = prelude | {node: value.detach().requires_grad_() for node, value in self._made.items()}
        if self._own.is_last and self._own.is_linear:
            # A linear loss has the same gradient at any values, so zeros can stand in for the body's results.
            self._differentiate({node: self._zeros(node) for node in self._own.body.outputs})

    def forward(self, *received: torch.Tensor) -> Any:
        own, part = self._own, self._next
        self._next += 1
        values = {node: self._part(node, self._shared[node], part) for node in own.body.inputs if node in self._shared}
        values |= {
            node: self._flat[node].unpack(flat, part) for node, flat in zip(own.entering, received, strict=False)
        }
        if not own.entering:
            without_gradient(received[0])
        outputs = self._run(own.body, values, part)
        if not own.is_last:
            packed = tuple(self._flat[node].pack(output) for node, output in outputs.items())
            return packed or torch.zeros(1, device=own.device)
        self._outputs.append({node: output.detach() for node, output in outputs.items()})
        if self._next == len(self._gradients):
            whole = {node: self._join(node, [each[node] for each in self._outputs]) for node in outputs}
            differentiates = own.program.training and not own.is_linear
            with torch.set_grad_enabled(differentiates):
                results = self._differentiate(whole) if differentiates else self._run(own.tail, self._shared | whole)
            self._results = {node: result.detach() for node, result in results.items()}
        # Some versions of torch check this against the shape that the stage declared.
        return with_gradients(list(outputs.values()), self._gradients[part], own.device).view(1)

    def finish(self) -> Values:
        if roots := [node for node in self._made if self._shared[node].grad is not None]:
            torch.autograd.backward([self._made[node] for node in roots], [self._shared[node].grad for node in roots])
        return self._results

    def _run(self, graph: StageGraph, values: Values, part: int = 0) -> Values:
        outputs = graph.run([values[node] for node in graph.inputs], self._batch, part, hash((self._seed, part)))
        return dict(zip(graph.outputs, outputs, strict=True))

    def _differentiate(self, whole: Values) -> Values:
        """Run the tail and its backward, and set aside each micro-batch's gradients."""
        whole = {node: value.requires_grad_(node in self._own.differentiated) for node, value in whole.items()}
        results = self._run(self._own.tail, self._shared | whole)
        torch.autograd.backward(list(results.values()))
        for part, gradients in enumerate(self._gradients):
            gradients += [None if each.grad is None else self._part(at, each.grad, part) for at, each in whole.items()]
        return results

    def _zeros(self, node: Node) -> torch.Tensor:
        return torch.zeros(self._batch.shape(node), dtype=info(node).dtype, device=self._own.device)

    def _part(self, node: Node, whole: torch.Tensor, part: int) -> torch.Tensor:
        return self._batch.split(whole, share)[part] if (share := self._own.shares.get(node)) else whole

    def _join(self, node: Node, parts: list[torch.Tensor]) -> torch.Tensor:
        return self._batch.join(parts, self._own.shares[node]) if len(parts) > 1 else parts[0]


def with_gradients(tensors: Sequence[torch.Tensor], gradients: list[Any], device: torch.device) -> torch.Tensor:
    """A scalar whose backward gives ``tensors`` whatever is in ``gradients`` by then."""
    return _WithGradients.apply(gradients, torch.zeros((), device=device, requires_grad=True), *tensors)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Any], anchor: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Autograd copies a gradient that anything else still holds.
        gradients, ctx.gradients[:] = tuple(ctx.gradients), []
        return None, None, *gradients
