"""Nested arguments and results: torch's pytrees, dataclasses, namespaces, mapping classes and distributions."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch

from fxsplit._compat.torch_private import pytree
from fxsplit.errors import FxsplitError

MAX_DEPTH = 100
#: Classes whose instances are no more than their attributes.
_RECORDS = SimpleNamespace, UserDict, torch.distributions.Distribution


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


def reachable_tensors(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """The tensors in ``value``, and in the attributes of the objects in it."""
    objects = [leaf for leaf in flatten(value)[0] if hasattr(leaf, "__dict__") and not callable(leaf)]
    inner = [vars(each) for each in objects if not isinstance(each, torch.Tensor)]
    return tensors_in(value) + (reachable_tensors(inner, depth - 1) if inner and depth else [])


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
    if isinstance(tree, dict | torch.nn.Module):
        return None
    if isinstance(tree, _RECORDS) or (dataclasses.is_dataclass(kind) and hasattr(tree, "__dict__")):
        return list(vars(tree).values()), tuple(vars(tree))
    if dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return [getattr(tree, name) for name in names], names
    return None
