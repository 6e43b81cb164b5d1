"""Whose code is this: Python's, torch's, a trusted library's, or the user's?"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch

from fxsplit import integrations
from fxsplit._compat.torch_private import TRACING_MODULES
from fxsplit.plans.paths import is_within

_FRAMEWORK = frozenset({"torch", "numpy", "typing_extensions"})
#: Standard modules that compute from their arguments alone, or whose effects the audit handles by itself.
_PURE_STANDARD = frozenset(
    "abc bisect collections contextlib copy copyreg dataclasses enum fractions functools heapq importlib inspect json "
    "keyword logging numbers operator re reprlib statistics string textwrap types typing warnings weakref "
    "_collections_abc _frozen_importlib _frozen_importlib_external _py_warnings _weakrefset".split()
)


class Owner(enum.IntEnum):
    """Who wrote a module, which decides how closely the audit looks at it. The most closely audited is first."""

    USER = enum.auto()
    #: A package in ``integrations.TRUSTED_PACKAGES``.
    LIBRARY = enum.auto()
    #: torch, its backends and NumPy, which act on behalf of their caller.
    FRAMEWORK = enum.auto()
    #: The standard library, which does too.
    STANDARD = enum.auto()
    PURE_STANDARD = enum.auto()
    #: fxsplit, and the parts of torch that tracing is made of or that the graph stands for.
    TRACER = enum.auto()


@functools.cache
def owner_of(module_name: str | None) -> Owner:
    name = module_name if isinstance(module_name, str) else ""
    package = name.partition(".")[0]
    if package in ("fxsplit", "sympy", "mpmath") or any(is_within(name, each) for each in TRACING_MODULES):
        return Owner.TRACER
    if package in _FRAMEWORK or name in _backend_modules():
        return Owner.FRAMEWORK
    if package.startswith("namedtuple_"):  # The globals of a named tuple's generated constructor.
        return Owner.PURE_STANDARD
    if package in sys.stdlib_module_names and not _is_shadowed(package):
        return Owner.PURE_STANDARD if package in _PURE_STANDARD else Owner.STANDARD
    return Owner.LIBRARY if package in integrations.TRUSTED_PACKAGES else Owner.USER


def _backend_modules() -> set[str | None]:
    """Where the functions of the accelerator's module are from, which for a plug-in is outside torch."""
    accelerator = torch.accelerator.current_accelerator()
    members = vars(torch.get_device_module(accelerator)).values() if accelerator else ()
    return {defined_in(each) for each in members if isinstance(each, FunctionType)} - set(sys.stdlib_module_names)


def _is_shadowed(name: str) -> bool:
    """Whether a file of the user's has taken the name of a standard module."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and not file.startswith((sys.base_prefix, sys.base_exec_prefix))


def frame_owner(frame: FrameType) -> Owner:
    return owner_of(frame.f_globals.get("__name__"))


def is_framework(module_name: str | None) -> bool:
    """Whether the module is no part of any model."""
    return owner_of(module_name) not in (Owner.USER, Owner.LIBRARY)


def is_trusted(module_name: str | None) -> bool:
    return owner_of(module_name) is not Owner.USER


def defined_in(code: Any) -> str | None:
    """The module that holds the code of a function, method, class or callable object."""
    while isinstance(code, functools.partial):
        code = code.func
    code = getattr(code, "__func__", code)
    # Decorators copy __module__ from what they wrap, so the globals are the better witness.
    return code.__globals__.get("__name__") if hasattr(code, "__globals__") else getattr(code, "__module__", None)


def callers(frame: FrameType | None, stop: FrameType | None) -> Iterator[FrameType]:
    """``frame`` and the frames that called it, up to ``stop``."""
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def model_frame(frame: FrameType | None, stop: FrameType | None) -> FrameType | None:
    """The innermost frame above ``stop`` that belongs to the model."""
    while frame is not None and frame is not stop:
        if owner_of(frame.f_globals.get("__name__")) <= Owner.LIBRARY:
            return frame
        frame = frame.f_back
    return None
