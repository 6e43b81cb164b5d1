"""The check before each call that what a graph was traced from has not changed."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from numbers import Number
from typing import Any, Protocol

import torch

#: Types that are compared by value. All others are compared by identity.
VALUES = (type(None), Number, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout, enum.Enum)
#: Stands for the value of an entry that does not exist.
MISSING: Any = object()
_METADATA = ("shape", "dtype", "device", "requires_grad")


def same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(same, now, then))
    if type(now) is partial:
        return same(_parts(now), _parts(then))
    if isinstance(now, float):
        return now.hex() == then.hex()  # Zero has two signs, and NaN is unequal to itself.
    return isinstance(now, VALUES) and bool(now == then)


def _parts(function: partial[Any]) -> tuple[Any, ...]:
    return function.func, function.args, tuple(function.keywords.items()), tuple(vars(function).items())


class Guarded(Protocol):
    def containers(self) -> Iterator[Collection[Any]]: ...

    def entries(self) -> Iterator[tuple[dict[str, Any], str]]: ...

    def readers(self) -> Iterator[Callable[[], Any]]: ...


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
        self._values = list(self._read())
        self._watch(tensors)

    @classmethod
    def of(cls, places: Sequence[Guarded]) -> Guard:
        containers = chain.from_iterable(place.containers() for place in places)
        readers = chain.from_iterable(place.readers() for place in places)
        return cls(containers, readers, [entry for place in places for entry in place.entries()])

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Guard:
        """A guard that also checks that ``tensors`` have the metadata that they have now."""
        guard = copy.copy(self)
        guard._watch(tensors)
        return guard

    def watches(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors

    def _watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = {id(tensor): tensor for tensor in tensors}
        self._metadata = list(map(self._metadata_of, self._tensors.values()))

    def _read(self) -> Iterator[Any]:
        entries = map(dict.get, self._namespaces, self._names, repeat(MISSING))
        return chain(chain.from_iterable(self._containers_in_use), entries, map(operator.call, self._readers))

    def holds(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and (all(map(operator.is_, self._read(), self._values)) or all(map(same, self._read(), self._values)))
            and list(map(self._metadata_of, self._tensors.values())) == self._metadata
        )


def _views(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, Mapping) else (container,)
