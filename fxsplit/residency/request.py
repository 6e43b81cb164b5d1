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
    """
    Attributes:
        module: The model, or one of its submodules.
        function: The Python that the call stands for, such as the model's own ``forward``.
        is_train_step: Whether ``function`` returns a loss, and backward is a part of the call.
        lengths: Set if the call is the first step of ``generate``, and stands for all of them.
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
