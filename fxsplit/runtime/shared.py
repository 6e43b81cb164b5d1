"""The inputs of a pipeline that every micro-batch reads whole, such as weights, during one call."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from fxsplit.runtime.weight_gradients import PendingGradients, add_to_grad
from fxsplit.runtime.wiring import Wiring


class SharedInputs:
    """Each input is prepared when a stage first reads it, so that the first stage does not wait for them all.

    Attributes:
        pending: For each stage, the weight gradients that its device has yet to compute.
    """

    def __init__(self, wiring: Wiring, inputs: Sequence[torch.Tensor], *, training: bool) -> None:
        self._wiring, self._training = wiring, training
        self._inputs = {value: tensor for value, tensor in enumerate(inputs) if wiring.inputs[value] is None}
        self._stand_ins: dict[int, torch.Tensor] = {}
        by_device = {stage.device: PendingGradients() for stage in wiring.stages}
        self.pending = [by_device[stage.device] for stage in wiring.stages]
        self._making = threading.Lock()
        self._operands: dict[int, torch.Tensor] = {}

    def __contains__(self, value: int) -> bool:
        return value in self._wiring.shared

    def stand_in(self, value: int) -> torch.Tensor:
        """A leaf that takes the input's place in the stages. The micro-batches' gradients add up in its ``.grad``."""
        with self._making:
            if value not in self._stand_ins:
                tensor = self._inputs.pop(value)
                leaf = self._stand_ins[value] = tensor.detach().requires_grad_(self._training and tensor.requires_grad)
                if leaf.requires_grad and tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
                    leaf.grad_dtype = tensor.grad_dtype
            return self._stand_ins[value]

    def operand(self, value: int, stage: int) -> torch.Tensor:
        """What ``stage`` reads: the stand-in, or a cast of it."""
        if (operand := self._operands.get(value)) is None:
            operand = self.stand_in(value)
            if dtype := self._wiring.casts.get(value):
                operand = operand.detach().to(dtype).requires_grad_(operand.requires_grad)
            if operand.requires_grad and value in self._wiring.watched:
                self.pending[stage].watch(operand)
            self._operands[value] = operand
        return operand

    def finish_gradients(self, stage: int) -> None:
        """After a stage's last backward, bring all that it has computed into the stand-ins' ``.grad``."""
        self.pending[stage].scatter()
        for value in filter(self._wiring.casts.__contains__, self._wiring.stages[stage].inputs):
            cast, stand_in = self._operands[value], self._stand_ins[value]
            gradient, cast.grad = cast.grad, None
            if gradient is not None:
                add_to_grad(stand_in, gradient)

    def take_gradient(self, value: int) -> torch.Tensor | None:
        stand_in = self._stand_ins[value]
        gradient, stand_in.grad = stand_in.grad, None
        return gradient
