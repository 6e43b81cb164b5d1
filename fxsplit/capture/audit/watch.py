"""Finds the Python state that a call can see, before the call can change it.

The audit says what runs: a module's attribute is read, a function begins, a line names a global. From each such
value the watch follows references, and keeps a ``StatePlace`` for everything that can change. State is either the
*model's*, where anything that cannot be watched is a doubt, or a *library's*: its registries and switches are guarded,
a few references deep, and the rest is trusted. An object of the user's in a library's registry is the model's again.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import contextvars
import datetime
import importlib.util
import logging
import os
import random
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit import natives
from fxsplit.capture.audit.bytecode import Line
from fxsplit.capture.audit.memoizers import MEMOIZER, Memoized, memoized_by
from fxsplit.capture.audit.places import Contents, Entries, SingleValue, StatePlace
from fxsplit.capture.guards import MISSING, VALUES
from fxsplit.capture.libraries import Owner, defined_in, owner_of
from fxsplit.plans.paths import is_within

#: Past this many objects, checking them at each call would cost more than the graph saves.
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 1 << 20
#: How far a library's own state is followed, and how large one of its registries may be.
_LIBRARY_DEPTH, _MAX_REGISTRY = 4, 1000
#: The depth that stands for the model's state.
_MODEL = sys.maxsize

_CONTAINERS = (dict, list, set, collections.deque)
#: Objects that never change, or whose use the audit or the recorder sees for itself.
_INERT = (
    *VALUES,
    *(np.generic, np.dtype, np.ufunc, re.Pattern, os.PathLike, logging.Logger, datetime.date, datetime.timedelta),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType, _thread.LockType, _thread.RLock),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(collections.namedtuple("T", "a"))["a"])),
    *(torch.memory_format, torch.finfo, torch.iinfo, torch.Generator, torch.Size, torch.SymInt),
    *private.INERT_CLASSES,
)
#: Classes written in C that have no state but what ``_instance`` finds.
_TRANSPARENT = {
    *(object, tuple, frozenset, *_CONTAINERS, collections.OrderedDict, collections.defaultdict, slice, property),
    *(types.SimpleNamespace, _thread._local, typing.Generic, partial, staticmethod, classmethod, types.MethodType),
}
#: What such classes refer to, outside any ``__dict__``.
_REFERENCES = "__func__ __self__ fget fset fdel func args keywords default_factory start stop step".split()
#: A line that names one of these may read any attribute of any object.
_DYNAMIC = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "attrgetter"})


class Watch:
    """
    Args:
        paths: Each module's path in the model, by ``id``.
        doubt: Takes a fallback reason, and whether the trace must end at once.
        judge: Takes each function or class written in C that the model's state leads to.
    """

    def __init__(self, paths: dict[int, str], doubt: Callable[..., None], judge: Callable[[Any], None]) -> None:
        self.places: list[StatePlace] = []
        self.tensors: list[torch.Tensor] = []
        #: The user's ``functools.cache`` objects, by the id of the code whose results they keep.
        self.memoizers: dict[int, Any] = {}
        self._paths, self._doubt, self._judge = paths, doubt, judge
        self._seen: dict[int, tuple[Any, int]] = {}
        self._disregarded: set[int] = set()
        self._pending: list[tuple[Any, str, int]] = []
        self._entries: dict[int, Entries] = {}
        self._contents: dict[int, Contents] = {}
        self._temporary: dict[int, nn.Module] = {}
        # A function's closure and defaults matter only once it runs. Both of these are by the id of its code.
        self._functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)
        self._running: dict[int, types.CodeType] = {}
        self._nested: set[int] = set()
        # A member of a class or of a Python module matters only once a line has named it.
        self._namespaces: list[tuple[Any, int]] = []
        self._names: dict[bool, set[str]] = {True: set(), False: set()}
        self._assigned: set[str] = set()
        for table in private.GLOBAL_HOOK_TABLES:
            self._container(table, "the global module hooks", _MODEL)

    # ---- what the audit reports ------------------------------------------------------------------

    def value(self, value: Any, label: str) -> None:
        """The call can reach ``value``."""
        self._pending.append((value, label, _MODEL))
        self._drain()

    def setting(self, read: Callable[[], Any]) -> None:
        """The call depends on what ``read`` returns."""
        self.places.append(SingleValue("", read, None, is_models=False))

    def attribute(self, module: nn.Module, members: dict[str, Any], name: str) -> None:
        """The call reads ``module.name``. ``members`` is the module's ``__dict__``."""
        if entries := self._attributes(module, members):
            if name == "__dict__":
                self._container(members, entries.prefix[:-1], _MODEL)
                self._pending += [(entries.read(each), entries.prefix + each, _MODEL) for each in members]
            elif name != private.CALL_OVERRIDE:
                label = entries.prefix[:-1] if name in private.MEMBER_TABLES else entries.prefix + name
                value = entries.read(name)
                # Hooks are watched by the tracer, which calls only some of them.
                self._pending += [(value, label, _MODEL)] if name not in private.HOOK_TABLES else []
        self._mention({name}, is_models=False)
        self._drain()

    def assignment(self, module: nn.Module, members: dict[str, Any], name: str) -> None:
        """The call is about to assign or delete ``module.name``."""
        if entries := self._attributes(module, members):
            entries.assign(name)
        self._drain()

    def function(self, code: types.CodeType) -> bool:
        """A function with this code begins. Return whether it is known, so that its closure is watched."""
        if id(code) not in self._running:
            self._running[id(code)] = code
            self._nested.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
            for function in self._functions.get(id(code), ()):
                self._open_function(function)
            self._drain()
        return id(code) in self._functions or id(code) in self._nested

    def has_run(self, code: types.CodeType) -> bool:
        return id(code) in self._running

    def line(self, line: Line, frame: types.FrameType, *, is_models: bool) -> None:
        """A line is about to run, in the user's code or else in a library's."""
        depth = _MODEL if is_models else _LIBRARY_DEPTH
        for name in line.globals:
            value = self._entries_of(frame.f_globals).read(name, is_models=is_models)
            if is_models and name not in frame.f_globals:
                value = self._entries_of(frame.f_builtins).read(name)
            self._pending.append((value, name, depth))
        for name in line.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
                self._pending += [(sys.modules.get(each), name, depth) for each in (name, name.partition(".")[0])]
        dynamic = _DYNAMIC & (line.globals | line.attributes) if is_models else ()
        if is_models and (assigned := line.assigned - self._assigned):
            self._assigned |= assigned
            self._names[True] -= assigned
        self._mention(line.attributes | ({"*"} if dynamic else set()), is_models=is_models)
        self._drain()

    def disregard(self, value: Any) -> None:
        """``value`` is the trace's own copy of something, so only its class can change."""
        self._disregarded.add(id(value))
        self.value(type(value), type(value).__name__)

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    # ---- following references --------------------------------------------------------------------

    def _drain(self) -> None:
        watched = len(self.places)
        try:
            while self._pending:
                self._visit(*self._pending.pop())
        except BaseException:
            # The call ends before it can touch these, and another thread's change to them must not be undone.
            del self.places[watched:]
            self._pending.clear()
            raise

    def _visit(self, value: Any, label: str, depth: int) -> None:
        kind = type(value)
        if value is MISSING or issubclass(kind, _INERT) or id(value) in self._disregarded:
            return
        owner = owner_of(_home(value))
        if depth != _MODEL and owner is Owner.USER:
            depth = _MODEL
        if depth <= self._seen.get(id(value), (None, 0))[1]:
            return
        self._seen[id(value)] = value, depth
        if len(self._seen) + len(self._pending) > MAX_OBJECTS:
            self._doubt(f"reads {label}, which leads to over {MAX_OBJECTS:,} Python objects", fatal=True)
        if depth == _MODEL and private.reveals_tracing(value):
            self._doubt(f"asks whether it is being traced, with {label}")
        inner = depth if depth == _MODEL else depth - 1
        self._pending += [(child, label, inner) for child in self._open(value, label, depth, owner)]

    def _open(self, value: Any, label: str, depth: int, owner: Owner) -> Iterable[Any]:
        """Watch ``value`` itself, and return what it refers to."""
        kind, is_models = type(value), depth == _MODEL
        if issubclass(kind, nn.Module):
            return ()  # Modules report their own reads, one attribute at a time.
        if issubclass(kind, torch.Tensor):
            return self._tensor(value) if kind is not private.FakeTensor else ()
        if kind is types.FunctionType:
            return self._function(value, owner)
        if issubclass(kind, type):
            return self._class(value, depth)
        if issubclass(kind, types.ModuleType):
            if is_models or owner not in (Owner.STANDARD, Owner.PURE_STANDARD, Owner.TRACER):
                self._add_namespace(value, depth)
            return ()
        if kind is MEMOIZER:
            return self._memoizer(value, owner)
        if not is_models:
            is_registry = issubclass(kind, (*_CONTAINERS, tuple)) and len(value) <= _MAX_REGISTRY
            is_followed = is_registry or owner is Owner.LIBRARY or kind in (partial, property, types.MethodType)
            return self._instance(value, label, depth) if is_followed or kind in (staticmethod, classmethod) else ()
        return () if owner is Owner.TRACER and _home(value).startswith("fxsplit") else self._models(value, label)

    def _models(self, value: Any, label: str) -> Iterable[Any]:
        match value:
            case weakref.ref():
                self.setting(partial(_id_of_referent, value))
                return (value(),)
            case np.ndarray() if value.nbytes <= MAX_ARRAY_BYTES and value.dtype != object:
                self.places.append(SingleValue(label, value.tobytes, partial(_refill_array, value), is_models=True))
                self.setting(partial(getattr, value, "shape"))
                return ()
            case contextvars.ContextVar():
                self.places.append(SingleValue(label, partial(_context_value, value), value.set, is_models=True))
                return (_context_value(value),)
            case types.MappingProxyType():
                self._container(value, label, _MODEL)
                return value.values()
            case random.Random():
                self._doubt(f"draws Python random numbers from {label}", fatal=True)
            case Iterator() | np.random.Generator() | np.random.RandomState():
                self._doubt(f"reads {label}, a {type(value).__name__} that changes as it is used", fatal=True)
            case _ if callable(value) and _is_native_function(value):
                self._judge(value)
                receiver = getattr(value, "__self__", None)
                return () if private.is_function_holder(receiver) else (receiver,)
        if any(natives.is_native(each) and each not in _TRANSPARENT for each in type(value).__mro__):
            if not _is_stateless(value):
                self._doubt(
                    f"reads {label}, a {type(value).__name__} whose state cannot be checked", fatal=callable(value)
                )
            return ()
        return self._instance(value, label, _MODEL)

    def _instance(self, value: Any, label: str, depth: int) -> Iterable[Any]:
        kind: type = type(value)
        is_models = depth == _MODEL
        children: list[Any] = [] if natives.is_native(kind) else [kind]
        if isinstance(value, _CONTAINERS):
            self._container(value, label, depth)
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            items = [*dict.keys(value), *dict.values(value)] if isinstance(value, dict) else list(value)
            # A library's table of its own classes would lead to all of the library.
            children += [each for each in items if is_models or not _is_trusted_class(each)]
        for base in kind.__mro__:
            if base in _TRANSPARENT:
                children += [getattr(value, name) for name in _REFERENCES if name in vars(base)]
                continue
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    read = partial(_slot_value, slot, value)
                    place = SingleValue(
                        f"{label}.{slot.__name__}", read, partial(_set_slot, slot, value), is_models=is_models
                    )
                    self.places.append(place)
                    children.append(read())
        if kind.__dictoffset__ or isinstance(value, _thread._local):
            # Both can be replaced, and a thread-local object has other attributes on another thread.
            self.places += [SingleValue(label, partial(each, value), None, is_models=False) for each in (type, vars)]
            self._container(vars(value), label, depth)
            children += vars(value).values()
        return children

    def _tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        self._container(vars(tensor), "a tensor's attribute", _MODEL)
        return [value for name, value in vars(tensor).items() if not name.startswith("_")]

    def _function(self, function: types.FunctionType, owner: Owner) -> Iterable[Any]:
        if is_within(defined_in(function) or "", str(__package__)):
            return ()  # One of the trace's own patches.
        if function not in (known := self._functions[id(function.__code__)]):
            known.append(function)
            if id(function.__code__) in self._running:
                self._open_function(function)
        if owner is Owner.USER:
            return (vars(function),)
        # A decorator keeps what it wraps, or its registry, in attributes.
        self._pending += [(each, function.__name__, _LIBRARY_DEPTH) for each in vars(function).values()]
        registry = vars(function).get("registry")
        return (registry,) if isinstance(registry, types.MappingProxyType) else ()

    def _open_function(self, function: types.FunctionType) -> None:
        is_models = owner_of(defined_in(function)) is Owner.USER
        depth, name = _MODEL if is_models else _LIBRARY_DEPTH, function.__name__
        for part in ("__code__", "__defaults__", "__kwdefaults__") if is_models else ("__code__",):
            read, store = partial(getattr, function, part), partial(setattr, function, part)
            self.places.append(SingleValue(f"{name}.{part}", read, store, is_models=is_models))
        self._pending += [(each, name, depth) for each in (function.__defaults__, function.__kwdefaults__)]
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell, depth
                read, store = (partial(each, types.CellType.cell_contents, cell) for each in (_slot_value, _set_slot))
                self.places.append(SingleValue(variable, read, store, is_models=is_models))
                self._pending.append((read(), variable, depth))

    def _memoizer(self, memoizer: Any, owner: Owner) -> Iterable[Any]:
        """A hit runs no code, so what ``functools.cache`` holds is state. More may be added, but nothing dropped."""
        if owner is not Owner.USER:
            return (memoizer.__wrapped__,)
        self.memoizers[id(getattr(memoizer.__wrapped__, "__code__", memoizer))] = memoizer
        self.places.append(Memoized(memoizer))
        return memoizer.__wrapped__, *memoized_by(memoizer)

    def _class(self, kind: type, depth: int) -> Iterable[Any]:
        if natives.is_native(kind):
            if depth == _MODEL:
                self._judge(kind)
            return ()
        is_models = owner_of(kind.__module__) is Owner.USER
        if id(kind) not in self._contents:
            self._contents[id(kind)] = Contents(kind.__name__, vars(kind), is_models=is_models, of_class=kind)
            self.places.append(self._contents[id(kind)])
        # Python finds special methods, and `super()` any method, without a line that names them on this class.
        self._pending += [
            (member, f"{kind.__name__}.{name}", _LIBRARY_DEPTH)
            for name, member in vars(kind).items()
            if _is_method(member) and name not in ("__dict__", "__weakref__")
        ]
        self._add_namespace(kind, depth)
        return [each for each in (*kind.__bases__, type(kind)) if not natives.is_native(each)]

    def _add_namespace(self, namespace: Any, depth: int) -> None:
        self._namespaces.append((namespace, depth))
        for is_models, names in self._names.items():
            self._look_up(namespace, depth, names, is_models)

    def _mention(self, names: Iterable[str], *, is_models: bool) -> None:
        if new := set(names) - self._names[is_models]:
            self._names[is_models] |= new
            for namespace, depth in self._namespaces:
                self._look_up(namespace, depth, new, is_models)

    def _look_up(self, namespace: Any, depth: int, names: set[str], by_model: bool) -> None:
        """Any of the attributes that lines have named may be read from this class or Python module."""
        members, is_class = vars(namespace), isinstance(namespace, type)
        is_users = owner_of(_home(namespace)) is Owner.USER
        if not (by_model or is_class) and is_users:
            return
        if "*" in names and is_users:
            names = {*names, *members}
            self.setting(partial(len, members))
        inner = _MODEL if is_users or (by_model and depth == _MODEL) else _LIBRARY_DEPTH
        for name in names if inner == _MODEL and not is_class else names & members.keys():
            if name.startswith("__") or name == "_abc_impl":
                continue
            # A library's module may import its members when they are first asked for.
            is_models = is_users or (by_model and name in self._assigned)
            if is_class:
                self._contents[id(namespace)].is_models |= is_models
            value = members[name] if is_class else self._entries_of(members).read(name, is_models=is_models)
            self._pending.append((value, f"{namespace.__name__}.{name}", inner))

    def _attributes(self, module: nn.Module, members: dict[str, Any]) -> Entries | None:
        """None for a module that the call itself builds, such as a loss, which has no state from before it."""
        if id(members) not in self._entries and id(module) not in self._temporary:
            self._pending.append((type(module), type(module).__name__, _MODEL))
            if private.MEMBER_TABLES[0] not in members:
                self._temporary[id(module)] = module
                return None
            owner = self._paths.get(id(module)) or "self"
            entries = self._entries_of(members, f"{owner}.")
            self.setting(partial(type, module))
            for table in (*private.HOOK_TABLES, *private.MEMBER_TABLES):
                if isinstance(value := entries.read(table), dict):
                    self._container(value, owner, _MODEL)
                    self._pending += [(value, owner, _MODEL)] if table in private.MEMBER_TABLES else []
        return self._entries.get(id(members))

    def _entries_of(self, namespace: dict[str, Any], prefix: str = "") -> Entries:
        if id(namespace) not in self._entries:
            self._entries[id(namespace)] = Entries(namespace, prefix)
            self.places.append(self._entries[id(namespace)])
        return self._entries[id(namespace)]

    def _container(self, container: Any, label: str, depth: int) -> None:
        if id(container) not in self._contents:
            self._contents[id(container)] = Contents(label, container, is_models=False)
            self.places.append(self._contents[id(container)])
        self._contents[id(container)].is_models |= depth == _MODEL


