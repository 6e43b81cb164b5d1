"""Nested arguments and results: torch's pytrees, dataclasses, namespaces, mapping classes and distributions."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import logging
import operator
from collections import UserDict, deque, namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, ModuleType, NoneType, SimpleNamespace
from typing import Any, cast

import torch
from torch import nn, optim

from fxsplit._compat.torch_private import pytree
from fxsplit.errors import FxsplitError

MAX_DEPTH = 100
#: Classes whose instances are no more than their attributes.
_RECORDS = SimpleNamespace, UserDict, torch.distributions.Distribution
#: What holds no tensors, or only those of the program around a call.
_NOT_DATA = NoneType, int, float, str, type, FunctionType, ModuleType, logging.Logger, nn.Module, optim.Optimizer


@dataclass(frozen=True)
class Structure:
    """How to put leaves back together. A leaf has no ``kind``."""

    kind: type | None = None
    context: Any = None
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Sequence[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        children = [child._build(leaves) for child in self.children]
        if self.kind is torch.Size:
            return torch.Size(children)
        if node := _registered(self.kind):
            return node.unflatten_fn(children, self.context)
        members = dict(zip(self.context, children, strict=True))
        record = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        for name, member in members.items():
            object.__setattr__(record, name, member)
        return record


_LEAF = Structure()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def containers_in(tree: Any) -> Iterator[Any]:
    """All that ``flatten`` opens."""
    if not isinstance(tree, torch.Tensor) and (opened := _open(tree)) is not None:
        yield tree
        for child in opened[0]:
            yield from containers_in(child)


def reachable_tensors(value: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[torch.Tensor]:
    """The tensors in ``value`` and in the objects of any class that it leads to, but for those to ``skip``."""
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    replace_tensors(collect, value, skip)
    return found


def replace_tensors(function: Callable[[torch.Tensor], Any], value: Any, skip: Callable[[Any], bool]) -> Any:
    """Apply ``function`` to each of the ``reachable_tensors``. Objects keep their identity, and only tuples are new."""
    return _replace(value, function, skip, set(), 0)


def _replace(value: Any, function: Callable[..., Any], skip: Callable[..., bool], seen: set[int], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, _NOT_DATA) or id(value) in seen or depth > MAX_DEPTH or skip(value):
        return value
    if isinstance(value, tuple):
        kind, items = type(value), [_replace(item, function, skip, seen, depth + 1) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    seen.add(id(value))
    for assign, key, old in list(_members(value)):
        if (new := _replace(old, function, skip, seen, depth + 1)) is not old:
            assign(key, new)
    return value


def _members(value: Any) -> Iterator[tuple[Callable[[Any, Any], None], Any, Any]]:
    """Each item, attribute and slot, with a function and a key that replace it without running the class's own code."""
    kind = type(value)
    for table in (value, vars(value) if kind.__dictoffset__ else None):
        if isinstance(table, dict):
            yield from ((partial(dict.__setitem__, table), *item) for item in dict.items(table))
    if isinstance(value, list | deque):
        yield from ((value.__setitem__, *item) for item in enumerate(value))
    for slot in (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()):
        if isinstance(slot, MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                yield slot.__set__, value, slot.__get__(value)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Apply ``function`` to each tensor. A container in which nothing changes is returned as it is."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if (opened := _open(tree)) is None:
        return tree
    children, context = opened
    mapped = [map_tensors(function, child) for child in children]
    if all(new is old for new, old in zip(mapped, children, strict=True)):
        return tree
    return Structure(type(tree), context, (_LEAF,) * len(mapped)).build(mapped)


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if isinstance(tree, torch.Tensor) or (opened := _open(tree)) is None:
        leaves.append(tree)
        return _LEAF
    if depth > MAX_DEPTH:
        raise FxsplitError(f"An argument or result is nested over {MAX_DEPTH} deep, or contains itself. Flatten it.")
    children, context = opened
    return Structure(type(tree), context, tuple(_flatten(child, leaves, depth + 1) for child in children))


def _registered(kind: type) -> Any:
    is_namedtuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return pytree.SUPPORTED_NODES.get(kind) or (is_namedtuple and pytree.SUPPORTED_NODES[cast(type, namedtuple)])


def _open(tree: Any) -> tuple[Sequence[Any], Any] | None:
    """A container's children and what else it takes to rebuild it; None for a leaf."""
    kind = type(tree)
    if node := _registered(kind):
        children, context = node.flatten_fn(tree)
        return children, copy.copy(context)
    if isinstance(tree, dict | nn.Module):
        return None
    if isinstance(tree, _RECORDS) or (dataclasses.is_dataclass(kind) and hasattr(tree, "__dict__")):
        return list(vars(tree).values()), tuple(vars(tree))
    if dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return [getattr(tree, name) for name in names], names
    return None
