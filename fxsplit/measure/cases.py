"""An op with the shapes of its operands: the thing that is measured, once, however many nodes are like it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsplit.capture.guesses import stand_in_for
from fxsplit.capture.program import Program, info, origin
from fxsplit.integrations import OpaqueLayer
from fxsplit.passes.samples import Division, call_of
from fxsplit.torch_private import OpOverload
from fxsplit.trees import tensors_in


@dataclass(frozen=True)
class Operand:
    """A tensor's metadata. ``order`` lists its dimensions from the outermost in memory; ``repeated`` have stride 0."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    repeated: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def make(self, device: torch.device) -> torch.Tensor:
        stored = [1 if dim in self.repeated else size for dim, size in enumerate(self.shape)]
        tensor = torch.empty_permuted(stored, self.order, dtype=self.dtype, device=device)
        # Zero is a valid index, and a half is a valid probability.
        tensor.fill_(0.5 if self.dtype.is_floating_point else self.dtype == torch.bool)
        return tensor.expand(self.shape).detach().requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Case:
    """Equal cases cost the same. ``key`` also names the case in the cache on disk."""

    key: str
    target: Callable[..., Any] = field(compare=False)
    operands: tuple[Operand, ...] = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    kwargs: Mapping[str, Any] = field(compare=False)
    autocast: torch.dtype | None = field(compare=False)

    def prepare(self, device: torch.device) -> tuple[list[torch.Tensor], Callable[[], list[torch.Tensor]]]:
        """Operands on ``device``, and a function that runs the op on them and lists its results."""
        tensors = [operand.make(device) for operand in self.operands]
        args, kwargs = map_aggregate(
            (self.args, self.kwargs),
            lambda arg: (
                tensors[arg.index] if isinstance(arg, _Slot) else device if isinstance(arg, torch.device) else arg
            ),
        )

        def run() -> list[torch.Tensor]:
            if self.autocast is None:
                result = self.target(*args, **kwargs)
            else:
                with torch.autocast(device.type, self.autocast):
                    result = self.target(*args, **kwargs)
            return [result] if isinstance(result, torch.Tensor) else tensors_in(result)

        return tensors, run


@dataclass(frozen=True)
class _Slot:
    index: int


def case_of(program: Program, node: Node, division: Division | None = None, rows: int = 1, batch: int = 1) -> Case:
    """The node's case. With a division, it is that for ``rows`` of the ``batch`` samples."""
    assert not program.symbols, "planning traces with fixed sizes"
    target, args, kwargs = call_of(node, division)
    slots: dict[Node, Any] = {operand: _Slot(index) for index, operand in enumerate(node.all_input_nodes)}
    args, kwargs = map_aggregate((args, kwargs), lambda arg: slots[arg] if isinstance(arg, Node) else arg)
    operands = tuple(_operand(operand, division, rows, batch) for operand in slots)
    autocast = origin(node).autocast
    name = target if isinstance(target, OpOverload) else getattr(target, "__name__", target)
    arguments = map_aggregate(
        (args, kwargs), lambda arg: "device" if isinstance(arg, torch.device | sympy.Basic) else arg
    )
    key = f"{name} {arguments} {[tuple(vars(operand).values()) for operand in operands]} {autocast}"
    return Case(
        key,
        target.stand_in if isinstance(target, OpaqueLayer) else stand_in_for(target),
        operands,
        args,
        kwargs,
        autocast,
    )


def _operand(node: Node, division: Division | None, rows: int, batch: int) -> Operand:
    tensor, layout = info(node), division.operands.get(node) if division else None
    dims = range(len(tensor.example))
    shape = tuple(
        size * rows // batch if layout and dim == layout.dim else size for dim, size in enumerate(tensor.example)
    )
    order = tuple(sorted(dims, key=lambda dim: -tensor.stride[dim]))
    repeated = tuple(dim for dim in dims if tensor.stride[dim] == 0)
    return Operand(shape, order, repeated, tensor.dtype, tensor.requires_grad)
