"""Flattens a call's arguments or results together with the KV caches among them, and puts them together again.

A graph knows only tensors and sizes. So a cache's contents become further inputs, the trace works on a copy of the
cache, and what that copy holds at the end becomes further results, which are put back into the caller's object. Each
layer of a cache counts as a cache of its own.

An int that changes from call to call, such as a cache's length, would need a graph for each value. So it comes in as a
*counter*: an empty tensor with that many columns, whose size can be symbolic like any other.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsplit import integrations
from fxsplit.capture.audit.owners import is_framework
from fxsplit.trees import Structure, flatten

#: More ints than this among the arguments are data, such as a list of sizes, and stay constants.
_MAX_COUNTERS = 8


class _SymbolicArgument(torch.SymInt):
    """Passes the model's ``isinstance(value, int)``, as the argument that it stands for does."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if is_framework(sys._getframe(1).f_globals.get("__name__")) else int


@dataclass(frozen=True)
class Packing:
    """How leaves make up a tree, and the attributes of each cache in it. The tree's own leaves come first.

    Attributes:
        kinds: The class of each cache.
        own_leaves: How many of the leaves are the tree's own.
        references: The leaves that stand for caches, by position. Each is its cache's index.
        classes: The classes that caches hold, by position. Their leaves are None.
        counters: The positions of ints, whose leaves are None. Their counters are the last leaves, in this order.
        devices: For each leaf that says where a cache's tensors are, its position and that of one of them.
        stores: Functions that store a value where the call did. With any, the tree is a pair: the result, and those
            values.
    """

    structure: Structure = Structure()
    kinds: tuple[type, ...] = ()
    own_leaves: int = 1
    references: tuple[int, ...] = ()
    classes: tuple[tuple[int, type], ...] = ()
    counters: tuple[int, ...] = ()
    devices: tuple[tuple[int, int], ...] = ()
    stores: tuple[Callable[[Any], object], ...] = field(default=(), compare=False)

    def build(self, leaves: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        """The tree. Its first caches are the ``given`` ones, which are brought up to date."""
        return self.build_with_caches(leaves, given)[0]

    def build_with_caches(self, leaves: Sequence[Any], given: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
        if not self.kinds and not self.counters:
            return self._after_storing(self.structure.build(leaves)), []
        caches, leaves = [*given, *map(object.__new__, self.kinds[len(given) :])], list(leaves)
        for position in self.references:
            leaves[position] = caches[leaves[position]]
        for position, kind in self.classes:
            leaves[position] = kind
        for position, counter in zip(reversed(self.counters), reversed(leaves), strict=False):
            count = counter.shape[1]
            is_symbolic_argument = position < self.own_leaves and isinstance(count, torch.SymInt)
            leaves[position] = _SymbolicArgument(count.node) if is_symbolic_argument else count
        for position, tensor in self.devices:
            leaves[position] = getattr(leaves[tensor], "device", None)
        tree, *states = self.structure.build(leaves)
        for cache, state in zip(caches, states, strict=True):
            _refill(vars(cache), state)
        return self._after_storing(tree), caches

    def _after_storing(self, tree: Any) -> Any:
        if not self.stores:
            return tree
        for store, value in zip(self.stores, tree[1], strict=True):
            store(value)
        return tree[0]


def unpack(
    tree: Any, given: Sequence[Any] = (), *, with_counters: bool = False
) -> tuple[list[Any], Packing, list[Any]]:
    """The leaves of ``tree`` and of its caches, how to put them together again, and the caches.

    Args:
        given: Caches that count even if ``tree`` does not lead to them.
        with_counters: Whether the tree's and the caches' ints become counters.
    """
    leaves, structure = flatten(tree)
    own_leaves = len(leaves)
    numbers = {at: str(at) for at, leaf in enumerate(leaves) if with_counters and _is_count(leaf)}
    numbers = numbers if len(numbers) <= _MAX_COUNTERS else {}
    if not given and not numbers and not any(map(integrations.is_library_cache, leaves)):
        return leaves, Packing(structure, (), own_leaves), []
    caches, structures = list(given), [structure]
    indices = {id(cache): index for index, cache in enumerate(caches)}
    references: list[int] = []
    classes: list[tuple[int, type]] = []
    devices: list[tuple[int, int]] = []

    def find_caches(start: int) -> None:
        for position in range(start, len(leaves)):
            if integrations.is_library_cache(leaf := leaves[position]):
                leaves[position] = indices.setdefault(id(leaf), len(caches))
                caches.extend([leaf] if leaves[position] == len(caches) else [])
                references.append(position)

    find_caches(0)
    for cache in caches:
        state = vars(cache)
        named = {name: _Named(name, value) for name, value in state.items() if with_counters and _is_count(value)}
        start, (members, structure) = len(leaves), flatten(state | named)
        leaves += [None if isinstance(member, type) else member for member in members]
        structures.append(structure)
        placed = list(enumerate(members, start))
        classes += [(at, member) for at, member in placed if isinstance(member, type)]
        for at, member in placed:
            if type(member) is _Named:
                numbers[at], leaves[at] = member.name, member.value
        held = [at for at, member in placed if isinstance(member, torch.Tensor) and member.dim() > 2]
        devices += [(at, held[0]) for at, member in placed if held and isinstance(member, torch.device)]
        find_caches(start)
    for at, name in numbers.items():
        leaves.append(_counter(name, leaves[at]))
        leaves[at] = None
    whole, kinds = Structure(tuple, None, tuple(structures)), tuple(map(type, caches))
    packing = Packing(whole, kinds, own_leaves, tuple(references), tuple(classes), tuple(numbers), tuple(devices))
    return leaves, packing, caches


class _Named:
    """A cache's int, as a leaf that remembers its attribute's name."""

    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


@functools.lru_cache(maxsize=256)
def _counter(name: str, value: int) -> torch.Tensor:
    """Counters with one name and value, such as all layers' lengths, are one input."""
    return torch.empty(0, value, dtype=torch.uint8, device="cpu")


def _refill(state: dict[str, Any], new: dict[str, Any]) -> None:
    """Whoever holds one of a cache's lists or dicts sees it change, as they would without a graph."""
    for name, value in new.items():
        if type(value) is list and type(old := state.get(name)) is list:
            old[:], new[name] = value, old
        elif type(value) is dict and type(old := state.get(name)) is dict:
            old.clear()
            old.update(value)
            new[name] = old
    state.clear()
    state.update(new)
