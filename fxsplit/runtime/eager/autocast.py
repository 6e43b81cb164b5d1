"""Lets stages on the CPU follow the accelerator's autocast. Torch keeps a setting for each kind of device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit.interrupts import with_cleanup
from fxsplit.runtime.cpu_results import is_kept_on_cpu
from fxsplit.trees import map_tensors, tensors_in

T = TypeVar("T")

#: Autocast's dtype for the accelerator and for the CPU; None where it is off.
Setting = tuple[torch.dtype | None, torch.dtype | None]

_HALVES = (torch.float16, torch.bfloat16)
_WIDENS: dict[tuple[Any, ...], bool] = {}


@dataclass(frozen=True)
class SharedAutocast:
    """One setting for both kinds of device, during one eager call.

    Attributes:
        dtype: The accelerator's setting when the call began. The call begins by giving it to the CPU too.
    """

    accelerator: torch.device
    dtype: torch.dtype | None

    @classmethod
    def of(cls, accelerator: torch.device) -> SharedAutocast:
        return cls(accelerator, _dtype(accelerator.type))

    def setting(self) -> Setting:
        return _dtype(self.accelerator.type), _dtype("cpu")

    def run(self, setting: Setting, action: Callable[[], T]) -> T:
        """Run ``action`` with ``setting``. Whatever it does to autocast, the thread's own setting comes back."""
        kinds = self.accelerator.type, "cpu"
        before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]

        def changed() -> T:
            for kind, dtype in zip(kinds, setting, strict=True):
                _set(kind, dtype is not None, dtype or torch.get_autocast_dtype(kind))
            return action()

        def restore() -> None:
            for each in before:
                _set(*each)

        return with_cleanup(changed, restore)

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run one op. If the model has changed either kind's setting, that change holds for both."""
        present = self.setting()
        if args and is_kept_on_cpu(args[0]) and not any(isinstance(each, torch.nn.Parameter) for each in args):
            # The unsplit model runs this op on the CPU too, where only a setting that it has made itself applies.
            setting = present[0], None if present[1] == self.dtype else present[1]
            return self.run(setting, functools.partial(func, *args, **kwargs))
        dtype = next((each for each in present if each != self.dtype), self.dtype)
        if present != (dtype, dtype):
            return self.run((dtype, dtype), functools.partial(self.call, func, *args, **kwargs))
        tensors = tensors_in((args, kwargs)) if dtype is not None else []
        if any(each.is_cpu and each.dtype in _HALVES for each in tensors) and self._widens(func, args, kwargs):
            args, kwargs = map_tensors(lambda each: each.float() if each.dtype in _HALVES else each, (args, kwargs))
        return func(*args, **kwargs)

    def _widens(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the accelerator's autocast runs this op in float32, as it does softmax. The CPU's has other rules."""
        dtypes = (each.dtype if isinstance(each, Tensor) else each for each in (*args, *kwargs.values()))
        key = getattr(func, "__qualname__", func), *(each for each in dtypes if isinstance(each, torch.dtype))
        if key not in _WIDENS:
            run = functools.partial(self._result_dtype, func, args, kwargs)
            _WIDENS[key] = run() == torch.float32 != self.run((None, None), run)
        return _WIDENS[key]

    def _result_dtype(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
        def fake(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.accelerator)

        mode = private.FakeTensorMode()
        try:
            with mode:
                args, kwargs = map_tensors(fake, (args, kwargs))
                return getattr(func(*args, **kwargs), "dtype", None)
        except Exception:  # It needs values, or refuses these dtypes. The real call will say so if that matters.
            return None


def _dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _set(kind: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype)
