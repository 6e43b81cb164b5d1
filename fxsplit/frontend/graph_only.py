"""A device that has none of the user's code, such as another machine's, runs a module as a graph or not at all."""

from __future__ import annotations

from torch import nn

from fxsplit.errors import FxsplitError
from fxsplit.options import Options
from fxsplit.plans.paths import is_within


def check_may_run_eagerly(model: nn.Module, module: nn.Module, options: Options, reason: str) -> None:
    """Python here may call that device's submodules one by one, but not if it was itself meant to run there."""
    if not (hosts := {device.location: device.name for device in options.devices if not device.backend.runs_python}):
        return
    tensors = (*module.parameters(), *module.buffers())
    if (host := next((hosts[each.device] for each in tensors if each.device in hosts), None)) is None:
        return
    if options.mode == "eager":
        raise FxsplitError(f'{host} runs only graphs, as it has none of your code. Leave out mode="eager".')
    path = next(path for path, each in model.named_modules() if each is module)
    is_pinned = any(is_within(path, pinned) for pinned in options.pin)
    is_pinned = is_pinned and all(device.location in hosts for device in options.allowed(path))
    is_all_there = all(each.device in hosts for each in tensors)
    if (is_pinned and is_all_there) or next(module.children(), None) is None:
        raise FxsplitError(
            f"{path or 'The model'} cannot run on {host}: it {reason}, so it cannot be captured as a graph. "
            "Move that code out of it, or pin it to a device of this machine and only its inner layers to the host."
        )
