"""A compiled model's ``generate``, which tells the planner how long the sequences will get."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from fxsplit import integrations
from fxsplit.capture.inputs import Inputs
from fxsplit.frontend.overrides import handler_of
from fxsplit.frontend.saving import Saved
from fxsplit.interrupts import with_patches
from fxsplit.runtime.returned import results_to
from fxsplit.trees import map_tensors


class Generate(Saved, part="generate"):
    """Stands in for the method. On a copy that is no longer split, it only passes the call on."""

    __name__ = "generate"

    def __init__(self, module: nn.Module) -> None:
        self.__self__: Any = module

    def to_saved(self) -> tuple[Any, ...]:
        return (self.__self__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, handler = self.__self__, handler_of(self.__self__)
        if handler is None:
            return self._method(*args, **kwargs)

        def generate() -> Any:
            device = integrations.prompt_device(module, kwargs)
            moved, named = map_tensors(lambda tensor: tensor.to(device or tensor.device), (args, kwargs))
            return with_patches(integrations.generation_patches(module), lambda: self._method(*moved, **named))

        result = handler.generate(module, integrations.lengths_of(module, args, kwargs), generate)
        return results_to(Inputs.of(args, kwargs).device, result)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._method)

    @property
    def _method(self) -> Any:
        return type(self.__self__).generate.__get__(self.__self__)


def route_generation(module: nn.Module) -> None:
    if integrations.can_generate(module):
        vars(module).setdefault("generate", Generate(module))


def unroute_generation(module: nn.Module) -> None:
    if isinstance(vars(module).get("generate"), Generate):
        del vars(module)["generate"]
