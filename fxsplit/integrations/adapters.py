"""What PEFT's layers and wrappers need of a model that spans devices."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from fxsplit._compat.torch_private import CALL


def is_adapted_layer(module: nn.Module) -> bool:
    """Whether ``module`` is a layer with adapters. Merging them needs all its tensors on one device."""
    return isinstance(module, _class("peft.tuners.tuners_utils", "BaseTunerLayer"))


def methods_across_layers(module: nn.Module, child: nn.Module | None = None) -> list[str]:
    """The methods of a wrapper that may mix the tensors of several layers. ``child`` is what it is about to wrap."""
    if not isinstance(module, _class("peft.peft_model", "PeftModel")):
        return []
    # LoRA's wrapper only passes calls on.
    if type(child or module.base_model) is _class("peft.tuners.lora.model", "LoraModel"):
        return []
    return [name for name in (CALL, "prepare_inputs_for_generation") if hasattr(type(module), name)]


def _class(module_name: str, name: str) -> Any:
    """Nothing is an instance of a class that has not been imported."""
    return getattr(sys.modules.get(module_name), name, ())
