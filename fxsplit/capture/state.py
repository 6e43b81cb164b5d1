"""The Python state that a call can see: watched while tracing, put back after, and guarded from then on."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import random
import re
import sys
import types
import weakref
from collections import deque, namedtuple
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxsplit.capture.guards import VALUES, Guard, same
from fxsplit.capture.libraries import defined_in, is_trusted, package
from fxsplit.torch_private import CALL_OVERRIDE, GLOBAL_HOOK_TABLES, HOOK_TABLES, MEMBER_TABLES

#: Past this many objects, checking them at each call would cost more than the graph saves.
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 1 << 20

_MISSING = object()
_INERT = (
    *VALUES,
    *(np.generic, np.dtype, np.ufunc, slice, property, re.Pattern, os.PathLike, logging.Logger),
    *(torch.memory_format, torch.finfo, torch.iinfo, torch.Tensor, types.CodeType),
    *(types.MethodWrapperType, type(vars(namedtuple("Record", "field"))["field"])),
)


class UnwatchableError(Exception):
    """The call can reach state whose changes could be neither seen nor undone."""


@dataclass(frozen=True)
class _Saved:
    """One place that holds state: how to read it, what it held, and how to put that back."""

    label: str
    read: Callable[[], Any]
    value: Any
    restore: Callable[[Any], object]
    container: Collection[Any] | None = None
    guarded: bool = True


class Watch:
    """Follows references from whatever a call reads, before the call can change it."""

    def __init__(self, paths: dict[int, str]) -> None:
        self.unwatchable: list[str] = []
        self._paths = paths
        self._seen: dict[Any, Any] = {}
        self._saved: list[_Saved] = []
        self._written: dict[int, Any] = {}
        self._temporary: set[int] = set()
        self._tensors: list[torch.Tensor] = []
        self._pending: list[tuple[Any, str]] = []
        for table in GLOBAL_HOOK_TABLES:
            self._container(table, "the global module hooks")

    def attribute(self, module: nn.Module, members: dict[str, Any], name: str) -> None:
        """Note that the call reads ``module.name``. ``members`` is the module's ``__dict__``."""
        if not self._first((id(members), name), members):
            return
        owner = self._paths.get(id(module)) or "self"
        if id(members) not in self._seen and MEMBER_TABLES[0] not in members:
            self._temporary.add(id(members))
        if id(members) in self._temporary:
            # A module that the call itself builds, such as a loss, has no state from before it.
            self._class_members(type(module), (name,))
            self._drain()
            return
        if self._first(id(members), members):
            self._container(members, owner, guarded=False)
            self._slot(partial(type, module), owner, lambda _: None)
            for table in (*HOOK_TABLES, *MEMBER_TABLES):
                if isinstance(members.get(table), dict):
                    self._container(members[table], owner)
                    self._entry(members, table, owner)
        if name in ("__dict__", CALL_OVERRIDE):
            return
        self._entry(members, name, f"{owner}.{name}")
        if name not in HOOK_TABLES:
            self._pending.append((members.get(name), f"{owner}.{name}"))
        self._class_members(type(module), (name,))
        self._drain()

    def value(self, value: Any, label: str) -> None:
        """Note that the call can reach ``value``."""
        self._pending.append((value, label))
        self._drain()

    def tensor(self, tensor: torch.Tensor) -> None:
        if self._first(id(tensor), tensor):
            self._tensors.append(tensor)
            self._container(vars(tensor), "a tensor's attribute")

    def undo_writes(self) -> dict[str, list[Any]]:
        """Put back whatever the call changed. Return what it had written, by name."""
        written: dict[str, list[Any]] = {}
        for index, saved in enumerate(self._saved):
            if not same(now := saved.read(), saved.value):
                written.setdefault(_name_of_change(saved, now), []).append(now)
                self._written[index] = now
        for index in self._written:
            self._saved[index].restore(self._saved[index].value)
        return written

    def redo(self) -> Callable[[], None] | None:
        """A function that makes the undone writes again; None unless they all stored plain values."""
        writes = [(self._saved[index], value) for index, value in self._written.items()]
        if not all(_adds_only_values(saved, value) for saved, value in writes):
            return None

        def write() -> None:
            for saved, value in writes:
                saved.restore(value)

        return write

    def guard(self, *, ignoring_writes: bool = False) -> Guard:
        ignored = self._written if ignoring_writes else ()
        kept = [saved for index, saved in enumerate(self._saved) if saved.guarded and index not in ignored]
        containers = [saved.container for saved in kept if saved.container is not None]
        return Guard(containers, [saved.read for saved in kept if saved.container is None], self._tensors)

    def _first(self, key: Any, keep_alive: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = keep_alive
        return True

    def _drain(self) -> None:
        while self._pending:
            value, label = self._pending.pop()
            # Modules report their own reads, one attribute at a time.
            if issubclass(type(value), (*_INERT, nn.Module)) or not self._first(id(value), value):
                continue
            if package(type(value).__module__) == "fxsplit":
                continue
            if len(self._seen) + len(self._pending) > MAX_OBJECTS:
                self._pending.clear()
                raise UnwatchableError(f"reads {label}, which leads to over {MAX_OBJECTS:,} Python objects")
            self._pending += [(child, label) for child in self._open(value, label)]

    def _open(self, value: Any, label: str) -> Iterable[Any]:
        """Watch ``value`` itself, and return what it refers to."""
        match value:
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return value.__func__, value.__self__
            case types.BuiltinFunctionType():
                return (value.__self__,)
            case weakref.ref():
                return (value(),)
            case types.ModuleType():
                return () if is_trusted(value.__name__) else self._namespace(value, label)
            case staticmethod() | classmethod():
                return (value.__func__,)
            case partial():
                return value.func, value.args, value.keywords
            case type():
                self._class_members(value, {name for each in value.__mro__ for name in vars(each)})
                return ()
            case np.ndarray() if value.nbytes <= MAX_ARRAY_BYTES and value.dtype != object:
                self._slot(value.tobytes, label, partial(_refill_array, value))
                return ()
            case random.Random() if not isinstance(value, random.SystemRandom):
                self._slot(value.getstate, label, value.setstate)
                return ()
            case contextvars.ContextVar():
                self._slot(partial(value.get, _MISSING), label, value.set)
                return (value.get(None),)
            case types.MappingProxyType():
                self._slot(lambda: tuple(value.items()), label, lambda _: None)
                return value.values()
            case Iterator() | np.random.Generator() | np.random.RandomState():
                self._pending.clear()
                raise UnwatchableError(f"reads {label}, a {type(value).__name__} that changes as it is used")
        return self._instance(value, label)

    def _namespace(self, module: types.ModuleType, label: str) -> Iterable[Any]:
        """A Python module that is held like any object, such as a file of settings."""
        names = [name for name in vars(module) if not name.startswith("__")]
        for name in names:
            self._entry(vars(module), name, f"{label}.{name}")
        return [vars(module)[name] for name in names if not isinstance(vars(module)[name], types.ModuleType)]

    def _instance(self, value: Any, label: str) -> Iterable[Any]:
        children: list[Any] = [type(value)]
        if is_container := isinstance(value, dict | list | set | deque | tuple | frozenset):
            if not isinstance(value, tuple | frozenset):
                self._container(value, label)
            children += dict.values(value) if isinstance(value, dict) else value
        slots = [
            member
            for each in type(value).__mro__
            if "__slots__" in vars(each)
            for member in vars(each).values()
            if isinstance(member, types.MemberDescriptorType)
        ]
        for slot in slots:
            read = partial(getattr, value, slot.__name__, _MISSING)
            self._slot(read, f"{label}.{slot.__name__}", partial(slot.__set__, value))
            children.append(read())
        if hasattr(value, "__dict__"):
            children.append(vars(value))
        elif not (is_container or slots or _is_stateless(value)):
            self.unwatchable.append(f"reads {label}, a {type(value).__name__} whose state cannot be checked")
        return children

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        cells = [
            (name, cell)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            if _contents(cell) is not _MISSING
        ]
        if is_trusted(defined_in(function)):
            # A library's decorator or hook may still wrap a function of the user's.
            return [cell.cell_contents for _, cell in cells if isinstance(cell.cell_contents, types.FunctionType)]
        for name, cell in cells:
            self._slot(partial(_contents, cell), name, partial(setattr, cell, "cell_contents"))
            self._pending.append((cell.cell_contents, name))
        names = _names_in(function.__code__)
        imported = (
            sys.modules[name] for name in function.__code__.co_names if name in sys.modules and not is_trusted(name)
        )
        for namespace in (function.__globals__, *map(vars, filter(None, imported))):
            self._globals(namespace, names, set())
        if names & {"environ", "getenv"} and self._first("environ", None):
            self._slot(lambda: tuple(os.environ.items()), "os.environ", os.environ.update)
        return function.__defaults__, function.__kwdefaults__, vars(function)

    def _globals(self, namespace: dict[str, Any], names: set[str], visited: set[int]) -> None:
        visited.add(id(namespace))
        for name in names & namespace.keys() - {"__builtins__"}:
            value = namespace[name]
            if self._first((id(namespace), name), namespace):
                self._entry(namespace, name, name)
                self._pending += [] if isinstance(value, types.ModuleType) else [(value, name)]
            if (
                isinstance(value, types.ModuleType)
                and not is_trusted(value.__name__)
                and id(vars(value)) not in visited
            ):
                self._globals(vars(value), names, visited)

    def _class_members(self, kind: type, names: Iterable[str]) -> None:
        for each in kind.__mro__:
            trusted = is_trusted(each.__module__)
            for name in names:
                # Library classes are guarded only against a replaced `forward`.
                if (trusted and name != "forward") or name == "_abc_impl" or not self._first((each, name), each):
                    continue
                if name.startswith("__") and not isinstance(vars(each).get(name), types.FunctionType):
                    continue
                label, member = f"{each.__name__}.{name}", vars(each).get(name)
                self._slot(partial(vars(each).get, name, _MISSING), label, partial(_put_member, each, name))
                self._pending.append((member.fget if isinstance(member, property) else member, label))

    def _entry(self, mapping: dict[str, Any], key: str, label: str) -> None:
        self._slot(partial(mapping.get, key, _MISSING), label, partial(_put_entry, mapping, key))

    def _slot(self, read: Callable[[], Any], label: str, restore: Callable[[Any], object]) -> None:
        self._saved.append(_Saved(label, read, read(), restore))

    def _container(self, container: Any, label: str, guarded: bool = True) -> None:
        self._seen[id(container)] = container
        read = partial(_items, container)
        self._saved.append(_Saved(label, read, read(), partial(_refill, container), container, guarded))


def _items(container: Any) -> tuple[Any, ...]:
    return tuple(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_array(array: np.ndarray, contents: bytes) -> None:
    array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)


def _put_entry(mapping: dict[str, Any], key: str, value: Any) -> None:
    if value is _MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _put_member(kind: type, name: str, value: Any) -> None:
    if value is _MISSING:
        delattr(kind, name)
    else:
        setattr(kind, name, value)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _is_stateless(value: Any) -> bool:
    kind = type(value)
    return (
        kind is object
        or hasattr(kind, "__get__")
        or kind.__module__.startswith(("torch", "typing", "operator", "_thread"))
    )


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    # A string may be a name too, as in getattr(settings, "scale").
    return set(code.co_names).union(*nested, (constant for constant in code.co_consts if isinstance(constant, str)))


def _adds_only_values(saved: _Saved, now: Any) -> bool:
    if not isinstance(saved.container, dict):
        return _is_value(now)
    before = dict(saved.value)
    return all(_is_value(item) or same(item[1], before.get(item[0], _MISSING)) for item in now)


def _is_value(value: Any) -> bool:
    return all(map(_is_value, value)) if isinstance(value, tuple) else isinstance(value, VALUES)


def _name_of_change(saved: _Saved, now: Any) -> str:
    if not isinstance(saved.container, dict):
        return saved.label
    before, after = dict(saved.value), dict(now)
    changed = (key for key in after | before if not same(after.get(key, _MISSING), before.get(key, _MISSING)))
    return f"{saved.label}.{next(changed, '')}"
