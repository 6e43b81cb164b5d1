"""A case is an op with the shapes of its operands. Each is measured once, however many nodes share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from fxsplit._compat.torch_private import OpOverload, has_kernel, schema
from fxsplit.capture.program import Program, arguments, bind, info, infos, origin
from fxsplit.integrations import OpaqueLayer
from fxsplit.passes.batching import Batching
from fxsplit.passes.division import call_of
from fxsplit.passes.experts import is_grouped_product
from fxsplit.passes.placements import PART, WHOLE, Division, Extent, Prefix
from fxsplit.trees import tensors_in

aten = torch.ops.aten

_RECURRENT = {aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu}
#: The argument that holds the dropout rate of attention, and of recurrent layers.
_RATES = ("dropout_p", "dropout")
_UNDIVIDED = Division({}, WHOLE)


@dataclass(frozen=True)
class Operand:
    """A tensor's metadata. ``order`` lists its dimensions from the outermost in memory; ``repeated`` have stride 0."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    repeated: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def make(self, device: torch.device, values: torch.Tensor | None = None) -> torch.Tensor:
        """Such a tensor, which is filled with ``values`` over and over if there are any."""
        strides, stored = [0] * len(self.shape), 1
        for dim in (dim for dim in reversed(self.order) if dim not in self.repeated):
            strides[dim], stored = stored, stored * max(self.shape[dim], 1)
        tensor = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=device)
        if values is not None and tensor.numel():
            flat, values = tensor.as_strided([stored], [1]), values[:stored].to(device)
            rounds, rest = divmod(stored, len(values))
            flat[rest:].view(rounds, -1).copy_(values)
            flat[:rest] = values[:rest]
        return tensor.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Case:
    """Equal cases cost the same. ``key`` also names the case in the cache on disk.

    Attributes:
        is_expert_product: Whether the operands are rows, each expert's weights, and where each expert's rows end.
        is_partial_attention: Whether it is causal attention for a part of a sequence, which also reads earlier keys.
        whole: For a micro-batch, the case of the whole batch.
    """

    key: str
    target: Callable[..., Any] = field(compare=False)
    operands: tuple[Operand, ...] = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    kwargs: Mapping[str, Any] = field(compare=False)
    autocast: torch.dtype | None = field(compare=False)
    is_expert_product: bool = False
    is_partial_attention: bool = False
    whole: Case | None = field(default=None, compare=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """An ATen op's arguments by name, with an ``Operand`` for each tensor."""
        return self.named(self.operands)

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.target, OpOverload) and self.target.overloadpacket in _RECURRENT

    @property
    def is_random(self) -> bool:
        if not isinstance(self.target, OpOverload) or torch.Tag.nondeterministic_seeded not in self.target.tags:
            return False
        named = self.arguments
        return named.get("train") is not False and all(named.get(rate) != 0 for rate in _RATES)

    def without_dropout(self) -> Case | None:
        """The same op with its dropout turned off, if dropout is only a part of what it does."""
        return next((self.given(rate, 0.0) for rate in _RATES if rate in self.arguments), None)

    def lacks_kernel(self, device: torch.device) -> bool:
        """Whether the op is known, without running it, to have no kernel for this type of device."""
        return isinstance(self.target, OpOverload) and not has_kernel(self.target, device.type)

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return bind(self.target, *self._filled(operands, None)) if isinstance(self.target, OpOverload) else {}

    def given(self, name: str, value: Any) -> Case:
        """This case with another value for one of an ATen op's arguments."""
        assert isinstance(self.target, OpOverload)
        key, position = f"{self.key} {name}={value}", [each.name for each in schema(self.target).arguments].index(name)
        if position < len(self.args):
            return replace(self, key=key, args=(*self.args[:position], value, *self.args[position + 1 :]))
        return replace(self, key=key, kwargs={**self.kwargs, name: value})

    def bound_to(self, operands: Sequence[torch.Tensor], device: torch.device) -> Callable[[], list[torch.Tensor]]:
        """A function that runs the op on ``operands``, which are on ``device``, and lists its results."""
        args, kwargs = self._filled(operands, device)

        def run() -> list[torch.Tensor]:
            if self.autocast is None:
                result = self.target(*args, **kwargs)
            else:
                with torch.autocast(device.type, self.autocast, cache_enabled=False):
                    result = self.target(*args, **kwargs)
            return [result] if isinstance(result, torch.Tensor) else tensors_in(result)

        return run

    def _filled(self, operands: Sequence[Any], device: torch.device | None) -> Any:
        def fill(arg: Any) -> Any:
            return operands[arg.index] if isinstance(arg, _Index) else device if isinstance(arg, torch.device) else arg

        return map_aggregate((self.args, self.kwargs), fill)


