"""Finds what a traced call did to Python state, and undoes it."""

from __future__ import annotations

import enum
import gc
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fxsplit._compat.torch_private import FakeTensor
from fxsplit.capture.audit.guards import MISSING, SYMBOLIC, VALUES, is_value
from fxsplit.capture.audit.owners import Owner
from fxsplit.capture.audit.places import Contents, Write
from fxsplit.capture.audit.watch import ANY_NAME, MAX_OBJECTS, Watch

_LASTING = (type, types.ModuleType, types.FunctionType, nn.Module, torch.Tensor)


class Journal:
    """The writes to watched state during one trace.

    Attributes:
        undone: The call's writes.
        uncertain: Those among them that another thread may have made instead.
        cleared: The ``functools.cache`` objects in which the call had left a fake tensor, by label.
        fallible_ops: How many ops have run that may raise an error because of their operands' values.
        early_writes: The call's writes before the first of them.
        is_stale: Whether another thread has changed what the call read.
    """

    def __init__(self, watch: Watch) -> None:
        self.undone: list[Write] = []
        self.uncertain: list[Write] = []
        self.cleared: list[str] = []
        self.early_writes: list[Write] = []
        self.fallible_ops, self.is_stale, self._is_closed = 0, False, False
        self._watch, self._module_count, self._thread_count = watch, len(sys.modules), threading.active_count()

    def before_fallible_op(self) -> None:
        if not self.fallible_ops:
            self.early_writes = [write for write in self._changes() if not self._is_other_threads(write)]
        self.fallible_ops += 1

    def close(self) -> list[Write]:
        """The call has ended. Return its writes."""
        if not self._is_closed:
            changes = list(self._changes())
            self.undone = [write for write in changes if not self._is_other_threads(write)]
            self.is_stale, self._is_closed = len(self.undone) < len(changes), True
            unnamed = (each for each in self.undone if each.label.rpartition(".")[2] not in self._watch.assigned)
            self.uncertain = [each for each in unnamed if each.name is None and self._may_be_other_threads(each)]
        return self.undone

    def undo(self) -> None:
        """Put back what the call has changed."""
        for write in reversed(self.close()):
            write.store(write.before)
        # The only way to get a fake tensor out of a `functools.cache` is to empty it.
        for memoizer in (each for group in self._watch.memoizers.values() for each in group):
            if fakes_in(gc.get_referents(memoizer), self._watch):
                memoizer.cache_clear()
                self.cleared.append(f"the cache of {memoizer.__name__}")

    def _changes(self) -> Iterator[Write]:
        """All writes, but for a library's housekeeping: it may fill its caches, and an import may register anything."""
        has_imported = len(sys.modules) != self._module_count
        for place in self._watch.places:
            for write in place.writes():
                is_state = place.owner is Owner.LIBRARY and not (write.only_adds or has_imported)
                if place.owner is Owner.USER or is_state or fakes_in(write.added, self._watch):
                    yield write

    def _may_be_other_threads(self, write: Write) -> bool:
        has_company = max(self._thread_count, threading.active_count()) > 1
        return has_company and not fakes_in(write.added, self._watch)

    def _is_other_threads(self, write: Write) -> bool:
        """Whether the write is to an attribute or a global that no line of the call has assigned."""
        watch = self._watch
        if write.name is None or not watch.assigned.isdisjoint((write.name, ANY_NAME)):
            return False
        # A `cached_property` assigns the attribute that is read.
        is_lazy = write.before is MISSING and any(write.name in names for names in watch.named.values())
        return not (is_lazy and isinstance(write.place, Contents)) and self._may_be_other_threads(write)


def fakes_in(values: Iterable[Any], watch: Watch) -> list[Any]:
    """The fake tensors and symbolic sizes in ``values``, or in the objects of the call's that they lead to."""
    found, pending, seen = [], list(values), dict[int, Any]()
    while pending and len(seen) < MAX_OBJECTS:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)], kind = value, type(value)
        if issubclass(kind, (FakeTensor, *SYMBOLIC)):
            found.append(value)
        elif watch.has_seen(value) or issubclass(kind, type | types.ModuleType | types.FrameType):
            continue
        elif kind is types.FunctionType:
            pending += value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        else:
            pending += gc.get_referents(value)
    return found


def is_constant(value: Any, watch: Watch) -> bool:
    """Whether each call may give out this very object. A new instance of a subclass of ``str``, say, may not be."""
    return is_value(value) or isinstance(value, enum.Enum) or (isinstance(value, VALUES) and watch.has_seen(value))


def is_repeatable(write: Write, watch: Watch) -> bool:
    """Whether it stored only plain values, sizes, and code, modules or tensors that are older than the call."""

    def is_plain(value: Any) -> bool:
        if type(value) in (tuple, torch.Size):
            return all(map(is_plain, value))
        is_old = watch.has_seen(value) and isinstance(value, _LASTING) and not isinstance(value, FakeTensor)
        return value is MISSING or is_old or is_constant(value, watch) or isinstance(value, SYMBOLIC)

    return all(map(is_plain, write.added))
