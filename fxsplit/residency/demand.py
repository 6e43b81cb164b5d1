"""What a call's memory depends on, and which calls are known to fit."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxsplit.capture.program import Program, infos, origin
from fxsplit.plans import Plan
from fxsplit.residency.request import Request
from fxsplit.trees import reachable_tensors

#: No op's memory is taken to grow faster than this power of an input's size. Attention's grows with the square.
_DEGREE = 3

#: The sizes of a call's tensors, by their place among the arguments.
Extents = Mapping[Hashable, tuple[float, ...]]


@dataclass(frozen=True)
class Demand:
    """
    Attributes:
        kind: Equal for calls that run the same ops on the same schedule, and differ at most in their sizes.
        training: Whether the call keeps activations for backward.
        elements: The size of its largest input, which stands for how much work it is.
    """

    kind: Hashable
    training: bool
    extents: Extents
    elements: int
    is_generation: bool

    @classmethod
    def of(cls, request: Request, ops: Hashable, trainable: Sequence[torch.Tensor]) -> Demand:
        """``ops`` stands for what the call runs: see ``ops_of_graph`` and ``ops_of_python``."""
        inputs = request.inputs
        training = torch.is_grad_enabled() and (bool(trainable) or any(each.requires_grad for each in inputs.tensors))
        extents = dict(_extents((inputs.args, inputs.kwargs), ()))
        if lengths := request.lengths:
            extents["longest"] = (lengths.prompt * lengths.cache_growth,)
            extents["shortest"] = (lengths.prompt + lengths.fewest,)
        has_gradients = any(parameter.is_leaf and parameter.grad is not None for parameter in trainable)
        kind = request.key, ops, training, has_gradients, frozenset(extents)
        elements = max((each.numel() for each in inputs.own_tensors), default=0)
        return cls(kind, training, extents, max(elements, 1), lengths is not None)

    def growth_over(self, other: Demand) -> float:
        """At most how many times the activations of ``other`` this call needs; infinite if they cannot be compared."""
        if self.kind != other.kind:
            return math.inf
        ratios = (
            math.prod(max(ours / max(theirs, 1), 1.0) for ours, theirs in zip(sizes, other.extents[place], strict=True))
            for place, sizes in self.extents.items()
        )
        return max(ratios, default=1.0) ** _DEGREE


@dataclass(frozen=True)
class Margin:
    """How closely a call fitted on one device.

    Attributes:
        growing_bytes: The part of its peak that grows with the inputs.
        spare_bytes: What the plan's capacity left beyond that peak.
        allocated_limit_bytes: How much the whole process may have allocated on the device when such a call begins.
        cache_room_bytes: How large a KV cache may get.
    """

    growing_bytes: int
    spare_bytes: int
    allocated_limit_bytes: int
    cache_room_bytes: int

    def until_full(self, longest: Margin) -> Margin:
        """This margin of the shortest answer, for one that grows toward the ``longest`` until no memory is left."""
        if longest.spare_bytes >= 0:
            return longest
        share = max(self.spare_bytes, 0) / max(self.spare_bytes - longest.spare_bytes, 1)
        cache_bytes = self.cache_room_bytes - max(self.spare_bytes, 0)
        room_bytes = cache_bytes + share * (longest.cache_room_bytes - cache_bytes)
        return replace(longest, spare_bytes=0, cache_room_bytes=int(room_bytes))

    def at_least_enough(self, allocated_bytes: int) -> Margin:
        limit = max(self.allocated_limit_bytes, allocated_bytes)
        return replace(self, spare_bytes=max(self.spare_bytes, 0), allocated_limit_bytes=limit)


@dataclass(frozen=True)
class Fit:
    """A call that fits when it runs by ``plan``.

    Attributes:
        margins: One for each device, or none if the call's memory is unknown.
        must_stop_early: Whether it generates, and its cache would outgrow its room before the longest allowed answer.
    """

    demand: Demand
    plan: Plan
    margins: tuple[Margin, ...]
    must_stop_early: bool = False

    def covers(self, demand: Demand, allocated_bytes: Sequence[int]) -> bool:
        """Whether ``demand`` is sure to fit too, with ``allocated_bytes`` in use on the devices."""
        growth = demand.growth_over(self.demand)
        return growth < math.inf and all(
            (growth - 1) * margin.growing_bytes <= min(margin.spare_bytes, margin.allocated_limit_bytes - allocated)
            for margin, allocated in zip(self.margins, allocated_bytes, strict=False)
        )


def ops_of_graph(program: Program) -> int:
    """A fingerprint of a graph. Constants are left out: they take no memory."""
    return hash(
        tuple(
            (node.target, origin(node).checkpoint, *((at.shape, at.dtype, at.requires_grad) for at in infos(node)))
            for node in program.graph.nodes
        )
    )


def ops_of_python(modules: Sequence[nn.Module], parameters: Sequence[torch.Tensor], request: Request) -> Hashable:
    """For a call without a graph: the switches that usually decide what a model's Python does."""
    kinds = {"cpu", *(device.type for device in [torch.accelerator.current_accelerator()] if device)}
    return (
        tuple(module.training for module in modules),
        tuple(parameter.requires_grad for parameter in parameters),
        tuple(leaf for leaf in request.inputs.leaves if isinstance(leaf, bool)),
        frozenset((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)),
    )


def _extents(value: Any, place: tuple[Hashable, ...]) -> Iterator[tuple[Hashable, tuple[float, ...]]]:
    """Tensors of one dtype and rank in a list or an object, such as images or a cache, count as one batch."""
    if isinstance(value, tuple | Mapping):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _extents(member, (*place, name))
        return
    shapes: dict[Hashable, list[torch.Size]] = {}
    for tensor in [value] if isinstance(value, torch.Tensor) else reachable_tensors(value):
        shape = torch.Size([tensor.numel()]) if tensor.is_nested else tensor.shape
        shapes.setdefault((*place, tensor.dtype, tensor.device, len(shape)), []).append(shape)
    for key, alike in shapes.items():
        yield key, (len(alike), *map(max, zip(*alike, strict=True)))
