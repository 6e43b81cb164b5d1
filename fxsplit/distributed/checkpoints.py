"""Checkpoints that any mesh can load, in the format of ``torch.distributed.checkpoint``.

Weights have the plain model's keys. The optimizer's state and settings are keyed by parameter, since each
stage's optimizer has other parameters.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from fxsplit.distributed.retired import refuse_retired
from fxsplit.distributed.world import World
from fxsplit.errors import FxsplitError

_BY_PARAMETER = StateDictOptions(flatten_optimizer_state_dict=True)
_OPTIMIZER = "optimizer"


def save(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, folder: str | os.PathLike[str], world: World
) -> None:
    _transfer(dcp.save, world.together(lambda: _state(model, optimizer)), folder, world)


def load(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, folder: str | os.PathLike[str], world: World
) -> None:
    state = world.together(lambda: _state(model, optimizer))
    _transfer(dcp.load, state, folder, world)
    if optimizer is not None:
        set_optimizer_state_dict(model, optimizer, state[_OPTIMIZER], options=_BY_PARAMETER)


def _state(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    if optimizer is None:
        return model.state_dict()
    refuse_retired(optimizer)
    return model.state_dict() | {_OPTIMIZER: get_optimizer_state_dict(model, optimizer, options=_BY_PARAMETER)}


def _transfer(move: Callable[..., Any], state: dict[str, Any], folder: str | os.PathLike[str], world: World) -> None:
    try:
        move(state, checkpoint_id=Path(folder).expanduser(), process_group=world.control)
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise FxsplitError(f"Cannot {move.__name__} the checkpoint {folder}: {cause}") from error
