"""PEFT's wrappers compute with several layers' tensors at once, outside the compiled model that they hold.

AdaLoRA adds up a penalty over all layers, and prompt tuning joins its own embeddings to the model's. Such methods of
a wrapper run in the eager executor's mode, which brings each op's operands together.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import is_tracing
from fxsplit.devices import CPU
from fxsplit.frontend.overrides import STATE, Method
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.runtime.returned import results_to


class _WrapperMode(Colocate):
    """On only while the wrapper's own Python runs."""


class AcrossLayers(Method, part="across layers"):
    """Stands in for the method ``name`` of a wrapper."""

    def __init__(self, wrapper: nn.Module, name: str) -> None:
        self.__self__, self.__name__ = wrapper, name

    def to_saved(self) -> tuple[Any, ...]:
        return self.__self__, self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, split = functools.partial(self.original, *args, **kwargs), _split_in(self.__self__)
        if split is None or is_tracing() or isinstance(private.innermost_function_mode(), Colocate):
            return call()
        mode = _WrapperMode({CPU, *(device.location for device in split.options.devices)})
        return results_to(Inputs.of(args, kwargs).device if self.__name__ == private.CALL else None, mode.run(call))


@functools.cache
def watch_for_wrappers() -> None:
    """From now on, notice a wrapper that is put around a compiled model."""
    register_module_module_registration_hook(_on_new_child)


def route_methods(module: nn.Module, child: nn.Module | None = None) -> None:
    """If ``module`` is such a wrapper, stand in for its methods. One that is being built is about to wrap ``child``."""
    for name in integrations.methods_across_layers(module, child):
        vars(module).setdefault(private.CALL_OVERRIDE if name == private.CALL else name, AcrossLayers(module, name))


def running_mode() -> Colocate | None:
    """The mode of the wrapper whose Python is running. A call of the compiled model must leave it."""
    mode = private.innermost_function_mode()
    return mode if isinstance(mode, _WrapperMode) else None


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and integrations.methods_across_layers(parent, child) and _split_in(child):
        route_methods(parent, child)


def _split_in(module: nn.Module) -> Any:
    return next((vars(each)[STATE] for each in module.modules() if STATE in vars(each)), None)
