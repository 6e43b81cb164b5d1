"""A host has none of the user's code, so a module runs there as a graph or not at all."""

from __future__ import annotations

from torch import nn

from fxsplit.devices import REMOTES
from fxsplit.errors import FxsplitError
from fxsplit.options import Options
from fxsplit.plans.paths import is_within


def check_may_run_eagerly(model: nn.Module, module: nn.Module, options: Options, reason: str) -> None:
    """Python here may call remote submodules one by one, but not if it was itself meant to run on the host."""
    if not any(device.remote for device in options.devices):
        return
    tensors = (*module.parameters(), *module.buffers())
    remote = next((REMOTES[each.device] for each in tensors if each.device in REMOTES), None)
    if remote is None:
        return
    if options.mode == "eager":
        raise FxsplitError(f'{remote.address} runs only graphs, as it has none of your code. Leave out mode="eager".')
    path = next(path for path, each in model.named_modules() if each is module)
    is_pinned = any(is_within(path, pinned) for pinned in options.pin) and all(
        device.remote for device in options.allowed(path)
    )
    is_all_there = all(each.device in REMOTES for each in tensors)
    if (is_pinned and is_all_there) or next(module.children(), None) is None:
        raise FxsplitError(
            f"{path or 'The model'} cannot run on {remote.address}: it {reason}, so it cannot be captured as a graph. "
            "Move that code out of it, or pin it to a device of this machine and only its inner layers to the host."
        )
