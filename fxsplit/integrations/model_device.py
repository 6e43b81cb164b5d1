"""``model.device`` in transformers and diffusers, which is that of the first weight even if it is streamed."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_CLASSES = {"transformers.modeling_utils": "ModuleUtilsMixin", "diffusers.models.modeling_utils": "ModelMixin"}
#: For each module whose first weight is streamed, the device that it is streamed to.
_DEVICES: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()


def announce_devices(model: nn.Module, streamed: Mapping[torch.Tensor, torch.device]) -> None:
    """Have ``.device`` name the device that uses the first weight, since that is where callers send their inputs."""
    for kind in filter(None, (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES.items())):
        for module in (each for each in model.modules() if isinstance(each, kind)):
            _DEVICES.pop(module, None)
            if (first := next(module.parameters(), None)) is not None and first in streamed:
                _patch_device(kind)
                _DEVICES[module] = streamed[first]


@functools.cache
def _patch_device(kind: Any) -> None:
    own = kind.device.fget

    @functools.wraps(own)
    def device(module: nn.Module) -> torch.device:
        found = own(module)
        return _DEVICES.get(module, found) if found.type == "cpu" else found

    kind.device = property(device)
