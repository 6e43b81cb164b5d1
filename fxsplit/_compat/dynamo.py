"""Works with ``torch.compile``: learns what the user asked of it, and keeps it out of fxsplit's own Python.

Dynamo cannot trace a pipeline. So it is turned off where a call enters fxsplit, and the stages' graphs are compiled
instead, with the same backend and options. Like ``torch_private``, this file relies on torch's internals.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from fxsplit._compat.features import Feature, find
from fxsplit.errors import warn
from fxsplit.interrupts import with_cleanup, with_patches

P = ParamSpec("P")
T = TypeVar("T")

#: Without it, fxsplit's calls run as under ``torch.compiler.disable``.
_COMPILING = Feature("compile its stages with torch.compile")
_EVAL_FRAME = _COMPILING.needs("torch._dynamo:eval_frame")
_callback_from_stance = _COMPILING.needs("torch._dynamo.eval_frame:_callback_from_stance")
_get_callback = _COMPILING.needs("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
_set_callback = _COMPILING.needs("torch._C:_dynamo.eval_frame.set_eval_frame")
_set_lru_cache = _COMPILING.needs("torch._C:_dynamo.eval_frame._set_lru_cache")
_skip = _COMPILING.needs("torch._dynamo.decorators:skip")
_Inductor = _COMPILING.needs("torch:_TorchCompileInductorWrapper")
_OtherBackend = _COMPILING.needs("torch:_TorchCompileWrapper")
_set_frame_count = find("torch._C:_dynamo.eval_frame.set_fullgraph_compiled_frame_count", otherwise=lambda _: None)

#: The attribute that holds the module which ``torch.compile`` has wrapped.
WRAPPED = "_orig_mod"
_HIGHER_ORDER = "torch._higher_order_ops", "torch.nn.attention.flex_attention"


@dataclass(frozen=True)
class Compiler:
    """The arguments of one ``torch.compile``, as torch keeps them."""

    settings: Any = field(hash=False)

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        # A checkpoint's repeat must get the code that its first run got, also after a compilation for other sizes.
        _set_lru_cache(False)
        if isinstance(self.settings, _Inductor):
            # A CUDA graph would overwrite one micro-batch's results with the next one's.
            options = self.settings.config | {"triton.cudagraphs": False}
            return torch.compile(function, options=options, dynamic=self.settings.dynamic)
        return torch.compile(function, backend=self.settings, dynamic=self.settings.dynamic)


#: Says whether a compiled function should run its own Python, given the frame of its call and its compiler.
Bypass = Callable[[FrameType, Compiler | None], bool]


def compiler_of(function: Callable[..., Any] | None) -> Compiler | None:
    """The compiler of a function that ``torch.compile`` returned, or that wraps such a one."""
    while function is not None and not hasattr(function, "_torchdynamo_orig_callable"):
        function = getattr(function, "__wrapped__", None)
    if _COMPILING.problem or not isinstance(function, FunctionType):
        return None
    return _compiler_behind(inspect.getclosurevars(function).nonlocals.get("callback"))


def _compiler_behind(callback: Any) -> Compiler | None:
    """None if the callback compiles nothing, as under ``torch.compiler.disable``."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    is_known = isinstance(callback, _Inductor | _OtherBackend)
    return Compiler(callback) if is_known else None


def unwrapped(model: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` made ``model`` from, or else ``model``."""
    is_wrapper = any(kind.__module__.startswith("torch._dynamo") for kind in type(model).__mro__)
    return unwrapped(getattr(model, WRAPPED)) if is_wrapper else model


# ---- torch.compile around a call -----------------------------------------------------------------


class _Around(threading.local):
    compiler: Compiler | None = None
    bypass: Bypass | None = None


_AROUND = _Around()


def compiler_around() -> Compiler | None:
    """The ``torch.compile`` that was active when this thread called into fxsplit, if any."""
    return _AROUND.compiler


def under(compiler: Compiler | None, action: Callable[[], T]) -> T:
    """Run ``action`` with ``compiler`` as the one around it."""
    outer = _AROUND.compiler

    def run() -> T:
        _AROUND.compiler = compiler
        return action()

    return with_cleanup(run, lambda: setattr(_AROUND, "compiler", outer))


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """``torch.compiler.disable`` that notes the compiler which it turns off, and costs little if there is none."""

    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (callback := _get_callback()):
            return function(*args, **kwargs)
        try:
            _set_callback(None)
            return under(_compiler_behind(callback), lambda: function(*args, **kwargs))
        finally:
            _set_callback(callback)

    return functools.wraps(function)(_never_compiled(function) if _COMPILING.problem else _skip(enter))


def _never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    disabled, explain = torch.compiler.disable(function), torch.compiler.disable(warn)

    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            explain(f"The model runs uncompiled: {_COMPILING.problem}.")
        return disabled(*args, **kwargs)

    return enter


# ---- torch.compile inside a call -----------------------------------------------------------------


def bypassing(bypass: Bypass, action: Callable[[], T]) -> T:
    """Run ``action``. On this thread, a compiled function runs its own Python whenever ``bypass`` says so."""
    if _COMPILING.problem:
        with torch.compiler.set_stance("force_eager"):
            return action()
    outer = _AROUND.bypass

    def run() -> T:
        _AROUND.bypass = bypass
        return with_patches([(_EVAL_FRAME, "_callback_from_stance", _choose_callback)], action)

    return with_cleanup(run, lambda: setattr(_AROUND, "bypass", outer))


def needs_dynamo(frame: FrameType) -> bool:
    """Whether the compiled function is an op that takes functions, whose captured tensors only Dynamo finds."""
    return str(getattr(frame.f_locals.get("fn"), "__module__", "")).startswith(_HIGHER_ORDER)


def _choose_callback(callback: Any) -> Any:
    chosen, frame = _callback_from_stance(callback), sys._getframe(1)
    if not (callback and _AROUND.bypass and _AROUND.bypass(frame, _compiler_behind(chosen))):
        return chosen
    # With fullgraph=True, torch counts the compiled frames, and raises if there are none.
    if frame.f_locals.get("fullgraph_count_enabled"):
        _set_frame_count(-1)
    return None
