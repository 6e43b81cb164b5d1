"""The kinds of place that hold Python state. Each remembers its contents, and can list the writes to it since."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fxsplit.capture.audit.guards import MISSING, same
from fxsplit.capture.audit.owners import Owner

_CACHED_IN_CLASSES = ("__slotnames__", "__annotations__", "__annotations_cache__")


@dataclass(frozen=True)
class Write:
    """One change to one place.

    Attributes:
        store: Puts ``before`` or ``after`` in the place.
        added: The objects in ``after`` that the place did not hold before.
        only_adds: Whether it fills an empty slot or adds to a set, as a write to a cache does.
        name: The attribute or global, if only a statement that names it can have made the write.
    """

    place: StatePlace
    label: str
    store: Callable[[Any], object]
    before: Any
    after: Any
    added: tuple[Any, ...]
    only_adds: bool = False
    name: str | None = None


@dataclass(eq=False)
class StatePlace:
    """
    Attributes:
        label: What fallback reasons call it.
        owner: Whose state it is: the user's, a trusted library's or torch's.
        is_read: False if the call assigns it before any read, so that its old value does not matter.
    """

    label: str
    owner: Owner
    is_read = True

    def writes(self) -> Iterator[Write]:
        raise NotImplementedError

    def _write(self, label: str, store: Callable[[Any], object], old: Any, new: Any, name: str | None = None) -> Write:
        return Write(self, label, store, old, new, (new,), old is MISSING or old is None, name)


@dataclass(eq=False)
class SingleValue(StatePlace):
    """One value, such as a closure's cell or an array's bytes."""

    read: Callable[[], Any]
    store: Callable[[Any], object]

    def __post_init__(self) -> None:
        self._before = self.read()

    def writes(self) -> Iterator[Write]:
        if not same(after := self.read(), self._before):
            yield self._write(self.label, self.store, self._before, after)


@dataclass(eq=False)
class Member(StatePlace):
    """One attribute of a module, or one global. The rest of its namespace may change freely."""

    namespace: dict[str, Any]
    name: str
    is_read: bool

    def __post_init__(self) -> None:
        self.before = self.read()

    def read(self) -> Any:
        return self.namespace.get(self.name, MISSING)

    def writes(self) -> Iterator[Write]:
        if not (same(after := self.read(), self.before) and self.is_read):
            yield self._write(self.label, _item_store(self.namespace, self.name), self.before, after, self.name)


@dataclass(eq=False)
class Contents(StatePlace):
    """All that is in a list, a set, a deque or a dict.

    Attributes:
        of_class: The class, if the container is its namespace.
        are_attributes: Whether the container is the ``__dict__`` of an object whose code is all audited.
        holds_members: Whether it is a module's table of parameters, buffers, submodules or hooks.
    """

    container: Any
    of_class: type | None = None
    are_attributes: bool = False
    holds_members: bool = False

    def __post_init__(self) -> None:
        self.before = items_of(self.container)

    def writes(self) -> Iterator[Write]:
        if not same(after := items_of(self.container), self.before):
            yield from self._keyed(after) if self.of_class or self._keeps_order(after) else [self._whole(after)]

    def _keeps_order(self, after: tuple[Any, ...]) -> bool:
        """Whether the container is a dict whose old keys are still there, in their order."""
        keys = (tuple(key for key, _ in items[: len(self.before)]) for items in (after, self.before))
        return isinstance(self.container, Mapping) and same(*keys)

    def _keyed(self, items: tuple[Any, ...]) -> Iterator[Write]:
        before, after = dict(self.before), dict(items)
        for key in after | before:
            old, new = before.get(key, MISSING), after.get(key, MISSING)
            # Python itself caches a few facts in a class.
            if not same(old, new) and not (self.of_class and key in _CACHED_IN_CLASSES):
                in_class = self.of_class and store_with(setattr, delattr, self.of_class, key)
                store = in_class or _item_store(self.container, key)
                label = f"{self.label}.{key}" if isinstance(key, str) else self.label
                write = self._write(label, store, old, new, key if self.are_attributes else None)
                yield write if key in before else replace(write, added=(key, new))

    def _whole(self, after: tuple[Any, ...]) -> Write:
        old, new = (
            {id(part): part for item in items for part in (item if isinstance(self.container, Mapping) else (item,))}
            for items in (self.before, after)
        )
        added = tuple(new[each] for each in new.keys() - old.keys())
        only_adds = isinstance(self.container, Mapping | set) and old.keys() <= new.keys()
        return Write(self, self.label, partial(_refill, self.container), self.before, after, added, only_adds)


def items_of(container: Any) -> tuple[Any, ...]:
    return tuple(container.items() if isinstance(container, Mapping) else container)


def store_with(put: Callable[..., object], delete: Callable[..., object], *where: Any) -> Callable[[Any], object]:
    """A function that stores a value in a place, or empties the place if it is given ``MISSING``."""
    return lambda value: delete(*where) if value is MISSING else put(*where, value)


def _item_store(mapping: Any, key: Any) -> Callable[[Any], object]:
    return store_with(operator.setitem, lambda *_: mapping.pop(key, None), mapping, key)


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
