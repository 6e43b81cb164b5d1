"""Finds the Python state that a call can see, before the call can change it.

The audit reports what runs: a module's attribute is read, a function begins, a line names a global. From each such
value the watch follows references, to any depth, and keeps a ``StatePlace`` for everything that can change.

Each place has an owner. What the model or the user's code leads to is the user's, and an object there that cannot be
watched is a fallback reason. What the globals and classes of a trusted library or of torch lead to is theirs, and such
an object is passed over. An object of one of the user's classes is the user's, wherever it is found.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import contextvars
import datetime
import enum
import functools
import gc
import importlib.util
import logging
import pathlib
import random
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit import natives
from fxsplit.capture.audit.bytecode import SETTERS, Line
from fxsplit.capture.audit.guards import MISSING, SYMBOLIC, VALUES, Guard, is_value
from fxsplit.capture.audit.owners import Owner, defined_in, owner_of
from fxsplit.capture.audit.places import Contents, Member, SingleValue, StatePlace, store_with

#: Past this many objects, checking them at each call would cost more than the graph saves.
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 1 << 20
#: In a set of names, this stands for all names.
ANY_NAME = "*"

_USER, _LIBRARY, _FRAMEWORK = Owner.USER, Owner.LIBRARY, Owner.FRAMEWORK
#: The code whose lines are followed as the user's.
_AUDITED = (_USER, Owner.STANDARD)
_MEMOIZER: Any = type(functools.cache(id))
_CONTAINERS = (dict, list, set, collections.deque)
#: Objects that never change, or whose use the audit or the recorder sees for itself. Some can be given attributes.
_INERT = (
    *(np.generic, np.dtype, np.ufunc, re.Pattern, pathlib.PurePath, logging.Logger, datetime.date, datetime.timedelta),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType, _thread.LockType, _thread.RLock),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(collections.namedtuple("T", "a"))["a"])),
    *(torch.memory_format, torch.finfo, torch.iinfo, torch.Generator, torch.Size, *private.INERT_CLASSES),
)
#: Classes written in C that have no state but what ``_items`` and ``_attributes`` find.
_TRANSPARENT = {
    *(object, tuple, frozenset, *_CONTAINERS, collections.OrderedDict, collections.defaultdict, slice, property),
    *(types.SimpleNamespace, _thread._local, typing.Generic, partial, staticmethod, classmethod, types.MethodType),
}
#: What such classes refer to, outside any ``__dict__``.
_REFERENCES = "__func__ __self__ fget fset fdel func args keywords default_factory start stop step".split()
#: Attributes that only describe a function or a class.
_DESCRIPTIONS = frozenset("__annotations__ __annotate__ __signature__ __dict__ __weakref__ _abc_impl".split())
#: A line that names one of these may read any attribute of any object.
_GETTERS = frozenset({"getattr", "hasattr", "dir", "attrgetter", "setattr", "delattr", "vars", "__dict__"})


class Watch:
    """
    Args:
        paths: Each module's path in the model, by ``id``.
        fall_back: Takes a fallback reason, and whether the trace must end at once.
        judge: Takes each function or class written in C that the user's state leads to.

    Attributes:
        memoizers: The ``functools.cache`` objects, by the id of the code whose results they keep.
        named: The attributes that the lines run so far have named, in the user's code and in other code.
        assigned: The attributes and globals that those lines may have assigned.
        tests_identity: Whether a line of the user's has asked if one object is another.
    """

    def __init__(self, paths: dict[int, str], fall_back: Callable[..., None], judge: Callable[[Any], None]) -> None:
        self.places: list[StatePlace] = []
        self.tensors: list[torch.Tensor] = []
        self.memoizers: dict[int, list[Any]] = collections.defaultdict(list)
        self.named: dict[Owner, set[str]] = {_USER: set(), _FRAMEWORK: set()}
        self.assigned: set[str] = set()
        self.tests_identity = False
        self._paths, self._fall_back, self._judge = paths, fall_back, judge
        self._settings: list[Callable[[], Any]] = []
        self._seen: dict[int, tuple[Any, Owner]] = {}
        self._disregarded: set[int] = set()
        self._pending: list[tuple[Any, str, Owner]] = []
        self._members: dict[tuple[int, str], Member] = {}
        self._contents: dict[int, Contents] = {}
        self._modules: dict[int, tuple[nn.Module, str | None]] = {}
        # A function's closure and defaults matter only once it runs. All of these are by the id of its code.
        self._functions: dict[int, dict[types.FunctionType, Owner]] = collections.defaultdict(dict)
        self._running: dict[int, types.CodeType] = {}
        self._nested: set[int] = set()
        # A member of a class or of a Python module matters only once a line has named it.
        self._namespaces: list[tuple[Any, str, Owner]] = []
        self._assigned_by_user: set[str] = set()
        for table in private.GLOBAL_HOOK_TABLES:
            self._container(table, "the global module hooks", _USER)
        # The user may replace a method of the tensors that the call makes.
        self._pending.append((torch.Tensor, "Tensor", _FRAMEWORK))

    # ---- what the audit reports ------------------------------------------------------------------

    def value(self, value: Any, label: str, owner: Owner = _USER) -> None:
        """The call can reach ``value``."""
        self._pending.append((value, label, owner))
        self._drain()

    def setting(self, read: Callable[[], Any]) -> None:
        """The call depends on what ``read`` returns."""
        self._settings.append(read)

    def attribute(self, module: nn.Module, members: dict[str, Any], name: str) -> None:
        """The call reads ``module.name``. ``members`` is the module's ``__dict__``."""
        if path := self._module(module, members):
            if name == "__dict__":
                self._container(members, path, _USER)
            for each in list(members) if name == "__dict__" else [name] * (name != private.CALL_OVERRIDE):
                label = path if each in private.MEMBER_TABLES else f"{path}.{each}"
                value = self._member(members, each, label, _USER)
                # Hooks are watched by the tracer, which calls only some of them.
                self._pending += [(value, label, _USER)] if name not in private.HOOK_TABLES else []
        if name not in self.named[_FRAMEWORK]:
            self._mention({name}, _FRAMEWORK)
        self._drain()

    def assignment(self, module: nn.Module, members: dict[str, Any], name: str) -> None:
        """The call is about to assign or delete ``module.name``."""
        self.assigned.add(name)
        if path := self._module(module, members):
            self._member(members, name, f"{path}.{name}", _USER, is_read=False)
        self._drain()

    def function(self, code: types.CodeType) -> bool:
        """A function with this code begins. Return whether it is known, so that its closure is watched."""
        if id(code) not in self._running:
            self._running[id(code)] = code
            self._nested.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
            for function, owner in self._functions.get(id(code), {}).items():
                self._open_function(function, owner)
            self._drain()
        return id(code) in self._functions or id(code) in self._nested

    def line(self, line: Line, frame: types.FrameType, owner: Owner) -> None:
        """A line of ``owner``'s code is about to run."""
        for name in line.globals:
            value = self._member(frame.f_globals, name, name, owner)
            if owner is _USER and name not in frame.f_globals:
                value = self._member(frame.f_builtins, name, name, owner)
            self._pending.append((value, name, owner))
        for name in line.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
                self._pending += [(sys.modules.get(each), name, owner) for each in (name, name.partition(".")[0])]
        self.assigned |= line.assigned
        if owner is _USER:
            # Looking them up again makes them the user's, even in a library's namespace.
            self.named[_USER] -= line.assigned - self._assigned_by_user
            self._assigned_by_user |= line.assigned
            self.tests_identity |= any(test.is_identity for test in line.type_tests)
            names = line.globals | line.attributes
            self.assigned |= {ANY_NAME} if names & SETTERS else set()
            self._mention(line.attributes | ({ANY_NAME} if names & _GETTERS else set()), _USER)
        else:
            self._mention(line.attributes, _FRAMEWORK)
        self._drain()

    def disregard(self, value: Any) -> None:
        """``value`` is the trace's own copy of something, so only its class can change."""
        self._disregarded.add(id(value))
        self.value(type(value), type(value).__name__)

    # ---- what it has found -----------------------------------------------------------------------

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen or self._modules.get(id(value), (None, None))[1] is not None

    def guard(self, except_for: Collection[StatePlace] = (), readers: Iterable[Callable[[], Any]] = ()) -> Guard:
        """A guard that holds while all watched state, and what ``readers`` return, is as it is now."""
        places = [each for each in self.places if each.is_read and each not in except_for]
        # A hit in a `functools.cache` runs no code, so its results are state. More may be added, but none dropped.
        caches = [partial(_still_holds, each, memoized_by(each)) for group in self.memoizers.values() for each in group]
        singles = [each.read for each in places if isinstance(each, SingleValue)]
        return Guard(
            [each.container for each in places if isinstance(each, Contents) and each.of_class is not torch.Tensor],
            [*singles, _tensor_methods, *self._settings, *caches, *readers],
            [(each.namespace, each.name) for each in places if isinstance(each, Member)],
        )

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

    def _visit(self, value: Any, label: str, owner: Owner) -> None:
        if value is MISSING or _is_constant(value) or id(value) in self._disregarded:
            return
        author = owner_of(_home(value))
        owner = _USER if author is _USER else min(owner, _FRAMEWORK)
        if id(value) in self._seen and self._seen[id(value)][1] <= owner:
            return
        self._seen[id(value)] = value, owner
        if len(self._seen) + len(self._pending) > MAX_OBJECTS:
            self._fall_back(f"reads {label}, which leads to over {MAX_OBJECTS:,} Python objects", fatal=True)
        if owner is _USER and private.reveals_tracing(value):
            self._fall_back(f"asks whether it is being traced, with {label}")
        self._pending += [(child, label, owner) for child in self._open(value, label, owner, author)]

    def _open(self, value: Any, label: str, owner: Owner, author: Owner) -> Iterable[Any]:
        """Watch ``value`` itself, and return what it refers to. ``author`` wrote it, or its class."""
        kind: type = type(value)
        if issubclass(kind, (nn.Module, private.FakeTensor)):
            return ()  # Modules report their own reads, one attribute at a time.
        if issubclass(kind, torch.Tensor):
            return self._tensor(value, label)
        if kind is types.FunctionType:
            return self._function(value, owner, author)
        if issubclass(kind, type):
            return self._class(value, owner, author)
        if issubclass(kind, (types.ModuleType, *_INERT)):
            is_module = issubclass(kind, types.ModuleType)
            if owner is _USER or (is_module and author <= _FRAMEWORK):
                self._add_namespace(value, _home(value) if is_module else label, owner)
            return ()
        if author is Owner.TRACER and (owner is not _USER or _home(value).startswith("fxsplit")):
            return ()
        if kind is _MEMOIZER:
            # What a library's function has cached is the library's, whoever calls it.
            owner = min(author, _FRAMEWORK)
            if author <= _LIBRARY:
                self.memoizers[id(getattr(value.__wrapped__, "__code__", value))].append(value)
                self._pending += [(each, f"the cache of {label}", owner) for each in memoized_by(value)]
            self._pending += [(each, label, owner) for each in self._attributes(value, label, owner)]
            return ()
        if (hidden := self._hidden_state(value, label, owner)) is None:
            return ()
        classes = [] if natives.is_native(kind) else [kind]  # type: ignore[arg-type]
        return [*hidden, *classes, *self._items(value, label, owner), *self._attributes(value, label, owner)]

    def _hidden_state(self, value: Any, label: str, owner: Owner) -> Iterable[Any] | None:
        """Watch what an object keeps in C, and return what that refers to. None if this cannot be done."""
        kind = type(value)
        if issubclass(kind, weakref.ref):
            self.setting(lambda: id(value()))
            return (value(),)
        if issubclass(kind, np.ndarray) and value.nbytes <= MAX_ARRAY_BYTES and value.dtype != object:
            self.places.append(SingleValue(label, owner, value.tobytes, partial(_refill_array, value)))
            self.setting(partial(getattr, value, "shape"))
            return ()
        if kind is contextvars.ContextVar:
            self.places.append(SingleValue(label, owner, partial(_or_missing, value.get), value.set))
            return (_or_missing(value.get),)
        if kind is types.CellType:
            return (self._slot(vars(kind)["cell_contents"], value, label, owner),)
        if kind is types.MappingProxyType:
            return gc.get_referents(value)
        if callable(value) and _is_native_function(value):
            if owner is _USER:
                self._judge(value)
                self.assigned |= {ANY_NAME} if getattr(value, "__name__", "") in SETTERS else set()
            receiver = getattr(value, "__self__", None)
            self._pending += [] if private.is_function_holder(receiver) else [(receiver, label, owner)]
            return None
        is_used_up = issubclass(kind, Iterator | np.random.Generator | np.random.RandomState)
        native = (each for each in kind.__mro__ if natives.is_native(each) and each not in _TRANSPARENT)
        if not is_used_up and all(issubclass(each, VALUES) for each in native):
            return ()
        if owner is _USER and kind.__module__ not in ("typing", "operator"):
            if issubclass(kind, random.Random):
                self._fall_back(f"draws Python random numbers from {label}", fatal=True)
            problem = "that changes as it is used" if is_used_up else "whose state cannot be checked"
            self._fall_back(f"reads {label}, a {kind.__name__} {problem}", fatal=is_used_up or callable(value))
        return None

    def _items(self, value: Any, label: str, owner: Owner) -> Iterator[Any]:
        """Watch what an object holds outside its ``__dict__``: a container's items, and slots."""
        kind: type = type(value)
        if issubclass(kind, _CONTAINERS):
            self._container(value, label, owner)
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
            items = [*dict.keys(value), *dict.values(value)] if issubclass(kind, dict) else list(value)
            # A library's table of its classes would lead to all of the library. Each is watched once a method runs.
            yield from (each for each in items if owner is _USER or not _is_trusted_class(each))
        for base in kind.__mro__:
            if base in _TRANSPARENT:
                yield from (getattr(value, name) for name in _REFERENCES if name in vars(base))
            elif "__slots__" in vars(base):
                slots = (each for each in vars(base).values() if type(each) is types.MemberDescriptorType)
                yield from (self._slot(each, value, f"{label}.{each.__name__}", owner) for each in slots)

    def _attributes(self, value: Any, label: str, owner: Owner) -> Iterable[Any]:
        """Watch an object's ``__dict__``, and return its values."""
        kind: type = type(value)
        if not (kind.__dictoffset__ or issubclass(kind, _thread._local)):
            return ()
        # Both can be replaced, and a thread-local object has other attributes on another thread.
        for read, name in ((type, "__class__"), (vars, "__dict__")):
            self.places.append(SingleValue(label, owner, partial(read, value), partial(setattr, value, name)))
        is_audited = all(each in _TRANSPARENT or owner_of(each.__module__) in _AUDITED for each in kind.__mro__)
        self._container(vars(value), label, owner, are_attributes=is_audited)
        return _values_of(vars(value))

    def _tensor(self, tensor: torch.Tensor, label: str) -> Iterable[Any]:
        self.tensors.append(tensor)
        self._container(members := vars(tensor), "a tensor's attribute", _USER)
        self._pending.append((type(tensor), label, _FRAMEWORK))
        self._pending += [(value, label, _USER) for name, value in members.items() if not name.startswith("_")]
        # Optimizers and loaders keep their own state in private attributes, which the model seldom reads.
        if any(name.startswith("_") and not _is_constant(value) for name, value in members.items()):
            self._add_namespace(tensor, label, _USER)
        return ()

    def _function(self, function: types.FunctionType, owner: Owner, author: Owner) -> Iterable[Any]:
        if _home(function).startswith("fxsplit.capture."):
            return ()  # One of the trace's own patches.
        # A closure that a library has made for this model, such as a hooked `forward`, holds the model's state.
        is_models = owner is _USER and author is _LIBRARY and "<locals>" in function.__qualname__
        inner = self._functions[id(function.__code__)][function] = _USER if is_models else min(author, _FRAMEWORK)
        if id(function.__code__) in self._running:
            self._open_function(function, inner)
        if owner is _USER:
            self._container(vars(function), function.__name__, _USER)
        self._pending += [(each, function.__name__, inner) for each in _values_of(vars(function))]
        return ()

    def _open_function(self, function: types.FunctionType, owner: Owner) -> None:
        name = function.__name__
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            read, store = partial(getattr, function, part), partial(setattr, function, part)
            self.places += [SingleValue(f"{name}.{part}", owner, read, store)] if owner is _USER or read() else []
        self._container(vars(function), name, owner)
        self._pending += [(each, name, owner) for each in (function.__defaults__, function.__kwdefaults__)]
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        self._pending += [(cell, variable, owner) for cell, variable in cells]

    def _class(self, kind: type, owner: Owner, author: Owner) -> Iterable[Any]:
        if natives.is_native(kind):
            if owner is _USER:
                self._judge(kind)
            return ()
        if id(kind) not in self._contents:
            self._contents[id(kind)] = Contents(kind.__name__, min(author, _FRAMEWORK), vars(kind), of_class=kind)
            self.places.append(self._contents[id(kind)])
        # Python finds special methods, and `super()` any method, without a line that names them on this class.
        methods = (each for each in _values_of(vars(kind)) if _is_method(each))
        self._pending += [(each, kind.__name__, _FRAMEWORK) for each in methods]
        self._add_namespace(kind, kind.__name__, owner)
        members = kind.__members__.values() if author is _USER and issubclass(kind, enum.Enum) else []
        return [*members, *(each for each in (*kind.__bases__, type(kind)) if not natives.is_native(each))]

    def _module(self, module: nn.Module, members: dict[str, Any]) -> str | None:
        """The module's path. None if the call itself builds it, like a loss, so that it has no earlier state."""
        if id(module) not in self._modules:
            is_built = private.MEMBER_TABLES[0] in members
            path = self._paths.get(id(module)) or "self"
            self._modules[id(module)] = module, path if is_built else None
            self._pending.append((type(module), type(module).__name__, _USER))
            if is_built:
                self.setting(partial(type, module))
                self._pending += [(each, path, _USER) for each in self._items(module, path, _USER)]
                for table in (*private.HOOK_TABLES, *private.MEMBER_TABLES):
                    if isinstance(value := self._member(members, table, path, _USER), dict):
                        self._container(value, path, _USER)
                        self._contents[id(value)].holds_members = True
                        self._pending += [(value, path, _USER)] if table in private.MEMBER_TABLES else []
        return self._modules[id(module)][1]

    # ---- namespaces ------------------------------------------------------------------------------

    def _add_namespace(self, namespace: Any, label: str, owner: Owner) -> None:
        self._namespaces.append((namespace, label, owner))
        for reader, names in self.named.items():
            self._look_up(namespace, label, owner, names, reader)

    def _mention(self, names: Iterable[str], reader: Owner) -> None:
        if new := set(names) - self.named[reader]:
            self.named[reader] |= new
            for namespace, label, owner in self._namespaces:
                self._look_up(namespace, label, owner, new, reader)

    def _look_up(self, namespace: Any, label: str, owner: Owner, names: set[str], reader: Owner) -> None:
        """Watch the members of a namespace that ``reader``'s lines have named, on whatever object."""
        members, kind = vars(namespace), type(namespace)
        is_class, is_inert = issubclass(kind, type), issubclass(kind, _INERT)
        author = _FRAMEWORK if is_inert else min(owner_of(_home(namespace)), _FRAMEWORK)
        if reader is not _USER and (is_inert or (author is _USER and not is_class)):
            return
        if ANY_NAME in names and author is _USER:
            names = {*names, *(name for name in members if not name.startswith("__"))}
            self.setting(partial(len, members))
        is_users = author is _USER or (reader is _USER and owner is _USER)
        for name in names if is_users and not is_class else names & members.keys():
            if name in _DESCRIPTIONS or (name.startswith("__") and not (author is reader is _USER)):
                continue
            # A library's module may import its members when they are first asked for, which is no write of the user's.
            writer = _USER if reader is _USER and name in self._assigned_by_user else author
            if is_class:
                self._contents[id(namespace)].owner = min(self._contents[id(namespace)].owner, writer)
            value = members[name] if is_class else self._member(members, name, f"{label}.{name}", writer)
            self._pending.append((value, f"{label}.{name}", _USER if is_users and not is_inert else author))

    # ---- places ----------------------------------------------------------------------------------

    def _member(self, namespace: dict[str, Any], name: str, label: str, owner: Owner, *, is_read: bool = True) -> Any:
        """Watch an entry. Return its value, or ``MISSING`` if it has none or if the call itself put it there."""
        if (member := self._members.get((id(namespace), name))) is None:
            member = self._members[id(namespace), name] = Member(label, owner, namespace, name, is_read)
            self.places.append(member)
        member.owner = min(member.owner, owner)
        return member.before if member.is_read and member.read() is member.before else MISSING

    def _slot(self, slot: Any, holder: Any, label: str, owner: Owner) -> Any:
        read = partial(_or_missing, slot.__get__, holder)
        self.places.append(SingleValue(label, owner, read, store_with(slot.__set__, slot.__delete__, holder)))
        return read()

    def _container(self, container: Any, label: str, owner: Owner, *, are_attributes: bool = False) -> None:
        if (contents := self._contents.get(id(container))) is None:
            contents = self._contents[id(container)] = Contents(label, owner, container, are_attributes=are_attributes)
            self.places.append(contents)
        contents.owner = min(contents.owner, owner)
        contents.are_attributes &= are_attributes