@dataclass(frozen=True)
class _Index:
    index: int


def representatives(program: Program, batchings: Sequence[Batching] = ()) -> dict[Node, Node]:
    """For each op that does work, the first that costs the same, whole and under each of ``batchings``.

    A model is a few kinds of layer, so there are few of these.
    """

    def signature(node: Node) -> Hashable:
        slots = {operand: index for index, operand in enumerate(node.all_input_nodes)}
        constants = repr(map_arg((node.args, node.kwargs), lambda operand: f"%{slots[operand]}"))
        # Every user of a tensor but the first adds to its gradient.
        operands = tuple((infos(operand), program.training and node is next(iter(operand.users))) for operand in slots)
        divisions = [each.divisions.get(node, _UNDIVIDED) for each in batchings]
        divided = (
            *((each.is_main(node), node in each.causal) for each in batchings),
            *((each.result, *map(each.of, slots)) for each in divisions),
            *((slots.get(carry.operand), carry.prefix) for each in divisions for carry in each.carried),
        )
        where = origin(node)
        return node.target, constants, infos(node), operands, divided, where.autocast, where.checkpoint is None

    first: dict[Hashable, Node] = {}
    return {node: first.setdefault(signature(node), node) for node in program.ops if node.target is not getitem}


def case_of(program: Program, node: Node, division: Division | None = None, rows: int = 1, batch: int = 1) -> Case:
    """The node's case. With a division, it is that for ``rows`` of the ``batch`` samples or tokens."""
    assert not program.symbols, "planning traces with fixed sizes"
    target, args, kwargs = call_of(node, division)
    slots: dict[Node, Any] = {operand: _Index(index) for index, operand in enumerate(node.all_input_nodes)}

    def convert(arg: Any) -> Any:
        is_part = isinstance(arg, sympy.Basic) and arg.has(PART)
        return slots[arg] if isinstance(arg, Node) else int(arg.subs(PART, rows)) if is_part else arg

    args, kwargs = map_aggregate((args, kwargs), convert)
    operands = tuple(_operand(each, _shape(node, each, division, rows, batch), program.training) for each in slots)
    autocast = origin(node).autocast
    name = target if isinstance(target, OpOverload) else getattr(target, "__name__", target)
    constants = map_aggregate(
        (args, kwargs), lambda arg: "device" if isinstance(arg, torch.device | sympy.Basic) else arg
    )
    key = f"{name} {constants} {[tuple(vars(operand).values()) for operand in operands]} {autocast}"
    case = Case(key, target.stand_in if isinstance(target, OpaqueLayer) else target, operands, args, kwargs, autocast)
    if is_grouped_product(node) and [len(each.shape) for each in operands] == [2, 3, 1]:
        return replace(case, key=f"{key} in even groups", is_expert_product=True)
    if division and division.is_fused_attention:
        # torch would line the part's few queries up with the first keys, and so hide most of the keys.
        return replace(case.given("is_causal", False), is_partial_attention=True)
    return case


def _shape(user: Node, node: Node, division: Division | None, rows: int, batch: int) -> tuple[int, ...]:
    """An operand's shape. A part of a sequence reads earlier keys too, and is given as many as the mean part has."""
    if division is None:
        return info(node).example
    extent = Extent((batch + rows) // 2 - rows, (batch + rows) // 2, batch)
    placement = next((each.prefix for each in division.carried if each.operand is node), division.of(node))
    shape = placement.shape(info(node).example, extent)
    if division.is_fused_attention and node is arguments(user)["attn_mask"]:
        shape = Prefix(len(shape) - 1).shape(shape, extent)
    return tuple(shape)


def _operand(node: Node, shape: tuple[int, ...], training: bool) -> Operand:
    tensor, dims = info(node), range(len(shape))
    order = tuple(sorted(dims, key=lambda dim: -tensor.stride[dim]))
    repeated = tuple(dim for dim in dims if tensor.stride[dim] == 0)
    return Operand(shape, order, repeated, tensor.dtype, training and tensor.requires_grad)
