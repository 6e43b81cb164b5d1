"""A compiled model's ``generate``, which tells the planner how long the sequences will get."""

from __future__ import annotations

import functools
from typing import Any

from fxsplit import integrations
from fxsplit.capture.inputs import Inputs
from fxsplit.frontend.overrides import Method, handler_of
from fxsplit.interrupts import with_patches
from fxsplit.runtime.returned import results_to
from fxsplit.trees import map_tensors


class Generate(Method, part="generate"):
    """Stands in for the method. On a copy that is no longer split, it only passes the call on."""

    __name__ = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, handler = self.__self__, handler_of(self.__self__)
        if handler is None:
            return self.original(*args, **kwargs)

        def generate() -> Any:
            device = integrations.prompt_device(module, kwargs)
            moved, named = map_tensors(lambda tensor: tensor.to(device or tensor.device), (args, kwargs))
            return with_patches(integrations.generation_patches(module), lambda: self.original(*moved, **named))

        lengths = integrations.lengths_of(module, args, kwargs)
        result = handler.with_ticket(functools.partial(handler.generate, module, lengths, generate))
        return results_to(Inputs.of(args, kwargs).device, result)
