"""A pipeline as one differentiable op, so that the user's plain ``loss.backward()`` drives it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from cost_models.actions import Schedule, ScheduleKind
from cost_models.schedule import make_schedule
from fxsplit import torch_private as private
from fxsplit.runtime.context import Context
from fxsplit.runtime.current import restored_on_error
from fxsplit.runtime.step import Step
from fxsplit.runtime.wiring import Wiring

Leaves = dict[int, torch.Tensor]
Gradients = Sequence[torch.Tensor | None]


class Pipeline(nn.Module):
    """Takes and returns tensors of the whole batch, and runs its stages on micro-batches in between."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__()
        self.wiring = wiring
        self._schedules: dict[tuple[int, ScheduleKind], Schedule] = {}

    def schedule(self, context: Context, kind: ScheduleKind) -> Schedule:
        key = len(context.rows), kind
        if key not in self._schedules:
            self._schedules[key] = make_schedule(self.wiring.costs, *key)
        return self._schedules[key]

    def forward(self, context: Context, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with restored_on_error(_locations(self.wiring, inputs)):
            if torch.is_grad_enabled() and any(result.requires_grad for result in self.wiring.results):
                results = _Flush.apply(self, context, _leaves(inputs), _anchor(), *_shielded(self.wiring, inputs))
                # With a node of its own, a result's hooks run only in a backward pass that reaches that result.
                return [result.view_as(result) for result in results] if len(results) > 1 else results
            step = Step(self.wiring, context, inputs, training=False)
            step.feed(inputs)
            step.run(self.schedule(context, "inference").actions)
            return [tensor for tensor, _ in step.results()]

    def deferred(self, results: list[torch.Tensor], context: Context, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Zeros in place of the results. Their backward runs the whole step, and puts the real ones in ``results``."""
        shielded = _shielded(self.wiring, inputs)
        return _OneForwardOneBackward.apply(self, context, results, _leaves(inputs), _anchor(), *shielded)


def _anchor() -> torch.Tensor:
    """Keeps the results differentiable if only a tensor inside the pipeline requires a gradient."""
    return torch.empty(0, device="cpu", requires_grad=True)


def _locations(wiring: Wiring, inputs: Sequence[torch.Tensor]) -> frozenset[torch.device]:
    return wiring.locations.union(tensor.device for tensor in inputs)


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
    """Every forward task now, and every backward task when autograd arrives."""

    @staticmethod
    def forward(
        ctx: Any, pipeline: Pipeline, context: Context, leaves: Leaves, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.parameters = leaves
        ctx.locations = _locations(pipeline.wiring, inputs)
        ctx.schedule = pipeline.schedule(context, "flush")
        ctx.step = step = Step(pipeline.wiring, context, inputs, training=True)
        step.feed(inputs)
        step.run(ctx.schedule.forward_pass)
        # Unlike a view, a detached tensor may be changed in place by the caller.
        results = [(tensor.detach(), differentiable) for tensor, differentiable in step.results()]
        ctx.towers = [result.tower for result in pipeline.wiring.results]
        ctx.waiting = {result.tower for result in pipeline.wiring.results if result.requires_grad}
        ctx.mark_non_differentiable(*(tensor for tensor, differentiable in results if not differentiable))
        return tuple(tensor for tensor, _ in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        step, retain_graph = ctx.step, private.backward_retains_graph()
        if step is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )
        if not retain_graph:
            ctx.waiting -= {tower for tower, each in zip(ctx.towers, gradients, strict=True) if each is not None}
        ctx.step = step if ctx.waiting else None
        with restored_on_error(ctx.locations):
            if torch.is_grad_enabled() or any(each is not None and private.is_vmapped(each) for each in gradients):
                return None, None, None, None, *_unpipelined(step, ctx.schedule, ctx.saved_tensors, gradients)
            with _accumulating_in_place(step, ctx.parameters):
                step.feed_gradients(gradients)
                step.run(ctx.schedule.backward_pass, retain_graph=retain_graph, again=bool(ctx.waiting))
            return None, None, None, None, *step.input_gradients()


class _OneForwardOneBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pipeline: Pipeline,
        context: Context,
        results: list[torch.Tensor],
        leaves: Leaves,
        anchor: torch.Tensor,
        *inputs: torch.Tensor,
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.pipeline, ctx.context, ctx.results, ctx.parameters, ctx.inputs = pipeline, context, results, leaves, inputs
        wanted = pipeline.wiring.results
        zeros = [
            torch.zeros((), dtype=each.dtype, device=each.device).expand([*map(context.size, each.shape)])
            for each in wanted
        ]
        ctx.mark_non_differentiable(*(zero for zero, each in zip(zeros, wanted, strict=True) if not each.requires_grad))
        return tuple(zeros)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        step = Step(ctx.pipeline.wiring, ctx.context, ctx.inputs, training=True)
        with restored_on_error(_locations(ctx.pipeline.wiring, ctx.inputs)):
            with _accumulating_in_place(step, ctx.parameters):
                step.feed(ctx.inputs)
                step.feed_gradients(gradients)
                step.run(ctx.pipeline.schedule(ctx.context, "1f1b").actions)
            ctx.results += [tensor for tensor, _ in step.results()]
            return None, None, None, None, None, *step.input_gradients()


def _leaves(inputs: Sequence[torch.Tensor]) -> Leaves:
    return {value: tensor for value, tensor in enumerate(inputs) if tensor.is_leaf and tensor.requires_grad}


@contextlib.contextmanager
def _accumulating_in_place(step: Step, parameters: Leaves) -> Iterator[None]:
    """Borrow each existing ``.grad`` to add to, and hand it back through autograd.

    Otherwise gradient accumulation would hold a second copy of every gradient until the step ends.
    """
    borrowed = {}
    for value, parameter in parameters.items():
        if value in step.shared and (gradient := _take_gradient(parameter)) is not None:
            step.shared[value].grad, borrowed[value] = gradient, parameter
    try:
        yield
    except BaseException:
        for value, parameter in borrowed.items():
            parameter.grad = step.shared[value].grad
        raise


def _take_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Remove and return ``.grad``, unless anyone could tell, such as the owner of a flat buffer of gradients."""
    gradient = parameter.grad
    if gradient is None or gradient.requires_grad or gradient.is_sparse or private.is_view(gradient):
        return None
    if not private.only_accumulates(parameter):
        return None
    original, gradient = weakref.ref(gradient), gradient.detach()
    parameter.grad = None
    parameter.grad = original()
    return gradient if parameter.grad is None else None


def _unpipelined(step: Step, schedule: Schedule, inputs: Sequence[torch.Tensor], gradients: Gradients) -> Gradients:
    """The gradients for ``create_graph=True`` or under ``vmap``, from a second forward pass in one autograd graph."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be several inputs, and each must get only its own part of the gradient.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        results = step.replay(schedule.forward_pass, inputs)
    roots = [(result, each) for result, each in zip(results, gradients, strict=True) if each is not None]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not (roots and wanted):
        return [None] * len(inputs)
    outputs, seeds = zip(*roots, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
