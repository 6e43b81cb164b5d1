"""Places that hold Python state. Each remembers what it held, tells what a call wrote to it, and can be guarded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fxsplit.capture.guards import MISSING, same


@dataclass(frozen=True)
class Write:
    """One change to one place.

    Attributes:
        store: Puts ``before`` or ``after`` in the place.
        added: The objects in ``after`` that the place did not hold before.
        is_read: Whether the call may also have read the place, so that the next call would find another value.
        is_models: Whether the place is part of the model's state, rather than a library's own cache.
    """

    label: str
    store: Callable[[Any], object]
    before: Any
    after: Any
    added: tuple[Any, ...]
    is_read: bool
    is_models: bool


class StatePlace:
    """A guard checks ``containers()`` whole, looks up ``entries()``, and calls ``readers()``."""

    def writes(self) -> Iterator[Write]:
        return iter(())

    def containers(self) -> Iterator[Collection[Any]]:
        return iter(())

    def entries(self) -> Iterator[tuple[dict[str, Any], str]]:
        return iter(())

    def readers(self) -> Iterator[Callable[[], Any]]:
        return iter(())

    def forget_written(self) -> None:
        """Stop guarding what ``writes`` has found."""


class SingleValue(StatePlace):
    """One value, such as a closure's cell or an array's bytes. Without ``store``, it can only be guarded."""

    def __init__(
        self, label: str, read: Callable[[], Any], store: Callable[[Any], object] | None, *, is_models: bool
    ) -> None:
        self._label, self._read, self._store, self._is_models = label, read, store, is_models
        self._before, self._is_written, self._is_guarded = read(), False, True

    def writes(self) -> Iterator[Write]:
        if self._store is not None and not same(after := self._read(), self._before):
            self._is_written = self._is_models
            yield Write(self._label, self._store, self._before, after, (after,), True, self._is_models)

    def readers(self) -> Iterator[Callable[[], Any]]:
        return iter([self._read] * self._is_guarded)

    def forget_written(self) -> None:
        self._is_guarded = not self._is_written


@dataclass
class _Entry:
    before: Any
    is_read: bool
    is_models: bool
    is_written: bool = False


@dataclass
class Entries(StatePlace):
    """Some entries of a namespace, such as a module's attributes or a file's globals. The others may change freely."""

    namespace: dict[str, Any]
    prefix: str = ""
    _entries: dict[str, _Entry] = field(default_factory=dict)

    def read(self, name: str, *, is_models: bool = True) -> Any:
        """Watch an entry. Return its value, or ``MISSING`` if it has none or if the call itself put it there."""
        value = self.namespace.get(name, MISSING)
        entry = self._entries.setdefault(name, _Entry(value, True, is_models))
        entry.is_models |= is_models
        return value if entry.is_read and value is entry.before else MISSING

    def assign(self, name: str) -> None:
        """Note an assignment that is about to happen. If it comes before any read, the old value does not matter."""
        self._entries.setdefault(name, _Entry(self.namespace.get(name, MISSING), False, True))

    def writes(self) -> Iterator[Write]:
        for name, entry in self._entries.items():
            after = self.namespace.get(name, MISSING)
            if not entry.is_read or not same(after, entry.before):
                entry.is_written = entry.is_models
                store = partial(_put, self.namespace, name)
                yield Write(self.prefix + name, store, entry.before, after, (after,), entry.is_read, entry.is_models)

    def entries(self) -> Iterator[tuple[dict[str, Any], str]]:
        return ((self.namespace, name) for name, entry in self._entries.items() if entry.is_read)

    def forget_written(self) -> None:
        self._entries = {name: entry for name, entry in self._entries.items() if not entry.is_written}


class Contents(StatePlace):
    """All that is in a list, a set, a deque or a dict; or with ``of_class``, in that class's own namespace."""

    def __init__(self, label: str, container: Any, *, is_models: bool, of_class: type | None = None) -> None:
        self._label, self._container, self._class, self.is_models = label, container, of_class, is_models
        self._before, self._is_written, self._is_guarded = self._items(), False, True

    def _items(self) -> tuple[Any, ...]:
        return tuple(self._container.items() if isinstance(self._container, Mapping) else self._container)

    def writes(self) -> Iterator[Write]:
        if not same(after := self._items(), self._before):
            for write in self._keyed(after) if self._keeps_order(after) else [self._whole(after)]:
                self._is_written = self.is_models
                yield write

    def _keeps_order(self, after: tuple[Any, ...]) -> bool:
        """Whether storing the changed entries one by one gives ``after``, and removing them what was before."""
        if self._class is not None or not isinstance(self._container, Mapping):
            return self._class is not None
        return same(*(tuple(key for key, _ in items[: len(self._before)]) for items in (after, self._before)))

    def _keyed(self, items: tuple[Any, ...]) -> Iterator[Write]:
        before, after = dict(self._before), dict(items)
        for key in after | before:
            old, new = before.get(key, MISSING), after.get(key, MISSING)
            # Python itself caches a few facts in a class.
            if not same(old, new) and not (self._class and key in ("__slotnames__", "__annotations__")):
                store = partial(_put_member, self._class, key) if self._class else partial(_put, self._container, key)
                added = (new,) if key in before else (key, new)
                label = f"{self._label}.{key}" if isinstance(key, str) else self._label
                yield Write(label, store, old, new, added, True, self.is_models)

    def _whole(self, after: tuple[Any, ...]) -> Write:
        old, new = (
            [part for item in items for part in (item if isinstance(self._container, Mapping) else (item,))]
            for items in (self._before, after)
        )
        held = set(map(id, old))
        added = tuple(each for each in new if id(each) not in held)
        return Write(self._label, partial(_refill, self._container), self._before, after, added, True, self.is_models)

    def containers(self) -> Iterator[Collection[Any]]:
        return iter([self._container] * self._is_guarded)

    def forget_written(self) -> None:
        self._is_guarded = not self._is_written


def _put(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _put_member(kind: type, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(kind, name)
    else:
        setattr(kind, name, value)


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, Mapping):
        for key, value in items:
            _put(container, key, value)
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
