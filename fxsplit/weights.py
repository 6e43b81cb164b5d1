"""Fills a model that was built on the meta device from checkpoints, one tensor at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fxsplit.checkpoints import Checkpoint, Location
from fxsplit.errors import FxsplitError, warn
from fxsplit.integrations.pretrained import Recipe, rebuild_buffers, recipes

#: One checkpoint for the whole model, or one for each of some submodules.
Source = Location | Mapping[str, Location]

_MOST_NAMED = 5


@dataclass(frozen=True)
class Weights:
    """Values for a model's tensors, under the names that ``named_parameters`` and ``named_buffers`` give them.

    Attributes:
        stored: Where each tensor that comes from a checkpoint is, and how it is made from that one's keys.
        rebuilt: The buffers that no checkpoint holds, already computed.
    """

    model: nn.Module
    stored: Mapping[str, tuple[Checkpoint, Recipe]]
    rebuilt: Mapping[str, torch.Tensor]

    @classmethod
    def open(
        cls, model: nn.Module, source: Source, open_checkpoint: Callable[[Location], Checkpoint] = Checkpoint.open
    ) -> Weights:
        """Check from the headers alone that ``source`` leaves no tensor of ``model`` without values."""
        tensors = _tensors(model)
        names = {tensor: name for name, tensor in tensors.items()}
        stored: dict[str, tuple[Checkpoint, Recipe]] = {}
        for module, location in _sources(model, source):
            checkpoint = open_checkpoint(location)
            found = _match(module, checkpoint, names)
            stored |= {name: (checkpoint, recipe) for name, recipe in found.items()}
        _check_fit(tensors, stored)

        empty = [name for name, tensor in tensors.items() if tensor.is_meta and name not in stored]
        saved = {names.get(tensor) for tensor in model.state_dict(keep_vars=True).values() if torch.is_tensor(tensor)}
        if missing := [name for name in empty if name in saved]:
            raise FxsplitError(
                f"The checkpoint has no values for {_listed(missing)}. Give one that was saved from this model, "
                "or build those layers off the meta device."
            )
        rebuilt = rebuild_buffers(model, empty)
        if lost := [*(name for name in empty if name not in rebuilt), *_empty_attributes(model)]:
            raise FxsplitError(
                f"No checkpoint holds {_listed(lost)}, which the model computed on the meta device. "
                'Compute them with device="cpu", or assign their values before compiling.'
            )
        return cls(model, stored, rebuilt)

    def __contains__(self, name: str) -> bool:
        return name in self.stored or name in self.rebuilt

    def read(self, name: str, device: torch.device | str = "cpu") -> torch.Tensor:
        """The values of the tensor ``name``, in the dtype and layout that the model has for it."""
        if name in self.rebuilt:
            values = self.rebuilt[name]
        else:
            checkpoint, recipe = self.stored[name]
            values = recipe.make(checkpoint.read)
        # Always a copy, since a view of the file would change when the model is saved over it.
        return torch.empty_like(_tensor(self.model, name), device=device).copy_(values)

    def load(self, targets: Mapping[str, torch.device]) -> None:
        """Fill each tensor in ``targets`` that there are values for, on its device: all of them, or on failure none."""
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
            for name in filter(self.__contains__, targets):
                tensor, filled = _tensor(self.model, name), self.read(name, targets[name])
                filled.requires_grad_(tensor.requires_grad).__class__ = type(tensor)
                vars(filled).update(vars(tensor))
                # The Python object stays, so ties and optimizers hold.
                torch.utils.swap_tensors(tensor, filled)
                undo.callback(torch.utils.swap_tensors, tensor, filled)
            undo.pop_all()


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _tensor(model: nn.Module, name: str) -> torch.Tensor:
    owner, _, member = name.rpartition(".")
    return getattr(model.get_submodule(owner), member)


def _sources(model: nn.Module, source: Source) -> list[tuple[nn.Module, Location]]:
    """Outer modules first, so that an inner module's own checkpoint wins."""
    by_path = source if isinstance(source, Mapping) else {"": source}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, location in by_path.items():
        if not isinstance(location, str | os.PathLike):
            raise FxsplitError(
                "weights must be a safetensors file or folder, a hub name, or {submodule: one of those}; "
                f"got a {type(location).__name__}."
            )
        if path not in modules:
            children = _listed(dict(model.named_children()))
            raise FxsplitError(f"weights names {path!r}, which is not a submodule. The model has {children}.")
    return [(modules[path], by_path[path]) for path in sorted(by_path, key=len)]


def _match(module: nn.Module, checkpoint: Checkpoint, names: Mapping[torch.Tensor, str]) -> dict[str, Recipe]:
    """The recipe for each of the module's tensors. A tied one may be stored under any of its names."""
    offered = recipes(module, checkpoint.tensors, checkpoint.describe)
    aliases = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    found = {names[tensor]: offered[alias] for alias, tensor in reversed(aliases) if alias in offered}
    if not found:
        raise FxsplitError(
            f"{checkpoint.source} is not a checkpoint of this {type(module).__name__}. It has "
            f"{_listed(checkpoint.tensors)}, and the model needs {_listed(dict(aliases))}."
        )
    if unused := sorted(offered.keys() - dict(aliases).keys()):
        warn(f"The model has no use for {_listed(unused)} in {checkpoint.source}.")
    if kept := [name for name, each in module.named_parameters() if names[each] not in found and not each.is_meta]:
        warn(f"{checkpoint.source} lacks {_listed(kept)}, so the model's own values stay.")
    return found


def _check_fit(tensors: Mapping[str, torch.Tensor], stored: Mapping[str, tuple[Checkpoint, Recipe]]) -> None:
    misfits = []
    for name in filter(stored.__contains__, tensors):
        checkpoint, recipe = stored[name]
        ours, theirs = tensors[name], recipe.make(checkpoint.describe)
        # Quantized weights mean nothing without their scales.
        is_quantized = isinstance(ours, nn.Parameter) and ours.dtype != theirs.dtype and theirs.itemsize == 1
        if theirs.shape != ours.shape or is_quantized:
            misfits.append(f"{name} (stored as {_described(theirs)}, needed as {_described(ours)})")
    if misfits:
        raise FxsplitError(
            f"The checkpoint does not fit the model in {_listed(misfits)}. "
            "Build the model from the checkpoint's config, and use a checkpoint that is not quantized."
        )


def _empty_attributes(model: nn.Module) -> list[str]:
    """Tensors in plain attributes. Those with a history are made again by each call."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None
    ]


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (", ".join(names[:_MOST_NAMED]) or "nothing") + more
