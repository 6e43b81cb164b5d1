"""Whose code is this: Python's, torch's, a trusted library's, or the user's?"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

from fxsplit import integrations

_FRAMEWORK = frozenset({"torch", "fxsplit", "numpy", "sympy", "typing_extensions"})


def package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_standard(module_name: str | None) -> bool:
    return package(module_name) in sys.stdlib_module_names and not _shadowed(package(module_name))


@functools.cache
def _shadowed(name: str) -> bool:
    """Whether a file of the user's has taken the name of a standard module."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and not file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_framework(module_name: str | None) -> bool:
    return package(module_name) in _FRAMEWORK or is_standard(module_name)


def is_trusted(module_name: str | None) -> bool:
    """Whether the module's globals and hooks are known to hold nothing that a graph could miss."""
    return is_framework(module_name) or package(module_name) in integrations.TRUSTED_PACKAGES


def defined_in(code: Any) -> str | None:
    """The module that holds the code of a function, method, class or callable object."""
    while isinstance(code, functools.partial):
        code = code.func
    code = getattr(code, "__func__", code)
    # Decorators copy __module__ from what they wrap, so the globals are the better witness.
    return code.__globals__.get("__name__") if hasattr(code, "__globals__") else getattr(code, "__module__", None)


def model_line(frame: FrameType | None, stop: FrameType | None) -> str:
    """``file:line`` of the innermost frame above ``stop`` that belongs to the model."""
    while frame is not None and frame is not stop:
        if not is_framework(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
