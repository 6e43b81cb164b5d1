"""``train_step``: the model and its loss as one program, so that forward and backward can interleave."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxsplit._compat.dynamo import entry_point, unwrapped
from fxsplit.capture.inputs import Inputs
from fxsplit.errors import FxsplitError
from fxsplit.frontend.split import Split
from fxsplit.residency.request import Request
from fxsplit.trees import map_tensors, tensors_in

LossFunction = Callable[..., torch.Tensor]


@entry_point
def train_step(
    model: torch.nn.Module,
    split: Split,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Any,
    loss_fn: LossFunction | None,
) -> torch.Tensor:
    """``model`` is the split model, or one that wraps it."""

    def loss_of(
        args: tuple[Any, ...], kwargs: dict[str, Any], target: Any, loss_fn: LossFunction | None
    ) -> torch.Tensor:
        return loss_from(model(*args, **kwargs), target, loss_fn)

    if not torch.is_grad_enabled():
        raise FxsplitError("train_step needs gradients. Call it outside torch.no_grad() and inference mode.")

    def step() -> torch.Tensor:
        output = model(*args, **kwargs)
        device = next(iter(tensors_in(output)), torch.empty(0)).device
        loss = loss_from(output, map_tensors(lambda tensor: tensor.to(device), target), loss_fn)
        loss.backward()
        return loss.detach()

    if unwrapped(model) is not split.model:
        return step()
    inputs = Inputs.of((args, kwargs, target, loss_fn), {}, with_counters=True)
    return split.with_ticket(
        functools.partial(split.serve, Request(split.model, loss_of, inputs, is_train_step=True), step)
    )


def loss_from(output: Any, target: Any, loss_fn: LossFunction | None) -> torch.Tensor:
    loss: Any
    if loss_fn is not None:
        loss = loss_fn(output) if target is None else loss_fn(output, target)
    else:
        loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise FxsplitError(
            f"train_step needs a loss of one number, and got {got}. Pass target= and a loss_fn= that reduces."
        )
    return loss
