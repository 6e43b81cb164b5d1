"""The check before each call that what a graph was traced from has not changed."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress, repeat, starmap
from numbers import Number
from typing import Any

import torch

from fxsplit.capture.audit.owners import Owner, owner_of

#: Types of plain values. An instance of a subclass may also have attributes: see ``is_value``.
VALUES = (type(None), Number, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout, enum.Enum)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: Stands for the value of an entry that does not exist.
MISSING: Any = object()
_METADATA = ("shape", "dtype", "device", "requires_grad")


def is_value(value: Any) -> bool:
    """Whether any equal object of its type can stand for it."""
    kind: type = type(value)
    return issubclass(kind, VALUES) and not kind.__dictoffset__ and owner_of(kind.__module__) is not Owner.USER


def same(now: Any, then: Any) -> bool:
    """Plain values, tuples and partials are compared by their contents, and everything else by identity."""
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, tuple) and not type(now).__dictoffset__:
        return len(now) == len(then) and all(map(same, now, then))
    if type(now) is partial:
        return same(_parts(now), _parts(then))
    # Zero has two signs, and NaN is unequal to itself.
    return is_value(now) and (now.hex() == then.hex() if isinstance(now, float) else bool(now == then))


def _parts(function: partial[Any]) -> tuple[Any, ...]:
    return function.func, function.args, tuple(function.keywords.items()), tuple(vars(function).items())


class Guard:
    """Tells quickly whether containers, entries of dicts, other values and tensors' metadata are as they were."""

    def __init__(
        self,
        containers: Iterable[Collection[Any]] = (),
        readers: Iterable[Callable[[], Any]] = (),
        entries: Sequence[tuple[dict[str, Any], str]] = (),
        tensors: Iterable[torch.Tensor] = (),
        metadata: Sequence[str] = _METADATA,
    ) -> None:
        self._metadata_of = operator.attrgetter(*metadata)
        self._containers, self._readers = list(containers), list(readers)
        # A model has thousands of entries. Two flat lists are read faster than a function for each.
        self._namespaces, self._names = [each[0] for each in entries], [each[1] for each in entries]
        self._lengths = list(map(len, self._containers))
        self._containers_in_use = [view for each in self._containers if each for view in _views(each)]
        self._held, self._answers = list(self._read()), list(map(operator.call, self._readers))
        self._watch(tensors)

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Guard:
        """A guard that also checks that ``tensors`` have the metadata that they have now."""
        guard = copy.copy(self)
        guard._watch(tensors)
        return guard

    def after_moves(self) -> Guard:
        """A guard that expects its tensors on the devices where they are now."""
        guard, tensors = copy.copy(self), zip(self._tensors.values(), self._metadata, strict=True)
        guard._metadata = [
            tuple(tensor.device if isinstance(each, torch.device) else each for each in metadata)
            for tensor, metadata in tensors
        ]
        return guard

    def watches(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors

    def _watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._metadata = list(map(self._metadata_of, self._tensors.values()))

    def _read(self) -> Iterator[Any]:
        entries = map(dict.get, self._namespaces, self._names, repeat(MISSING))
        return chain(chain.from_iterable(self._containers_in_use), entries)

    def holds(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return False
        # Nearly all values are the very objects that they were, and no Python runs for those.
        return (
            (all(map(operator.is_, self._read(), self._held)) or _are_same(list(self._read()), self._held))
            and _are_same(list(map(operator.call, self._readers)), self._answers)
            and list(map(self._metadata_of, self._tensors.values())) == self._metadata
        )


def _are_same(now: Sequence[Any], then: Sequence[Any]) -> bool:
    return all(starmap(same, compress(zip(now, then, strict=False), map(operator.is_not, now, then))))


def _views(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, Mapping) else (container,)
