"""The messages between a client and a worker. They are pickles, as all of Dask's are, so each trusts the other."""

from __future__ import annotations

import copyreg
import io
import operator
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fxsplit._compat.torch_private import OpOverload


@dataclass(frozen=True)
class Ref:
    """A value that the worker holds."""

    key: int


@dataclass(frozen=True)
class Packed:
    """A copy of a tensor's values. Unlike torch's pickles, it leaves out the rest of a view's storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Packed:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach().to_dense())
        return cls(tensor.dtype, tuple(tensor.shape), copy.view(-1).view(torch.uint8).numpy())

    def unpack(self, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device)
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(self.data))
        return tensor


class CommandError(Exception):
    """Takes the place of what a failed command would have made or changed, and of all that is computed from that."""


class Command(NamedTuple):
    """A call of the worker's method ``action``. Its values are kept under the keys ``results``.

    Attributes:
        base: The key of the tensor that its results are views of. That is never a view itself.
        writes: The keys of what it changes.
        overwrites: Whether it leaves nothing of their earlier values, and so nothing of an earlier failure.
    """

    action: str
    args: tuple[Any, ...]
    results: tuple[int, ...] = ()
    base: int | None = None
    writes: tuple[int, ...] = ()
    overwrites: bool = False


@dataclass(frozen=True)
class PortableGraph:
    """A GraphModule as plain data. torch would pickle its source and trace that again, which fails on sizes."""

    nodes: tuple[tuple[str, Any, Any], ...]
    children: dict[str, PortableGraph]

    @classmethod
    def of(cls, module: Any) -> PortableGraph:
        refs = {node: Ref(index) for index, node in enumerate(module.graph.nodes)}
        nodes = tuple(
            (node.op, node.target, torch.fx.map_arg((node.args, node.kwargs), refs.__getitem__))  # type: ignore[arg-type]
            for node in refs
        )
        return cls(nodes, {name: cls.of(child) for name, child in module.named_children()})

    def build(self, device: torch.device) -> GraphModule:
        graph = Graph()
        made: list[Node] = []

        def convert(value: Any) -> Any:
            return made[value.key] if isinstance(value, Ref) else device if isinstance(value, torch.device) else value

        for op, target, arguments in self.nodes:
            made.append(graph.create_node(op, target, *map_aggregate(arguments, convert)))
        return GraphModule({name: child.build(device) for name, child in self.children.items()}, graph)


def dumps(value: Any) -> bytes:
    """A pickle in which ops go by name."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = copyreg.dispatch_table | {OpOverload: lambda op: (find_op, (str(op),))}
    pickler.dump(value)
    return file.getvalue()


def find_op(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)
