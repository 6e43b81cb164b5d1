"""One step of a pipeline: its tasks, and what they keep between forward and backward."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cost_models.actions import Action, Backward, Forward
from fxsplit.devices import made_current
from fxsplit.runtime.context import Context, drawing_from, random_state
from fxsplit.runtime.transfers import send, transfer
from fxsplit.runtime.wiring import Wiring
from fxsplit.runtime.workers import Board, run_tasks
from fxsplit.torch_private import without_autocast

_CALLER = -1


@dataclass
class _Tape:
    """A task's autograd graph: where gradients enter it, and where they are left for its inputs."""

    outputs: list[GradientEdge | None]
    gradients: dict[int, torch.Tensor | None]


class _Receive(torch.autograd.Function):
    """Starts a task's graph. A leaf would keep the tensor alive until backward, and copy its gradient."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor, gradients: dict[int, Any], value: int
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.value = gradients, value
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients[ctx.value] = gradient
        return None, None, None, None


class Step:
    """Each task has an autograd graph of its own, so that backward follows the schedule and not autograd's order."""

    def __init__(self, wiring: Wiring, context: Context, inputs: Sequence[torch.Tensor], *, training: bool) -> None:
        self._wiring, self._context, self._training = wiring, context, training
        self._parts = range(len(context.rows))
        self._board = Board()
        self._tapes: dict[tuple[int, int], _Tape] = {}
        self._anchor = torch.empty(0, device="cpu", requires_grad=training)
        self._homes = dict(enumerate(tensor.device for tensor in inputs))
        self._homes |= {value: stage.device.location for stage in wiring.stages for value in stage.outputs}
        #: Stand-ins for the inputs that all micro-batches share. Their gradients add up in ``.grad``.
        self.shared = {
            value: tensor.detach().requires_grad_(training and tensor.requires_grad)
            for value, (tensor, axis) in enumerate(zip(inputs, wiring.feeds, strict=True))
            if axis is None
        }
        self._seed = int(torch.randint(1 << 62, (), device="cpu")) if wiring.draws_on_cpu else 0
        accelerators = {stage.device.location for stage in wiring.stages if stage.device.is_accelerator}
        self._random_states = {device: random_state(device) for device in accelerators} if training else {}

    def feed(self, inputs: Sequence[torch.Tensor]) -> None:
        pairs = enumerate(zip(inputs, self._wiring.feeds, strict=True))
        divided = {value: axis.split(tensor.detach(), self._context) for value, (tensor, axis) in pairs if axis}
        for part in self._parts:
            for value, parts in divided.items():
                self._post(value, part, parts[part], self._training and inputs[value].requires_grad)

    def run(self, actions: Iterable[Action], *, retain_graph: bool = False, again: bool = False) -> None:
        """With ``again``, the tapes stay for another backward pass, though this one frees what it goes through."""

        def perform(action: Action) -> None:
            match action:
                case Forward(stage, part):
                    self._forward(stage, part)
                case Backward(stage, part):
                    self._backward(stage, part, retain_graph=retain_graph, again=again)

        tasks = [(self._wiring.stages[action.stage].device, functools.partial(perform, action)) for action in actions]
        with without_autocast():
            run_tasks(tasks, self._board)

    def results(self) -> list[tuple[torch.Tensor, bool]]:
        """Each result on the whole batch, and whether it has a gradient."""
        gathered = []
        for result in self._wiring.results:
            taken = [self._board.take((result.value, part, result.device)) for part in self._parts]
            gathered.append((result.join([parcel.open() for parcel, _ in taken], self._context), taken[0][1]))
        return gathered

    def feed_gradients(self, gradients: Sequence[torch.Tensor | None]) -> None:
        pairs = zip(self._wiring.results, gradients, strict=True)
        divided = {
            result.value: None if each is None else result.axis.split(each, self._context) for result, each in pairs
        }
        for part in self._parts:
            for value, parts in divided.items():
                self._post_gradient(value, part, _CALLER, None if parts is None else parts[part])

    def input_gradients(self) -> list[torch.Tensor | None]:
        gradients: list[torch.Tensor | None] = []
        for value, axis in enumerate(self._wiring.feeds):
            if axis is None:
                gradients.append(self.shared[value].grad)
                self.shared[value].grad = None
            else:
                parts: list[Any] = [self._take_gradient(value, part) for part in self._parts]
                gradients.append(None if parts[0] is None else axis.join(parts, self._context))
        return gradients

    def replay(self, actions: Iterable[Action], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results again, from the same random draws, in one autograd graph that can be differentiated twice."""
        values: dict[tuple[int, int], torch.Tensor] = {}
        for value, (tensor, axis) in enumerate(zip(inputs, self._wiring.feeds, strict=True)):
            parts = axis.split(tensor, self._context) if axis else [tensor] * len(self._parts)
            values |= {(value, part): each for part, each in enumerate(parts)}
        with drawing_from(self._random_states), without_autocast():
            for action in actions:
                stage, part = self._wiring.stages[action.stage], action.microbatch
                operands = [transfer(values[value, part], stage.device.location) for value in stage.inputs]
                with made_current(stage.device.location):
                    outputs = stage.graph.forward(self._context_of(action.stage, part), *operands)
                values |= {(value, part): output for value, output in zip(stage.outputs, outputs, strict=True)}
        return [
            result.join([transfer(values[result.value, part], result.device) for part in self._parts], self._context)
            for result in self._wiring.results
        ]

    def _context_of(self, index: int, part: int) -> Context:
        return Context(self._context.sizes, seed=hash((self._seed, index, part)))

    def _forward(self, index: int, part: int) -> None:
        stage, tape = self._wiring.stages[index], _Tape([], {})
        with torch.set_grad_enabled(self._training):
            operands = [
                self.shared[value] if value in self.shared else self._receive(value, part, index, tape)
                for value in stage.inputs
            ]
            outputs = stage.graph.forward(self._context_of(index, part), *operands)
            tape.outputs = [
                get_gradient_edge(output) if self._training and output.requires_grad else None for output in outputs
            ]
        if self._training:
            self._tapes[index, part] = tape
        for value, output, edge in zip(stage.outputs, outputs, tape.outputs, strict=True):
            self._post(value, part, output.detach(), edge is not None)

    def _backward(self, index: int, part: int, *, retain_graph: bool, again: bool) -> None:
        stage = self._wiring.stages[index]
        tape = self._tapes[index, part] if again else self._tapes.pop((index, part))
        arrived = zip(tape.outputs, [self._take_gradient(value, part) for value in stage.outputs], strict=True)
        if roots := [(edge, gradient) for edge, gradient in arrived if edge is not None and gradient is not None]:
            edges, gradients = zip(*roots, strict=True)
            # Autograd's device threads would only add a hand-over to each task.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(edges, gradients, retain_graph=retain_graph)
        for value in stage.inputs:
            if value not in self.shared:
                self._post_gradient(value, part, index, tape.gradients.pop(value, None))

    def _post(self, value: int, part: int, tensor: torch.Tensor, requires_grad: bool) -> None:
        for device, readers in self._wiring.destinations[value].items():
            self._board.post((value, part, device), (send(tensor, device), requires_grad), readers)

    def _receive(self, value: int, part: int, reader: int, tape: _Tape) -> torch.Tensor:
        parcel, requires_grad = self._board.take((value, part, self._wiring.readers[value][reader]))
        return _Receive.apply(self._anchor, parcel.open(), tape.gradients, value) if requires_grad else parcel.open()

    def _post_gradient(self, value: int, part: int, reader: int, gradient: torch.Tensor | None) -> None:
        self._board.post(
            ("gradient", value, part, reader), None if gradient is None else send(gradient, self._homes[value])
        )

    def _take_gradient(self, value: int, part: int) -> torch.Tensor | None:
        parcels = [self._board.take(("gradient", value, part, reader)) for reader in self._wiring.readers[value]]
        arrived = [parcel.open() for parcel in parcels if parcel is not None]
        return functools.reduce(operator.add, arrived) if arrived else None
