"""Checkpoints that any mesh can load, in the format of ``torch.distributed.checkpoint``.

Weights have the plain model's keys. Each stage's optimizer has other parameters, so its entries are keyed by
parameter too: ``optimizer.state.fc1.weight.exp_avg`` and ``optimizer.param_groups.fc1.weight.lr``.

torch's ``get_optimizer_state_dict`` would guess what to load by taking a step, which goes wrong for a parameter
that never had a gradient. Here the checkpoint's own index says what there is.
"""

from __future__ import annotations

import os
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


class _Writer(dcp.FileSystemWriter):
    """Gives each save's files new names, so a checkpoint in the folder stays whole until its index is replaced."""

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        for plan in (plans := super().prepare_global_plan(plans)):
            plan.storage_data.prefix += f"{self.save_id}_"
        return plans

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        super().finish(metadata, results)
        for path in Path(self.path).glob("__*.distcp"):
            if self.save_id not in path.name:
                path.unlink()


def save(model: nn.Module, optimizer: Optimizer | None, folder: Folder, world: World) -> None:
    entries, states = model.state_dict(), optimizer.state if optimizer else {}
    with world.together():
        for name, parameter, group in _optimized(model, optimizer):
            entries[f"{_STATE}.{name}"] = states.get(parameter, {})
            entries[f"{_SETTINGS}.{name}"] = {key: group[key] for key in group.keys() - {"params", "param_names"}}
    _transfer(dcp.save, entries, folder, world, storage_writer=_Writer(folder))


def load(model: nn.Module, optimizer: Optimizer | None, folder: Folder, world: World) -> None:
    with world.together():
        optimized = _optimized(model, optimizer)
        loaded = _placeholders({name: parameter for name, parameter, _ in optimized}, folder)
    _transfer(dcp.load, model.state_dict() | loaded, folder, world)
    for name, _, group in optimized:
        group.update(loaded[f"{_SETTINGS}.{name}"])
    # An optimizer numbers its parameters in order, and moves what it loads to where it needs it.
    state = {number: each for number, (name, _, _) in enumerate(optimized) if (each := loaded[f"{_STATE}.{name}"])}
    if optimizer is not None:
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


def _placeholders(parameters: Mapping[str, torch.Tensor], folder: Folder) -> dict[str, Any]:
    """Something to load into, for each entry that the checkpoint has about ``parameters``."""
    try:
        index = dcp.FileSystemReader(Path(folder).expanduser()).read_metadata().state_dict_metadata
    except OSError as error:
        raise FxsplitError(f"Cannot load the checkpoint {folder}: {error.strerror}.") from None
    owners = {f"{kind}.{name}": parameter for name, parameter in parameters.items() for kind in (_STATE, _SETTINGS)}
    found: dict[str, Any] = {owner: {} for owner in owners}
    for entry, stored in index.items():
        owner, _, key = entry.rpartition(".")
        if owner in owners and isinstance(stored, dcp.TensorStorageMetadata):
            is_per_weight = stored.size == owners[owner].shape and key not in ("step", "lr")
            like = owners[owner] if is_per_weight else torch.empty(stored.size)
            found[owner][key] = torch.empty_like(like, dtype=stored.properties.dtype)
        elif owner in owners:
            found[owner][key] = None
    if name := next((name for name in parameters if not found[f"{_SETTINGS}.{name}"]), None):
        raise FxsplitError(f"The checkpoint {folder} has no optimizer for {name}. Load it without the optimizer.")
    return found


def _transfer(move: Callable[..., Any], entries: dict[str, Any], folder: Folder, world: World, **how: Any) -> None:
    try:
        with world.current():
            move(entries, checkpoint_id=Path(folder).expanduser(), process_group=world.control, **how)
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise FxsplitError(f"Cannot {move.__name__} the checkpoint {folder}: {cause}") from error
