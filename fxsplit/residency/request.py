"""A call that reaches a compiled model from outside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.integrations import Lengths


@dataclass(frozen=True)
class Request:
    """What is called, and on what.

    Attributes:
        module: The model, or one of its submodules.
        function: The Python that the call stands for, such as the model's own ``forward``.
        is_train_step: Whether ``function`` returns a loss, and backward is a part of the call.
        lengths: Set if the call is a step of ``generate``, and is to be planned for the steps after it too.
    """

    module: nn.Module
    function: Callable[..., Any]
    inputs: Inputs
    is_train_step: bool = False
    lengths: Lengths | None = None

    @property
    def key(self) -> tuple[nn.Module, str]:
        """Equal for calls of the same function."""
        return self.module, getattr(self.function, "__name__", "")