def _home(value: Any) -> str:
    """The name of the Python module that a function, a class, a Python module or an object's class is from."""
    kind = type(value)
    if kind in (types.FunctionType, MEMOIZER) or kind.__name__ == "cython_function_or_method":
        return defined_in(value) or ""
    if issubclass(kind, types.ModuleType):
        return str(vars(value).get("__name__"))
    return str((value if issubclass(kind, type) else kind).__module__)


def _is_trusted_class(value: Any) -> bool:
    return issubclass(type(value), type) and owner_of(value.__module__) is not Owner.USER


def _is_method(member: Any) -> bool:
    return hasattr(type(member), "__get__") and not isinstance(member, (*natives.FUNCTIONS, *_INERT))


def _is_native_function(value: Any) -> bool:
    """Built in, or made by a tool such as Cython or NumPy that has a function class of its own."""
    kind: type = type(value)
    is_made = natives.is_native(kind) and kind not in _TRANSPARENT and hasattr(kind, "__get__")
    return isinstance(value, natives.FUNCTIONS) or (is_made and hasattr(value, "__name__"))


def _is_stateless(value: Any) -> bool:
    return type(value).__module__ in ("typing", "operator")


def _id_of_referent(reference: weakref.ref[Any]) -> int:
    return id(reference())


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    with contextlib.suppress(LookupError):
        return variable.get()
    return MISSING


def _slot_value(slot: Any, holder: Any) -> Any:
    with contextlib.suppress(AttributeError, ValueError):
        return slot.__get__(holder)
    return MISSING


def _set_slot(slot: Any, holder: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(holder)
    else:
        slot.__set__(holder, value)


def _refill_array(array: np.ndarray, contents: bytes) -> None:
    array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)
