"""How much memory an optimizer keeps, found by letting it take a step on a small matrix."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.errors import FxsplitError
from fxsplit.interrupts import signals_deferred
from fxsplit.measure.probes import OwnGenerator
from fxsplit.trees import tensors_in

_BY_NAME = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}


@dataclass(frozen=True)
class OptimizerCost:
    """Bytes for each byte of trainable weights: the lasting ``state``, and temporaries during an ``update``."""

    state: float = 0.0
    update: float = 0.0


def optimizer_cost(optimizer: Any) -> OptimizerCost:
    """For an optimizer, its class or name, a function from parameters to one, or None."""
    if optimizer is None or isinstance(optimizer, OptimizerCost):
        return optimizer or OptimizerCost()
    if isinstance(optimizer, torch.optim.Optimizer):
        return _measure(functools.partial(_sibling, optimizer))
    if isinstance(optimizer, str) and optimizer.strip().lower() in _BY_NAME:
        return _measure(_BY_NAME[optimizer.strip().lower()])
    try:
        return _measure(optimizer)
    except Exception as error:
        raise FxsplitError(
            f"optimizer={optimizer!r} could not be tried on a small matrix ({error}). "
            "Pass an optimizer or its class, such as torch.optim.SGD, or None."
        ) from error


def _sibling(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    sibling = type(optimizer)(parameters)  # type: ignore[call-arg]
    settings = {name: value for name, value in optimizer.param_groups[0].items() if name in optimizer.defaults}
    sibling.param_groups[0].update(settings, fused=None, capturable=False)
    return sibling


def _measure(build: Any) -> OptimizerCost:
    with signals_deferred(), torch.inference_mode(False), torch.device("cpu"):
        weight = torch.nn.Parameter(torch.ones(64, 64))
        weight.grad = torch.ones_like(weight)
        optimizer = build([weight])
        if isinstance(optimizer, torch.optim.LBFGS):
            # Its history fills up only over many steps.
            return OptimizerCost(state=2 * optimizer.defaults["history_size"] + 2, update=4)
        # Some optimizers round at random.
        with OwnGenerator():
            optimizer.step()
    state = sum(each.nbytes for each in tensors_in(dict(optimizer.state[weight])) if each.dim()) / weight.nbytes
    # Optimizers that scale by their state, as Adam does, make a copy of all of it at once.
    return OptimizerCost(state, update=min(state, 1.0))
