"""What PEFT's layers and wrappers need of a model that spans devices."""

from __future__ import annotations

import sys

from torch import nn

from fxsplit._compat.torch_private import CALL
from fxsplit.integrations.private_names import optional


def is_adapted_layer(module: nn.Module) -> bool:
    """Whether ``module`` is a layer with adapters. Merging them needs all its tensors on one device."""
    return _is_instance(module, "peft.tuners.tuners_utils:BaseTunerLayer", "keep a layer with its adapters")


def methods_across_layers(module: nn.Module, child: nn.Module | None = None) -> list[str]:
    """The methods of a wrapper that may mix the tensors of several layers. ``child`` is what it is about to wrap."""
    if not _is_instance(module, "peft:PeftModel", "run methods that reach across layers"):
        return []
    # LoRA's wrapper only passes calls on.
    if type(child or module.base_model) is optional("peft:LoraModel", "leave LoRA's wrapper alone"):
        return []
    return [name for name in (CALL, "prepare_inputs_for_generation") if hasattr(type(module), name)]


def _is_instance(module: nn.Module, path: str, purpose: str) -> bool:
    is_pefts = "peft" in sys.modules and any(str(base.__module__).startswith("peft.") for base in type(module).__mro__)
    return is_pefts and isinstance(module, optional(path, purpose) or ())
