"""Checkpoints that any mesh can load, in the format of ``torch.distributed.checkpoint``.

Weights have the plain model's keys. Each stage's optimizer has other parameters, so its entries are keyed by
parameter too: ``optimizer.state.fc1.weight.exp_avg`` and ``optimizer.param_groups.fc1.weight.lr``.

torch's ``get_optimizer_state_dict`` would guess what to load by taking a step, which goes wrong for a parameter
that never had a gradient. Here the checkpoint's own index says what there is.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

from fxsplit.errors import FxsplitError
from fxsplit.ranks.retired import refuse_retired
from fxsplit.ranks.world import World

Folder = str | os.PathLike[str]

_STATE, _SETTINGS = "optimizer.state", "optimizer.param_groups"


def save(model: nn.Module, optimizer: Optimizer | None, folder: Folder, world: World) -> None:
    entries = model.state_dict()
    for name, parameter, group in world.together(lambda: _optimized(model, optimizer)):
        assert optimizer is not None
        entries |= {f"{_STATE}.{name}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        entries |= {f"{_SETTINGS}.{name}.{key}": group[key] for key in group.keys() - {"params", "param_names"}}
    _transfer(dcp.save, entries, folder, world)


def load(model: nn.Module, optimizer: Optimizer | None, folder: Folder, world: World) -> None:
    optimized = world.together(lambda: _optimized(model, optimizer))
    room = world.together(lambda: _room({name: parameter for name, parameter, _ in optimized}, folder))
    entries = model.state_dict() | room
    _transfer(dcp.load, entries, folder, world)
    if optimizer is None:
        return
    owned: dict[str, dict[str, Any]] = defaultdict(dict)
    for entry in room:
        owner, _, key = entry.rpartition(".")
        owned[owner][key] = entries[entry]
    for name, _, group in optimized:
        group.update(owned[f"{_SETTINGS}.{name}"])
    # An optimizer numbers its parameters in order, and moves what it loads to where it needs it.
    state = {number: each for number, (name, _, _) in enumerate(optimized) if (each := owned[f"{_STATE}.{name}"])}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _optimized(model: nn.Module, optimizer: Optimizer | None) -> list[tuple[str, torch.Tensor, dict[str, Any]]]:
    """The optimizer's parameters in order, each with its name and its group."""
    if optimizer is None:
        return []
    refuse_retired(optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    members = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter not in names for parameter, _ in members):
        raise FxsplitError("The optimizer has parameters of another model. Give it only this model's parameters().")
    return [(names[parameter], parameter, group) for parameter, group in members]


def _room(parameters: Mapping[str, torch.Tensor], folder: Folder) -> dict[str, Any]:
    """Something to load into, for each entry that the checkpoint has about ``parameters``."""
    try:
        index = dcp.FileSystemReader(Path(folder).expanduser()).read_metadata().state_dict_metadata
    except OSError as error:
        raise FxsplitError(f"Cannot load the checkpoint {folder}: {error.strerror}.") from None
    owners = {f"{kind}.{name}": parameter for name, parameter in parameters.items() for kind in (_STATE, _SETTINGS)}
    saved = {entry.rpartition(".")[0] for entry in index}
    if name := next((name for name in parameters if f"{_SETTINGS}.{name}" not in saved), None):
        raise FxsplitError(f"The checkpoint {folder} has no optimizer for {name}. Load it without the optimizer.")
    room: dict[str, Any] = {}
    for entry, stored in index.items():
        owner, _, key = entry.rpartition(".")
        if owner not in owners:
            continue
        if not isinstance(stored, dcp.TensorStorageMetadata):
            room[entry] = None
        elif stored.size == owners[owner].shape and key not in ("step", "lr"):
            room[entry] = torch.empty_like(owners[owner], dtype=stored.properties.dtype)
        else:
            room[entry] = torch.empty(stored.size, dtype=stored.properties.dtype)
    return room


def _transfer(move: Callable[..., Any], entries: dict[str, Any], folder: Folder, world: World) -> None:
    try:
        move(entries, checkpoint_id=Path(folder).expanduser(), process_group=world.control)
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise FxsplitError(f"Cannot {move.__name__} the checkpoint {folder}: {cause}") from error
