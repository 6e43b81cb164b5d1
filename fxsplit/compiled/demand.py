"""Notices when a call asks more of the devices than the plan allowed for."""

from __future__ import annotations

import math
import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.integrations import stored_bytes
from fxsplit.plans import Plan
from fxsplit.solve import evaluate
from fxsplit.trees import tensors_in


@dataclass(frozen=True)
class Demand:
    """What a step's memory grows with."""

    training: bool
    input_elements: int
    weight_bytes: int
    trainable_bytes: int
    cache_growth: float = 1.0

    @classmethod
    def of_model(cls, model: nn.Module) -> Demand:
        sizes = [(stored_bytes(parameter), parameter.requires_grad) for parameter in model.parameters()]
        return cls(False, 0, sum(size for size, _ in sizes), sum(size for size, trainable in sizes if trainable))

    def with_inputs(self, inputs: Inputs, cache_growth: float = 1.0) -> Demand:
        training = torch.is_grad_enabled() and (
            self.trainable_bytes > 0 or any(each.requires_grad for each in inputs.tensors)
        )
        elements = sum(each.numel() for each in inputs.tensors)
        return Demand(training, elements, self.weight_bytes, self.trainable_bytes, cache_growth)

    def as_planned(self, plan: Plan) -> Demand:
        """This model's demand on the inputs that ``plan`` was made for."""
        shapes = (re.findall(r"\d+", described.rpartition("[")[2]) for described in plan.inputs)
        elements = sum(math.prod(map(int, shape)) for shape in shapes)
        return Demand(plan.solution.problem.training, elements, self.weight_bytes, self.trainable_bytes)


class Allowance:
    """The demands that a plan is known to meet."""

    def __init__(self, plan: Plan, planned: Demand) -> None:
        problem = plan.solution.problem
        self.planned = planned
        self._memory = evaluate(problem, plan.solution.stages).memory
        self._capacities = [device.capacity_bytes for device in problem.devices]

    def covers(self, demand: Demand) -> bool:
        """Whether ``demand`` fits even if activations grow with the square of the inputs, as attention's do."""
        planned = self.planned
        if demand.training and not planned.training:
            return False
        larger = demand.input_elements / max(planned.input_elements, 1)
        growth = max(max(larger, 1.0) ** 2, larger * demand.cache_growth / planned.cache_growth)
        more_weights = max(demand.weight_bytes - planned.weight_bytes, 0)
        # Each newly trainable byte brings a gradient and optimizer state, and more activations to keep.
        more_trained = max(demand.trainable_bytes - planned.trainable_bytes, 0) if demand.training else 0
        if growth == 1 and not more_weights and not more_trained:
            return True
        growth *= 1 + more_weights / max(planned.weight_bytes, 1)
        return not more_trained and all(
            memory.peak_bytes + more_weights + (growth - 1) * (memory.activations + memory.transient + memory.cache)
            <= capacity
            for memory, capacity in zip(self._memory, self._capacities, strict=True)
        )


class PendingBackward:
    """Knows whether a result is still waiting for its backward pass, which needs the weights where they are."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[_Token] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return any(not token.done for token in self._waiting)

    def watch(self, results: Any) -> None:
        if nodes := [tensor.grad_fn for tensor in tensors_in(results) if tensor.grad_fn is not None]:
            token = _Token()
            self._waiting.add(token)
            for node in nodes:
                node.register_prehook(token)


class _Token:
    """Lives as long as the autograd nodes that it is a hook of."""

    done = False

    def __call__(self, gradients: Any) -> None:
        self.done = True