def memoized_by(memoizer: Any) -> list[Any]:
    """The results in a ``functools.cache``, which shows them only to the garbage collector, after its own class."""
    referents, size = gc.get_referents(memoizer)[1:], memoizer.cache_info()
    # A cache of bounded size has a key, a result and a class for each of its links.
    return list(referents[0].values()) if size.maxsize is None else referents[1 : 3 * size.currsize : 3]


def _tensor_methods() -> tuple[Any, ...]:
    """The members of ``Tensor``, less those that fxsplit adds and removes as models are placed."""
    members = vars(torch.Tensor).items()
    return tuple(item for item in members if owner_of(type(item[1]).__module__) is not Owner.TRACER)


def _still_holds(memoizer: Any, results: list[Any]) -> bool:
    return not results or set(map(id, results)) <= set(map(id, memoized_by(memoizer)))


def _is_constant(value: Any) -> bool:
    kind: type = type(value)
    return is_value(value) or issubclass(kind, SYMBOLIC) or (issubclass(kind, _INERT) and not kind.__dictoffset__)


def _home(value: Any) -> str:
    """The name of the Python module that a function, a class, a Python module or an object's class is from."""
    kind = type(value)
    if kind in (types.FunctionType, _MEMOIZER) or kind.__name__ == "cython_function_or_method":
        return defined_in(value) or ""
    if issubclass(kind, types.ModuleType):
        return str(vars(value).get("__name__"))
    return str((value if issubclass(kind, type) else kind).__module__)


def _values_of(members: Any) -> list[Any]:
    return [value for name, value in list(members.items()) if name not in _DESCRIPTIONS]


def _is_trusted_class(value: Any) -> bool:
    return issubclass(type(value), type) and owner_of(value.__module__) is not _USER


def _is_method(member: Any) -> bool:
    return hasattr(type(member), "__get__") and not isinstance(member, (*natives.FUNCTIONS, *_INERT))


def _is_native_function(value: Any) -> bool:
    """Built in, or made by a tool such as Cython or NumPy that has a function class of its own."""
    kind: type = type(value)
    is_made = natives.is_native(kind) and kind not in _TRANSPARENT and hasattr(kind, "__get__")
    return isinstance(value, natives.FUNCTIONS) or (is_made and hasattr(value, "__name__"))


def _or_missing(read: Callable[..., Any], *args: Any) -> Any:
    with contextlib.suppress(LookupError, AttributeError, ValueError):
        return read(*args)
    return MISSING


def _refill_array(array: np.ndarray, contents: bytes) -> None:
    array[...] = np.frombuffer(contents, array.dtype).reshape(array.shape)
