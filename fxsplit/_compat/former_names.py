"""Lets ``torch.load`` find the classes that models saved in format 1 name, in modules that have since moved."""

from __future__ import annotations

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

#: What a pickle asks for, and where that is now.
_MOVED = {
    "fxsplit.compiled.split:Split": "fxsplit.frontend.split:Split",
    "fxsplit.compiled.overrides:Forward": "fxsplit.frontend.overrides:CompiledForward",
    "fxsplit.compiled.overrides:Convert": "fxsplit.frontend.overrides:CompiledApply",
    "fxsplit.compiled.generation:Generate": "fxsplit.frontend.generate:Generate",
    # As plain records, from which ``plans.migrations`` makes a plan.
    **{
        f"fxsplit.solve.problem:{name}": "types:SimpleNamespace"
        for name in ("Solution", "Problem", "Unit", "Cost", "Value", "Device", "Stage")
    },
}


def register_former_modules() -> None:
    """Put a stand-in for each former module where ``import`` finds it. It imports nothing until it is asked."""
    for name in {"fxsplit.compiled", *(former.partition(":")[0] for former in _MOVED)}:
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = functools.partial(_find, name)


def _find(module: str, name: str) -> Any:
    if (present := _MOVED.get(f"{module}:{name}")) is None:
        raise AttributeError(name)
    return pkgutil.resolve_name(present)
