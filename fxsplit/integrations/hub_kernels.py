"""Keeps a split transformers model on torch's own layers.

``from_pretrained`` turns hub kernels on by default, and each ``train()`` or ``eval()`` picks them anew for the device
of the first weight. They would fail in layers on another type of device, and a graph cannot hold their backward.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxsplit.integrations.pretrained import is_pretrained
from fxsplit.integrations.private_names import optional
from fxsplit.interrupts import with_cleanup, with_patches

_RESET = "transformers:PreTrainedModel.reset_kernels"
_SUSPENDED = "_fxsplit_suspended_kernels"


def suspend_kernels(model: nn.Module) -> None:
    """Turn the default kernels off. Those that the user has configured, or has turned on again since, stay."""
    for module in filter(is_pretrained, model.modules()):
        is_default = getattr(module, "use_kernels", False) and getattr(module, "kernel_config", None) is None
        if is_default and _SUSPENDED not in vars(module) and optional(_RESET, "turn hub kernels off"):
            vars(module)[_SUSPENDED] = True
            _reset(module)


def resume_kernels(model: nn.Module) -> None:
    """Let the kernels return at the next ``train()`` or ``eval()``, for the device that the model is on by then."""
    for module in model.modules():
        if vars(module).pop(_SUSPENDED, False):
            vars(module)["_use_kernels"] = True


def _reset(model: Any) -> None:
    # Resetting would also remove a forward that the user has put on a layer.
    own = {
        each: each.forward for each in model.modules() if "forward" in vars(each) and "_kernel_repo" not in vars(each)
    }

    def restore() -> None:
        for layer, forward in own.items():
            layer.forward = forward

    with_cleanup(lambda: with_patches([(model, "_kernels_device", torch.device("cpu"))], model.reset_kernels), restore)
