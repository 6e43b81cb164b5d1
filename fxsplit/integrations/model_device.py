"""``.device`` in transformers and diffusers, which is where callers put their inputs.

The libraries answer with the device of the first weight, which may be streamed, or move with a new plan.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fxsplit.integrations.pretrained import DIFFUSERS_MODEL
from fxsplit.integrations.private_names import loaded_class

#: For each module whose first weight is streamed, the device that it is streamed to.
_DEVICES: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()


def announce_devices(model: nn.Module, streamed: Mapping[torch.Tensor, torch.device]) -> None:
    """Have a model's ``.device`` name the device that uses its first weight, even if that is streamed."""
    for kind in map(loaded_class, ("transformers.modeling_utils:ModuleUtilsMixin", DIFFUSERS_MODEL)):
        for module in (each for each in model.modules() if isinstance(each, kind)):
            _DEVICES.pop(module, None)
            if (first := next(module.parameters(), None)) is not None and first in streamed:
                override_device(kind, _streamed_to)
                _DEVICES[module] = streamed[first]


def _streamed_to(module: nn.Module) -> torch.device | None:
    return _DEVICES[module] if module in _DEVICES and next(module.parameters()).is_cpu else None


@functools.cache
def override_device(kind: Any, find: Callable[[Any], torch.device | None]) -> None:
    """From now on, ``.device`` of an instance of ``kind`` is what ``find`` gives for it, unless that is None."""
    own = kind.device.fget
    kind.device = property(functools.wraps(own)(lambda instance: find(instance) or own(instance)))
