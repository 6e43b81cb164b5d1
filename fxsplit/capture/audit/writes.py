"""What a traced call did to Python state: undone after the trace, and done again whenever its graph runs."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit._compat.torch_private import FakeTensor
from fxsplit.capture.audit.places import Write
from fxsplit.capture.audit.watch import MAX_OBJECTS, Watch
from fxsplit.capture.guards import MISSING, VALUES
from fxsplit.capture.sizes import SYMBOLIC, evaluate, formula_of, read_sizes, source_of

_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, nn.Module, torch.Tensor)


def undo_writes(watch: Watch) -> list[Write]:
    """Put back what the call changed, and list that. A library may keep what it cached, unless that is fake."""
    found = [write for place in watch.places for write in place.writes()]
    writes = [write for write in found if write.is_models or stand_ins_in(write.added, watch)]
    for write in reversed(writes):
        write.store(write.before)
    return writes


def stand_ins_in(values: Iterable[Any], watch: Watch) -> list[Any]:
    """The fake tensors and symbolic sizes in ``values``, or in the objects of the call's that they lead to."""
    found, pending, seen = [], list(values), set[int]()
    while pending and len(seen) < MAX_OBJECTS:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), (FakeTensor, *SYMBOLIC)):
            found.append(value)
        elif not issubclass(type(value), _NOT_FOLLOWED) and not watch.has_seen(value):
            pending += gc.get_referents(value)
    return found


def is_repeatable(write: Write, watch: Watch) -> bool:
    """Whether it stored only plain values, sizes, and code or tensors that are older than the call."""

    def is_plain(value: Any) -> bool:
        if type(value) in (tuple, torch.Size):
            return all(map(is_plain, value))
        is_old = watch.has_seen(value) and isinstance(value, _NOT_FOLLOWED) and not isinstance(value, FakeTensor)
        return value is MISSING or is_old or isinstance(value, (*VALUES, *SYMBOLIC))

    return all(map(is_plain, write.added))


@dataclass(frozen=True)
class _Formula:
    """A value that is computed from the inputs' sizes."""

    source: str


@dataclass(frozen=True)
class Redo:
    """Makes a call's writes one by one, and gives its warnings. It is called with the call's input tensors."""

    writes: Sequence[tuple[str, Callable[[Any], object], Any]]
    warnings: Sequence[Callable[[], None]]
    symbols: Mapping[str, tuple[int, int]]

    @classmethod
    def of(
        cls, writes: Iterable[Write], warnings: Sequence[Callable[[], None]], symbols: Mapping[str, tuple[int, int]]
    ) -> Redo:
        return cls([(each.label, each.store, _map(_as_formula, each.after)) for each in writes], warnings, symbols)

    def __call__(self, *inputs: torch.Tensor) -> None:
        for warn in self.warnings:
            warn()
        for (_, store, _), (_, value) in zip(self.writes, self.values(read_sizes(self.symbols, *inputs)), strict=True):
            store(value)

    def values(self, sizes: Mapping[str, int]) -> list[tuple[str, Any]]:
        """What is written where, for inputs with these sizes."""

        def computed(value: Any) -> Any:
            return evaluate(value.source, sizes) if isinstance(value, _Formula) else value

        return [(label, _map(computed, value) if self.symbols else value) for label, _, value in self.writes]


class _Size(tuple[Any, ...]):
    """A ``torch.Size`` that can hold formulas."""


def _as_formula(value: Any) -> Any:
    if isinstance(value, SYMBOLIC) and not isinstance(value := formula_of(value), int | float):
        return _Formula(source_of(value))
    return value


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) not in (tuple, torch.Size, _Size):
        return function(value)
    items = [_map(function, each) for each in value]
    if type(value) is tuple:
        return value if all(new is old for new, old in zip(items, value, strict=True)) else tuple(items)
    return _Size(items) if any(isinstance(each, _Formula) for each in items) else torch.Size(items)
