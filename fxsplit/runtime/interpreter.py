"""Runs a schedule's actions on a pipeline's stages."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from cost_models.actions import Action, Backward, Forward, Send, WeightGradients
from fxsplit._compat.torch_private import without_autocast
from fxsplit.devices import made_current
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.carrying import Carried
from fxsplit.runtime.draws import drawing_from, replayable_state
from fxsplit.runtime.shared import SharedInputs
from fxsplit.runtime.tapes import Gradients, Tape, anchor
from fxsplit.runtime.transfers import send, transfer
from fxsplit.runtime.wiring import CALLER, Wiring
from fxsplit.runtime.workers import Board, run_tasks


class Interpreter:
    """The state of one call of a pipeline: values on their way between stages, and a tape for each forward action."""

    def __init__(
        self, wiring: Wiring, batch: Batch, seed: int, inputs: Sequence[torch.Tensor], *, training: bool
    ) -> None:
        self.wiring, self.batch, self._training = wiring, batch, training
        self._microbatches = range(len(batch.rows))
        self._board = Board()
        self._tapes: dict[tuple[int, int], Tape] = {}
        #: For each stage, what its last action has left for the ``Send`` that follows.
        self._unsent: dict[int, list[Any]] = {}
        self._carried = [Carried(stage.carried, len(batch.rows)) for stage in wiring.stages]
        self._anchor = anchor()
        self._homes = {value: inputs[value].device for value in wiring.divided}
        self._homes |= {value: stage.device.location for stage in wiring.stages for value in stage.outputs}
        self.shared = SharedInputs(wiring, inputs, training=training)
        self._backward_counts = [0] * len(wiring.stages)
        self._seeds = [hash((seed, microbatch)) for microbatch in self._microbatches]
        self._random_states = {device: replayable_state(device) for device in wiring.generators} if training else {}

    def feed(self, inputs: Sequence[torch.Tensor]) -> None:
        """Start sending the micro-batches of ``inputs`` to the stages that read them."""
        shares = self.wiring.divided
        divided = {value: self.batch.split(inputs[value].detach(), share) for value, share in shares.items()}
        for microbatch in self._microbatches:
            for value, parts in divided.items():
                self._post(value, microbatch, parts[microbatch], self._training and inputs[value].requires_grad)

    def feed_gradients(self, gradients: Gradients) -> None:
        """Start sending the micro-batches of the results' gradients to the stages that made the results."""
        pairs = zip(self.wiring.results, gradients, strict=True)
        divided = {
            result.value: None if each is None else self.batch.split(each, result.share) for result, each in pairs
        }
        for microbatch in self._microbatches[:: -1 if self.wiring.carries else 1]:
            for value, parts in divided.items():
                self._post_gradient(value, microbatch, CALLER, None if parts is None else parts[microbatch])

    def run(self, actions: Sequence[Action], *, retain_graph: bool = False, keep_tapes: bool = False) -> None:
        """With ``keep_tapes``, another backward pass may go through what this one does not reach."""
        methods: dict[type[Action], Callable[[Any], None]] = {
            Forward: self._forward,
            Backward: functools.partial(self._backward, retain_graph, keep_tapes),
            WeightGradients: self._finish_backward,
            Send: self._send,
        }
        wiring, batch, inference = self.wiring, self.batch, torch.is_inference_mode_enabled()
        tasks = [(wiring.stages[each.stage].device, methods[type(each)], each) for each in actions]
        kind = len(actions), actions[0], batch.rows, *batch.sizes.values(), self._training, inference
        # torch.compile is not safe on several threads, so the first pass of each kind runs one task at a time.
        may_compile = wiring.compiles_on_threads and kind not in wiring.warm
        try:
            with without_autocast():
                for together in [[each] for each in tasks] if may_compile else [tasks]:
                    run_tasks(together, self._board, wiring.threaded)
        finally:
            for pending in self.shared.pending:
                pending.discard()
        if may_compile:
            wiring.warm.add(kind)

    def edges(self, value: int) -> list[GradientEdge | None]:
        """For each micro-batch, where the gradient of a stage's output enters that stage's tape."""
        index, stage = next((at, each) for at, each in enumerate(self.wiring.stages) if value in each.outputs)
        return [self._tapes[index, each].outputs[stage.outputs.index(value)] for each in self._microbatches]

    def results(self) -> list[tuple[torch.Tensor, bool]]:
        """Each result on the whole batch, and whether it has a gradient."""
        joined = []
        for result in self.wiring.results:
            taken = [self._board.take((result.value, microbatch, result.device)) for microbatch in self._microbatches]
            joined.append((result.join([parcel.open() for parcel, _ in taken], self.batch), taken[0][1]))
        return joined

    def input_gradients(self) -> list[torch.Tensor | None]:
        gradients: list[torch.Tensor | None] = []
        for value, share in enumerate(self.wiring.inputs):
            if share is None:
                gradients.append(self.shared.take_gradient(value))
            else:
                parts: list[Any] = [self._take_gradient(value, microbatch) for microbatch in self._microbatches]
                gradients.append(None if parts[0] is None else self.batch.join(parts, share))
        return gradients

    def run_in_one_graph(self, actions: Iterable[Action], inputs: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Repeat the forward actions in one autograd graph, from the same draws. Return each result's parts."""
        values: dict[tuple[int, int], torch.Tensor] = {}
        for value, (tensor, share) in enumerate(zip(inputs, self.wiring.inputs, strict=True)):
            tensor = tensor.to(self.wiring.casts.get(value, tensor.dtype), copy=value in self.wiring.written)
            parts = self.batch.split(tensor, share) if share else [tensor] * len(self._microbatches)
            values |= {(value, microbatch): part for microbatch, part in enumerate(parts)}
        states = [[torch.empty(0, device="cpu")] * stage.carried for stage in self.wiring.stages]
        with drawing_from(self._random_states), without_autocast():
            for action in (each for each in actions if isinstance(each, Forward)):
                stage, microbatch = self.wiring.stages[action.stage], action.microbatch
                given = ((values[value, microbatch], value in self.shared) for value in stage.inputs)
                operands = [each if stays else transfer(each, stage.device.location) for each, stays in given]
                with made_current(stage.device.location):
                    outputs = stage.run(
                        [*operands, *states[action.stage]], self.batch, microbatch, self._seeds[microbatch]
                    )
                states[action.stage] = list(outputs[len(stage.outputs) :])
                values |= {(value, microbatch): output for value, output in zip(stage.outputs, outputs, strict=False)}
        return [[values[result.value, each] for each in self._microbatches] for result in self.wiring.results]

    # ---- one method for each kind of action ------------------------------------------------------

    def _forward(self, action: Forward) -> None:
        index, microbatch = action.stage, action.microbatch
        stage, carried, tape = self.wiring.stages[index], self._carried[index], Tape()
        with torch.set_grad_enabled(self._training):
            operands = [
                self.shared.operand(value, index)
                if value in self.shared
                else self._receive(value, microbatch, index, tape)
                for value in stage.inputs
            ]
            operands += carried.take(tape, self._anchor)
            outputs = stage.run(operands, self.batch, microbatch, self._seeds[microbatch])
            differentiable = tape.end(outputs) if self._training else [False] * len(outputs)
        carried.keep(outputs, microbatch)
        if self._training:
            self._tapes[index, microbatch] = tape
        self._unsent[index] = list(zip(stage.outputs, outputs, differentiable, strict=False))

    def _backward(self, retain_graph: bool, keep_tape: bool, action: Backward) -> None:
        index, microbatch = action.stage, action.microbatch
        stage, carried = self.wiring.stages[index], self._carried[index]
        tape = self._tapes[index, microbatch] if keep_tape else self._tapes.pop((index, microbatch))
        gradients = [self._take_gradient(value, microbatch) for value in stage.outputs]
        self.shared.pending[index].is_putting_off = self.wiring.costs[index].put_off_s > 0
        tape.backward([*gradients, *carried.take_gradients()], retain_graph=retain_graph)
        carried.keep_gradients(tape)
        self._unsent[index] = [(at, tape.gradients.pop(at, None)) for at in stage.inputs if at not in self.shared]

    def _send(self, action: Send) -> None:
        if not action.is_backward:
            for value, output, requires_grad in self._unsent.pop(action.stage):
                self._homes[value] = output.device
                self._post(value, action.microbatch, output.detach(), requires_grad)
            return
        for value, gradient in self._unsent.pop(action.stage):
            self._post_gradient(value, action.microbatch, action.stage, gradient)
        # No WeightGradients will follow. Its work comes after the copies all the same, since other stages await those.
        if not self.shared.pending[action.stage].is_putting_off:
            self._finish_backward(action)

    @torch.no_grad()
    def _finish_backward(self, action: Action) -> None:
        self.shared.pending[action.stage].multiply()
        self._backward_counts[action.stage] += 1
        if self._backward_counts[action.stage] % len(self._microbatches) == 0:
            self.shared.finish_gradients(action.stage)

    # ---- values and gradients between stages -----------------------------------------------------

    def _post(self, value: int, microbatch: int, tensor: torch.Tensor, requires_grad: bool) -> None:
        for device, readers in self.wiring.destinations[value].items():
            self._board.post((value, microbatch, device), (send(tensor, device), requires_grad), readers)

    def _receive(self, value: int, microbatch: int, reader: int, tape: Tape) -> torch.Tensor:
        parcel, requires_grad = self._board.take((value, microbatch, self.wiring.readers[value][reader]))
        return tape.watch(parcel.open(), value, self._anchor) if requires_grad else parcel.open()

    def _post_gradient(self, value: int, microbatch: int, reader: int, gradient: torch.Tensor | None) -> None:
        parcel = None if gradient is None else send(gradient, self._homes[value])
        self._board.post(("gradient", value, microbatch, reader), parcel)

    def _take_gradient(self, value: int, microbatch: int) -> torch.Tensor | None:
        parcels = [self._board.take(("gradient", value, microbatch, reader)) for reader in self.wiring.readers[value]]
        arrived = [parcel.open() for parcel in parcels if parcel is not None]
        return functools.reduce(operator.add, arrived) if arrived else None
