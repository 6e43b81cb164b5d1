"""A pipeline as a differentiable function, so that the user's plain ``loss.backward()`` drives it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from cost_models.actions import Schedule, ScheduleKind
from cost_models.schedule import make_schedule
from fxsplit._compat import torch_private as private
from fxsplit.capture.program import info
from fxsplit.runtime.accumulation import accumulating_in_place, shielded
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.current import restored_on_error
from fxsplit.runtime.interpreter import Interpreter
from fxsplit.runtime.pipeline_backward import PipelineBackward
from fxsplit.runtime.tapes import Blank, Gradients, deferred
from fxsplit.runtime.wiring import Wiring


class Pipeline(nn.Module):
    """Takes and returns tensors of the whole batch, and runs its stages on micro-batches in between.

    Attributes:
        interleaves: Whether ``interleave`` runs it, in 1F1B order, instead of ``forward``.
    """

    def __init__(self, wiring: Wiring) -> None:
        super().__init__()
        self.wiring, self.interleaves = wiring, False
        self._schedules: dict[tuple[int, ScheduleKind], Schedule] = {}

    def schedule(self, batch: Batch) -> Schedule:
        # Random ops run in the same order with gradients and without, so that they draw the same numbers.
        flushes = self._is_training() or self.wiring.generators
        kind: ScheduleKind = "1f1b" if self.interleaves else "flush" if flushes else "inference"
        if (key := (len(batch.rows), kind)) not in self._schedules:
            schedule = make_schedule(self.wiring.costs, *key)
            self._schedules[key] = schedule.unwinding() if self.wiring.carries else schedule
        return self._schedules[key]

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and any(result.requires_grad for result in self.wiring.results)

    def forward(self, batch: Batch, seed: int, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        wiring, schedule = self.wiring, self.schedule(batch)
        with restored_on_error(wiring.locations_with(inputs)), _without_saved_tensor_hooks():
            interpreter = Interpreter(wiring, batch, seed, inputs, training=self._is_training())
            interpreter.feed(inputs)
            interpreter.run(schedule.forward_pass)
            results = interpreter.results()
        if any(has_gradient for _, has_gradient in results):
            return PipelineBackward(interpreter, schedule, inputs).connect(inputs, results)
        return [tensor for tensor, _ in results]


def _without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Such hooks expect one autograd graph, so a call under them is divided only to repeat another's random numbers."""
    if private.saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def interleave(
    pipeline: Pipeline,
    tail: GraphModule,
    batch: Batch,
    seed: int,
    inputs: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Run forward and backward in 1F1B order, and return the loss.

    ``tail(batch, *results, *others)`` makes the loss from the results of ``pipeline(batch, seed, *inputs)``, and
    must be linear in them.
    """
    wiring = pipeline.wiring
    parameters = {value: inputs[value] for value in wiring.dependents if inputs[value].is_leaf}
    results: list[torch.Tensor] = []

    def step(gradients: Gradients) -> Gradients:
        interpreter = Interpreter(wiring, batch, seed, inputs, training=True)
        with restored_on_error(wiring.locations_with(inputs)):
            with accumulating_in_place(interpreter.shared, parameters):
                interpreter.feed(inputs)
                interpreter.feed_gradients(gradients)
                interpreter.run(pipeline.schedule(batch).actions)
            results.extend(tensor for tensor, _ in interpreter.results())
            of_inputs = interpreter.input_gradients()
        return [of_inputs[value] for value in wiring.dependents]

    blanks = [
        Blank(batch.shape(each.node), info(each.node).dtype, each.device, each.requires_grad) for each in wiring.results
    ]
    trained = shielded([inputs[value] for value in wiring.dependents], wiring.results[0].device)
    tail.forward(batch, *deferred(blanks, step, *trained), *others)[0].backward()
    with torch.no_grad():
        return tail.forward(batch, *results, *others)[0]
