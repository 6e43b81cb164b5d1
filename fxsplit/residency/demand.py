"""What a call's memory depends on (its demand), and what that comes to under a plan (its budget)."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxsplit.capture.program import Program, infos, origin
from fxsplit.integrations import Lengths
from fxsplit.plans import Plan
from fxsplit.residency.capacity import Bytes
from fxsplit.residency.request import Request
from fxsplit.trees import reachable_tensors

#: No op's memory is taken to grow faster than this power of an input's size. Attention's grows with the square.
_DEGREE = 3

#: The sizes of a call's tensors, by their place among the arguments.
Extents = Mapping[Hashable, tuple[float, ...]]


@dataclass(frozen=True)
class Demand:
    """What one call asks of memory, in a form that can be compared with other calls without tracing any.

    Attributes:
        function: The module and the name of the function that is called.
        kind: Equal for calls of it that run the same ops on the same schedule, and differ at most in their sizes.
        training: Whether the call keeps activations for backward.
        extents: The sizes of its tensors, and of the sequences that it will generate.
        elements: The size of its largest input, which stands for how much work it is.
        is_whole: Whether it calls the model, and not a submodule.
        lengths: Set if it generates.
        switches: Its arguments that are true or false, and autocast's settings.
    """

    function: Hashable
    kind: Hashable
    training: bool
    extents: Extents
    elements: int
    is_whole: bool
    lengths: Lengths | None
    switches: Hashable

    @classmethod
    def of(cls, request: Request, ops: Hashable, model: nn.Module, parameters: Sequence[torch.Tensor]) -> Demand:
        """``ops`` stands for what the call runs: see ``ops_of_graph`` and ``ops_of_python``."""
        inputs, trainable = request.inputs, [each for each in parameters if each.requires_grad]
        training = torch.is_grad_enabled() and (bool(trainable) or any(each.requires_grad for each in inputs.tensors))
        extents = dict(_extents((inputs.args, inputs.kwargs), ()))
        if lengths := request.lengths:
            extents["longest"] = (lengths.prompt * lengths.cache_growth,)
            extents["shortest"] = (lengths.prompt + lengths.fewest,)
            extents["logits", lengths.device] = (lengths.logits_copies,)
        has_gradients = any(parameter.is_leaf and parameter.grad is not None for parameter in trainable)
        kind = request.key, ops, training, has_gradients, frozenset(extents)
        elements, is_whole = max(inputs.most_elements, 1), request.module is model
        return cls(request.key, kind, training, extents, elements, is_whole, lengths, _switches(request))

    @property
    def is_generation(self) -> bool:
        return self.lengths is not None

    def growth_over(self, other: Demand) -> float:
        """At most how many times the activations of ``other`` this call needs; infinite if they cannot be compared."""
        if self.kind != other.kind:
            return math.inf
        ratios = (
            math.prod(max(ours / max(theirs, 1), 1.0) for ours, theirs in zip(sizes, other.extents[place], strict=True))
            for place, sizes in self.extents.items()
        )
        return max(ratios, default=1.0) ** _DEGREE

    def ratio_to(self, other: Demand) -> float:
        """How many times more work the larger of the two calls is."""
        return max(self.elements / other.elements, other.elements / self.elements)


@dataclass(frozen=True)
class Budget:
    """The memory of one call under one plan. It is worked out once, and then serves the calls that are like it.

    Its figures are empty if the call's memory could not be worked out.

    Attributes:
        working: What the call allocates while it runs, which grows with its inputs.
        spare: What the plan's capacity left beyond the call's peak.
        least_free: What must be free on an accelerator when such a call begins.
        cache_room: How large a KV cache may get.
        must_stop_early: Whether it generates, and its cache would outgrow its room before the longest allowed answer.
        is_observed: Whether it comes from the ops that really ran, because the call's trace stops early.
    """

    demand: Demand
    plan: Plan
    working: Bytes = field(default_factory=dict)
    spare: Bytes = field(default_factory=dict)
    least_free: Bytes = field(default_factory=dict)
    cache_room: Bytes = field(default_factory=dict)
    must_stop_early: bool = False
    is_observed: bool = False

    def covers(self, demand: Demand, free: Bytes | None = None) -> bool:
        """Whether ``demand`` is sure to fit too: in ``free``, or else in the memory that this call found."""
        return (growth := self._growth(demand)) < math.inf and self.has_room(growth, free)

    def has_room(self, growth: float, free: Bytes | None) -> bool:
        """Whether the call would fit with so many times its working memory."""
        left = [(at, size_bytes - self.least_free.get(at, 0)) for at, size_bytes in (free or {}).items()]
        return all((growth - 1) * self.working.get(at, 0) <= room for at, room in (*self.spare.items(), *left))

    def _growth(self, demand: Demand) -> float:
        """A call that must be observed is checked only after it has run, and slowly. So an estimate serves for it."""
        own, growth = self.demand, demand.growth_over(self.demand)
        if not self.is_observed:
            return growth
        if own.training and not demand.training and not demand.is_generation and demand.function == own.function:
            return 2 * max(demand.elements / own.elements, 1.0) ** 2
        return growth ** (2 / _DEGREE)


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
    modes = tuple(module.training for module in modules)
    return modes, tuple(parameter.requires_grad for parameter in parameters), _switches(request)


def _switches(request: Request) -> Hashable:
    kinds = {"cpu", *(device.type for device in [torch.accelerator.current_accelerator()] if device)}
    return (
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
