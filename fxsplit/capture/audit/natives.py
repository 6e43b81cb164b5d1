"""Functions and classes written in C, which the audit cannot look into. Only those known to be pure are allowed."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import operator
import random
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import VALUES

FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.WrapperDescriptorType, types.MethodWrapperType),
)

_PURE_MODULES = frozenset(
    "builtins math cmath itertools unicodedata binascii zlib collections types typing numpy "
    "_abc _bisect _collections _functools _heapq _json _operator operator _sre _struct _typing _weakref".split()
)
#: The exceptions among those modules' functions.
_IMPURE_NAMES = frozenset(
    "open input print exec eval compile globals breakpoint __import__ fromfile tofile dump memmap".split()
)
#: Classes whose methods touch only their instance, which the watch has seen if it is older than the call.
_PURE_CLASSES: tuple[Any, ...] = (
    *VALUES,
    *(list, tuple, dict, set, frozenset, slice, collections.deque, re.Pattern, re.Match, BaseException),
    *(functools.partial, weakref.ref, contextvars.ContextVar, np.ndarray, np.generic, np.dtype, np.ufunc),
    *(torch.Tensor, torch.finfo, torch.iinfo, torch.memory_format, torch.qscheme, *private.PURE_CLASSES),
)
#: The flag of a class that is created at run time, as every class written in Python is.
_HEAP_TYPE = 1 << 9
_GETTER = re.compile(r"_?(\w+_)?(get|is|are|has)[_A-Z]")
_SETTER = re.compile(r"_?(\w+_)?set[_A-Z]")


class Effect(enum.Enum):
    """What a call of C code does besides computing a result from its arguments. Each value is a fallback reason."""

    NONE = ""
    GETS_SETTING = "reads one of torch's settings with {}()"
    SETS_SETTING = "changes one of torch's settings with {}()"
    READS_CLOCK = "reads the clock"
    READS_IDENTITY = "uses an object's id()"
    DRAWS = "draws Python random numbers"
    SEEDS = "uses the state of a torch.Generator"
    UNKNOWN = "calls {}(), which is not known to be free of side effects"


def effect_of(native: Any) -> Effect:
    """The effect of calling a function, a method or a class that is written in C."""
    name, receiver = getattr(native, "__name__", ""), getattr(native, "__self__", None)
    kind = native if isinstance(native, type) else getattr(native, "__objclass__", None)
    if kind is None and receiver is not None and not private.is_function_holder(receiver):
        kind = receiver if isinstance(receiver, type) else type(receiver)
    # A method is inherited from the class that has its code.
    if kind is not None and native is not kind:
        kind = next((each for each in kind.__mro__ if name in vars(each) and is_native(each)), kind)
    module = (kind.__module__ if kind else getattr(native, "__module__", None)) or ""

    if kind is not None and (issubclass(random.Random, kind) and kind is not object):
        return Effect.DRAWS
    if kind is torch.Generator:
        return Effect.SEEDS
    if module in ("time", "datetime") and name != "sleep":
        return Effect.READS_CLOCK
    if native is id or native is operator.is_ or native is operator.is_not:
        return Effect.READS_IDENTITY
    if name in _IMPURE_NAMES or module.startswith("numpy.random"):
        return Effect.UNKNOWN
    if (kind is not None and issubclass(kind, _PURE_CLASSES)) or private.is_recorded(native):
        return Effect.NONE
    if module.partition(".")[0] == "torch":
        other = Effect.SETS_SETTING if _SETTER.match(name) else Effect.UNKNOWN
        return Effect.GETS_SETTING if _GETTER.match(name) else other
    # Classes of extension modules that do not say where they are from claim to be built in.
    is_foreign = module == "builtins" and kind is not None and kind.__flags__ & _HEAP_TYPE
    return Effect.NONE if module.partition(".")[0] in _PURE_MODULES and not is_foreign else Effect.UNKNOWN


def name_of(native: Any) -> str:
    qualified = getattr(native, "__qualname__", type(native).__name__)
    return qualified.rpartition(".")[2] if private.is_function_holder(getattr(native, "__self__", None)) else qualified


@functools.lru_cache(maxsize=4096)
def is_native(kind: Any) -> bool:
    """Whether the class itself is written in C, so that its instances may have state that Python cannot see."""
    members = (member for name, member in vars(kind).items() if name not in ("__dict__", "__weakref__"))
    return not kind.__flags__ & _HEAP_TYPE or any(
        isinstance(member, (*FUNCTIONS, types.GetSetDescriptorType))
        and kind in (getattr(member, "__objclass__", None), getattr(member, "__self__", None))
        for member in members
    )
