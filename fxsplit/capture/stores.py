"""Tensors that a call stores on a module or in a container, as a style loss or a VAE's KL term is.

Each becomes a further result of the graph, and is stored again after every call. That is right only if the call makes
no use of what it overwrites, since the next call would find another value there.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxsplit._compat.torch_private import FakeTensor
from fxsplit.capture.audit.guards import SYMBOLIC, same
from fxsplit.capture.audit.owners import Owner
from fxsplit.capture.audit.places import Contents, StatePlace, Write, items_of
from fxsplit.capture.audit.watch import Watch
from fxsplit.capture.audit.writes import is_constant, is_repeatable
from fxsplit.capture.program import origin
from fxsplit.capture.recorder import Recorder
from fxsplit.trees import containers_in, flatten, tensors_in


class Stores:
    """Those of a trace's writes that are made from its results.

    Attributes:
        writes: The writes, in order.
        overwritten: The tensors of an earlier call that their containers held, by id.
        readers: For each such container, a function that reads it without telling one tensor from another.
        settled: Those containers that the call leaves so that their readers give the same again.
    """

    def __init__(self, writes: Sequence[Write], watch: Watch, recorder: Recorder) -> None:
        self.writes: list[Write] = []
        self.overwritten: set[int] = set()
        self.readers: dict[StatePlace, Callable[[], Any]] = {}
        self.settled: set[StatePlace] = set()
        self._watch, self._recorder, self._containers = watch, recorder, set[int]()
        moved = (each for write in writes for each in write.added if is_repeatable(write, watch))
        self._used = set(map(id, (*recorder.tensors.values(), *tensors_in(list(moved)))))
        by_place: dict[StatePlace, list[Write]] = defaultdict(list)
        for write in writes:
            by_place[write.place].append(write)
        for place, own in by_place.items():
            is_plain = all(is_repeatable(write, watch) for write in own)
            if not is_plain and all(self._is_made(write.after) for write in own) and self._may_overwrite(place):
                self.writes += own

    def _is_made(self, value: Any) -> bool:
        """Whether a graph's results can be put together as ``value``."""
        for container in (each for each in containers_in(value) if not isinstance(each, tuple)):
            if self._watch.has_seen(container) or id(container) in self._containers:
                return False  # A copy would not do for a list that is also held elsewhere.
            self._containers.add(id(container))
        return all(map(self._is_result, flatten(value)[0]))

    def _is_result(self, leaf: Any) -> bool:
        if not isinstance(leaf, FakeTensor):
            return is_constant(leaf, self._watch) or isinstance(leaf, SYMBOLIC[:2])
        # A checkpoint runs the model's Python again in backward, which would store the tensor again.
        return (node := self._recorder.find(leaf)) is not None and origin(node).checkpoint is None

    def _may_overwrite(self, place: StatePlace) -> bool:
        if not place.is_read:
            return True
        # The audit does not see which items of a container are read. But Python can learn little of a tensor
        # without passing it to torch.
        if not isinstance(place, Contents) or place.owner is not Owner.USER or place.holds_members:
            return False
        old = list[torch.Tensor]()
        before = _outline(place.before, old)
        is_keyed = not isinstance(place.container, list | deque) and tensors_in([*place.container])
        if is_keyed or not self._used.isdisjoint(map(id, old)) or (old and self._watch.tests_identity):
            return False
        self.overwritten.update(map(id, old))
        read = self.readers[place] = partial(_read_outline, place.container)
        self.settled |= {place} if same(before, read()) else set()
        return True


def _read_outline(container: Any) -> Any:
    return _outline(items_of(container), [])


def _outline(value: Any, found: list[torch.Tensor]) -> Any:
    """``value``, with the class in place of each plain tensor. Those are added to ``found``."""
    if type(value) is tuple:
        return tuple(_outline(each, found) for each in value)
    if type(value) is FakeTensor or (type(value) is torch.Tensor and not vars(value)):
        found.append(value)
        return torch.Tensor
    return value
