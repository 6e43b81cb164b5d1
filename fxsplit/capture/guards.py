"""The check before each call that what a graph was traced from has not changed."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from numbers import Number
from typing import Any, Protocol

import torch

#: Types that are compared by value. All others are compared by identity.
VALUES = (type(None), Number, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout, enum.Enum)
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

    def readers(self) -> Iterator[Callable[[], Any]]: ...


class Guard:
    """Tells in microseconds whether containers, single values and tensors' metadata are as they were."""

    def __init__(
        self,
        containers: Iterable[Collection[Any]] = (),
        readers: Iterable[Callable[[], Any]] = (),
        tensors: Iterable[torch.Tensor] = (),
        metadata: Sequence[str] = _METADATA,
    ) -> None:
        self._metadata_of = operator.attrgetter(*metadata)
        self._containers, self._readers = list(containers), list(readers)
        self._lengths = list(map(len, self._containers))
        self._containers_in_use = [view for each in self._containers if each for view in _views(each)]
        self._values = list(self._read())
        self._watch(tensors)

    @classmethod
    def of(cls, places: Sequence[Guarded]) -> Guard:
        containers = chain.from_iterable(place.containers() for place in places)
        return cls(containers, chain.from_iterable(place.readers() for place in places))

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
        return chain(chain.from_iterable(self._containers_in_use), map(operator.call, self._readers))

    def holds(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and (all(map(operator.is_, self._read(), self._values)) or all(map(same, self._read(), self._values)))
            and list(map(self._metadata_of, self._tensors.values())) == self._metadata
        )


def _views(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, Mapping) else (container,)
