"""From the name on the command line to a function that builds the model."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from fxsplit.cli import hub
from fxsplit.cli.failures import failing_as, suggestion
from fxsplit.errors import FxsplitError


def builder(target: str, dtype: torch.dtype | None, generates: bool) -> Callable[[], nn.Module]:
    """Run the user's module, or read a Hugging Face config. The model itself is built by each call of the result."""
    source, _, name = (part.strip() for part in target.rpartition(":"))
    if target.endswith(".py"):
        source, name = target, ""
    elif not source or os.path.exists(target):
        return hub.builder(target, dtype, generates)
    found: object = _import(source)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            fault = f"{source} has no {name!r}." if name else f"Name the model, as in {source}:NAME."
            raise FxsplitError(fault + suggestion(attribute, _candidates(found)))
        found = getattr(found, attribute)
    return partial(_build, target, found, dtype)


def _import(source: str) -> ModuleType:
    # A script may parse its own flags as it is imported.
    argv, sys.argv = sys.argv, [source]
    try:
        with failing_as(f"Importing {source}"):
            if source.endswith(".py"):
                return _import_file(Path(source).expanduser())
            sys.path.insert(0, os.getcwd())
            return importlib.import_module(source)
    finally:
        sys.argv = argv


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FxsplitError(f"There is no file {path}.")
    # As under `python file.py`, its neighbours can be imported. The name cannot hide a real module.
    sys.path[:0] = [str(path.resolve().parent), os.getcwd()]
    spec = importlib.util.spec_from_file_location("__fxsplit_model__", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _candidates(owner: object) -> list[str]:
    home = getattr(owner, "__name__", "")
    return [
        name
        for name, value in getattr(owner, "__dict__", {}).items()
        if not name.startswith("_")
        and (
            isinstance(value, nn.Module) or (callable(value) and str(getattr(value, "__module__", "")).startswith(home))
        )
    ]


def _build(target: str, found: object, dtype: torch.dtype | None) -> nn.Module:
    if callable(found) and not isinstance(found, nn.Module):
        with failing_as(f"Calling {target} without arguments"):
            found = found()
    if not isinstance(found, nn.Module):
        raise FxsplitError(
            f"{target} gives a {type(found).__name__}. Name a torch.nn.Module, or a function or class that builds one."
        )
    return nn.Module.to(found, dtype) if dtype else found
