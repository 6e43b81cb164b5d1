"""A pipeline as one differentiable op, so that the user's plain ``loss.backward()`` drives it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from cost_models.actions import Schedule, ScheduleKind
from cost_models.schedule import make_schedule
from fxsplit._compat import torch_private as private
from fxsplit._compat.dynamo import entry_point
from fxsplit.capture.program import info
from fxsplit.runtime.accumulation import accumulating_in_place
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.current import restored_on_error
from fxsplit.runtime.interpreter import Interpreter
from fxsplit.runtime.tapes import Blank, Gradients, anchor, deferred
from fxsplit.runtime.wiring import Wiring

#: The inputs that are autograd's leaves, such as parameters, by their number.
Leaves = dict[int, torch.Tensor]


class Pipeline(nn.Module):
    """Takes and returns tensors of the whole batch, and runs its stages on micro-batches in between."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__()
        self.wiring = wiring
        self._schedules: dict[tuple[int, ScheduleKind], Schedule] = {}

    def schedule(self, batch: Batch, kind: ScheduleKind) -> Schedule:
        key = len(batch.rows), kind
        if key not in self._schedules:
            schedule = make_schedule(self.wiring.costs, *key)
            self._schedules[key] = schedule.unwinding() if self.wiring.carries else schedule
        return self._schedules[key]

    def forward(self, batch: Batch, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with restored_on_error(_locations(self.wiring, inputs)):
            if torch.is_grad_enabled() and any(result.requires_grad for result in self.wiring.results):
                results = _Flush.apply(self, batch, _leaves(inputs), anchor(), *_shielded(self.wiring, inputs))
                # With a node of its own, a result's hooks run only in a backward pass that reaches that result.
                return [result.view_as(result) for result in results] if len(results) > 1 else results
            interpreter = Interpreter(self.wiring, batch, inputs, training=False)
            interpreter.feed(inputs)
            interpreter.run(self.schedule(batch, "inference").actions)
            return [tensor for tensor, _ in interpreter.results()]


def interleave(
    pipeline: Pipeline, tail: GraphModule, batch: Batch, inputs: Sequence[torch.Tensor], others: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Run forward and backward in 1F1B order, and return the loss.

    ``tail(batch, *results, *others)`` makes the loss from the results of ``pipeline(batch, *inputs)``, and must be
    linear in them.
    """
    wiring, leaves = pipeline.wiring, _leaves(inputs)
    results: list[torch.Tensor] = []

    def step(gradients: Gradients) -> Gradients:
        interpreter = Interpreter(wiring, batch, inputs, training=True)
        with restored_on_error(_locations(wiring, inputs)):
            with accumulating_in_place(interpreter.shared, leaves):
                interpreter.feed(inputs)
                interpreter.feed_gradients(gradients)
                interpreter.run(pipeline.schedule(batch, "1f1b").actions)
            results.extend(tensor for tensor, _ in interpreter.results())
            return interpreter.input_gradients()

    blanks = [
        Blank(batch.shape(each.node), info(each.node).dtype, each.device, each.requires_grad) for each in wiring.results
    ]
    tail.forward(batch, *deferred(blanks, step, *_shielded(wiring, inputs)), *others)[0].backward()
    with torch.no_grad():
        return tail.forward(batch, *results, *others)[0]


def _leaves(inputs: Sequence[torch.Tensor]) -> Leaves:
    return {value: tensor for value, tensor in enumerate(inputs) if tensor.is_leaf and tensor.requires_grad}


def _locations(wiring: Wiring, inputs: Sequence[torch.Tensor]) -> frozenset[torch.device]:
    return wiring.locations.union(inputs[value].device for value in wiring.divided)


def _shielded(wiring: Wiring, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Put a node of each device's own before its parameters, if torch would otherwise warn about their stream."""
    if not private.WARNS_OF_OTHER_DEVICES_STREAMS:
        return inputs
    shielded, leaves = list(inputs), _leaves(inputs)
    # The pipeline's own node runs on the stream of its first result that is on an accelerator.
    for device in {leaf.device for leaf in leaves.values() if not leaf.is_cpu} - {wiring.results[0].device}:
        own = {value: leaf for value, leaf in leaves.items() if leaf.device == device}
        for value, alias in zip(own, _Identity.apply(*own.values()), strict=True):
            shielded[value] = alias
    return shielded


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Gradients:
        return gradients


class _Flush(torch.autograd.Function):
    """Every forward action now, and every backward action when autograd arrives."""

    @staticmethod
    def forward(
        ctx: Any, pipeline: Pipeline, batch: Batch, leaves: Leaves, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.parameters = leaves
        ctx.locations = _locations(pipeline.wiring, inputs)
        ctx.schedule = pipeline.schedule(batch, "flush")
        ctx.interpreter = interpreter = Interpreter(pipeline.wiring, batch, inputs, training=True)
        interpreter.feed(inputs)
        interpreter.run(ctx.schedule.forward_pass)
        # Unlike a view, a detached tensor may be changed in place by the caller.
        results = [(tensor.detach(), differentiable) for tensor, differentiable in interpreter.results()]
        ctx.components = [result.component for result in pipeline.wiring.results]
        ctx.waiting = {result.component for result in pipeline.wiring.results if result.requires_grad}
        ctx.mark_non_differentiable(*(tensor for tensor, differentiable in results if not differentiable))
        return tuple(tensor for tensor, _ in results)

    @staticmethod
    @entry_point
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        interpreter, retain_graph = ctx.interpreter, private.backward_retains_graph()
        if interpreter is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )
        if not retain_graph:
            ctx.waiting -= {
                component for component, each in zip(ctx.components, gradients, strict=True) if each is not None
            }
        ctx.interpreter = interpreter if ctx.waiting else None
        with restored_on_error(ctx.locations):
            if torch.is_grad_enabled() or any(each is not None and private.is_vmapped(each) for each in gradients):
                return None, None, None, None, *_unpipelined(interpreter, ctx.schedule, ctx.saved_tensors, gradients)
            with accumulating_in_place(interpreter.shared, ctx.parameters):
                interpreter.feed_gradients(gradients)
                interpreter.run(ctx.schedule.backward_pass, retain_graph=retain_graph, keep_tapes=bool(ctx.waiting))
            return None, None, None, None, *interpreter.input_gradients()


def _unpipelined(
    interpreter: Interpreter, schedule: Schedule, inputs: Sequence[torch.Tensor], gradients: Gradients
) -> Gradients:
    """The gradients for ``create_graph=True`` or under ``vmap``, from a second forward pass in one autograd graph."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be several inputs, and each must get only its own part of the gradient.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        results = interpreter.replay(schedule.forward_pass, inputs)
    roots = [(result, each) for result, each in zip(results, gradients, strict=True) if each is not None]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not (roots and wanted):
        return [None] * len(inputs)
    outputs, seeds = zip(*roots, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
