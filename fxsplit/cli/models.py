"""From the name on the command line to a function that builds the model."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fxsplit.cli import diffusion, hub
from fxsplit.cli.example_inputs import dtype_called
from fxsplit.cli.failures import failing_as
from fxsplit.cli.flags import Flags
from fxsplit.errors import FxsplitError, suggestion


def builder(flags: Flags) -> Callable[[], nn.Module]:
    """Run the user's module, or read a Hugging Face config. The model itself is built by each call of the result."""
    target, dtype = flags.target, dtype_called(flags.dtype) if flags.dtype else None
    if dtype and not dtype.is_floating_point:
        raise FxsplitError(f"--dtype {flags.dtype} is not a floating-point type. Try bfloat16.")
    source, _, name = (part.strip() for part in target.rpartition(":"))
    if target.endswith(".py"):
        source, name = target, ""
    elif not source or os.path.exists(target):
        return _from_config(target, dtype, bool(flags.generate))
    found: object = _import(source)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            fault = f"{source} has no {name!r}." if name else f"Name the model, as in {source}:NAME."
            raise FxsplitError(fault + suggestion(attribute, _candidates(found)))
        found = getattr(found, attribute)
    return partial(_build, target, found, dtype)


def _from_config(name: str, dtype: torch.dtype | None, generates: bool) -> Callable[[], nn.Module]:
    try:
        return hub.builder(name, dtype, generates)
    except FxsplitError as error:
        # A hub that cannot be reached is not asked again.
        if isinstance(error.__cause__, OSError) or not (build := diffusion.builder(name, dtype)):
            raise
        return build


def _import(source: str) -> ModuleType:
    is_file, path = source.endswith(".py"), Path(source).expanduser()
    if is_file and not path.is_file():
        raise FxsplitError(f"There is no file {path}.")
    # As under `python file.py`, its neighbours can be imported. A script may parse its own flags as it is imported.
    sys.path[:0] = [*[str(path.resolve().parent)] * is_file, os.getcwd()]
    argv, sys.argv = sys.argv, [source]
    with failing_as(f"Importing {source}"), contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "argv", argv)
        if not is_file:
            return importlib.import_module(source)
        # This name cannot hide a real module.
        spec: Any = importlib.util.spec_from_file_location("__fxsplit_model__", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _candidates(owner: object) -> list[str]:
    """The models in a module, and the functions and classes that it defines."""
    home = getattr(owner, "__name__", "")
    return [
        name
        for name, each in getattr(owner, "__dict__", {}).items()
        if callable(each) and name[0] != "_"
        if isinstance(each, nn.Module) or str(getattr(each, "__module__", "")).startswith(home)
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
