"""One line spreads a PyTorch model over unequal devices, keeps them busy, and changes nothing else."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fxsplit._compat.former_names import register_former_modules
from fxsplit.errors import DoesNotFitError, FxsplitError

if TYPE_CHECKING:
    from fxsplit.api import clip_grad_norm_, compile, explain, graph_module, plan, restore, train_step
    from fxsplit.frontend.verification import verify
    from fxsplit.plans import Plan
    from fxsplit.runtime.transfers import transfer

__all__ = [
    "DoesNotFitError",
    "FxsplitError",
    "Plan",
    "clip_grad_norm_",
    "compile",
    "explain",
    "graph_module",
    "plan",
    "restore",
    "train_step",
    "transfer",
    "verify",
]

_DEFINED_IN = {"Plan": "plans", "transfer": "runtime.transfers", "verify": "frontend.verification"}

register_former_modules()


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `fxsplit --help` and the solver should not pay.
    if name == "distributed":
        return importlib.import_module("fxsplit.distributed")
    # Saved models call _rebuild when they are loaded.
    if name not in (*__all__, "_rebuild"):
        raise AttributeError(f"module 'fxsplit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxsplit.{_DEFINED_IN.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
