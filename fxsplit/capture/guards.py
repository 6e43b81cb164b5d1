"""The check before each call that what a graph was traced from has not changed."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from numbers import Number
from typing import Any

import torch

#: Types that are compared by value. All others are compared by identity.
VALUES = (type(None), Number, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout, enum.Enum)
_METADATA = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(same, now, then))
    return isinstance(now, VALUES) and bool(now == then)


class Guard:
    """Tells in microseconds whether containers, single values and tensors' metadata are as they were."""

    def __init__(
        self,
        containers: Iterable[Collection[Any]] = (),
        readers: Iterable[Callable[[], Any]] = (),
        tensors: Iterable[torch.Tensor] = (),
    ) -> None:
        self._containers, self._readers, self._tensors = list(containers), list(readers), list(tensors)
        self._lengths = list(map(len, self._containers))
        self._containers_in_use = [view for each in self._containers if each for view in _views(each)]
        self._values = list(self._read())
        self._metadata = list(map(_METADATA, self._tensors))

    def _read(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._containers_in_use), map(operator.call, self._readers))

    def holds(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and (all(map(operator.is_, self._read(), self._values)) or all(map(same, self._read(), self._values)))
            and list(map(_METADATA, self._tensors)) == self._metadata
        )


def _views(container: Collection[Any]) -> tuple[Collection[Any], ...]:
    return (container.keys(), container.values()) if isinstance(container, dict) else (container,)
