"""Hooks around every optimizer's step. Ops on a host fail later than they are queued, so these wait and report it."""

from __future__ import annotations

import weakref

import torch
from torch.optim import Optimizer

from fxsplit.backends.ssh.tensor import RemoteTensor, check, with_snapshots
from fxsplit.errors import FxsplitError
from fxsplit.runtime.optimizer_steps import Moment, at_every_step

_HOOKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch_optimizers() -> None:
    at_every_step(Moment.HAS_GRADIENTS, _before_step)
    at_every_step(Moment.END, _after_step)


def _remote_parameters(optimizer: Optimizer) -> list[RemoteTensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if isinstance(each, RemoteTensor)]


def _before_step(optimizer: Optimizer) -> None:
    if not (parameters := _remote_parameters(optimizer)):
        return
    if isinstance(optimizer, torch.optim.LBFGS):
        raise FxsplitError(
            f"L-BFGS joins all gradients into one vector, and some are on {parameters[0].handle.stream.address}. "
            "Give it only parameters of this machine, or use an optimizer that updates each on its own, such as AdamW."
        )
    try:
        check(each for parameter in parameters if parameter.grad is not None for each in (parameter, parameter.grad))
    except FxsplitError as error:
        raise FxsplitError(f"The optimizer's step was not applied to any parameter. {error}") from None
    if optimizer not in _HOOKED:
        optimizer.register_state_dict_post_hook(lambda _, saved: with_snapshots(saved))
        _HOOKED.add(optimizer)


def _after_step(optimizer: Optimizer) -> None:
    try:
        check(each for each in _remote_parameters(optimizer) if each.grad is not None)
    except FxsplitError as error:
        raise FxsplitError(
            "The optimizer's step is half applied: some parameters were updated, and others may not be. "
            f"Load the model and the optimizer from a checkpoint. {error}"
        ) from None
