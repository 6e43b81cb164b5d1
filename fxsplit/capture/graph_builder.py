"""Turns ATen ops into FX nodes as they run, on fake tensors or on real ones."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture import ops
from fxsplit.capture.audit.provenance import Origin
from fxsplit.capture.program import TensorInfo, add_node, bind, describe_tensor

#: A graph this long is a loop that does not end on guessed values, or is too big to plan.
MAX_NODES = 200_000

#: An op's args and kwargs.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class GraphBuilder(private.TorchDispatchMode):
    """A dispatch mode that builds a graph. ``tensors`` are the real ones that its ``get_attr`` nodes name."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.tensors: dict[str, torch.Tensor] = {}

    @abc.abstractmethod
    def _remember(self, tensor: torch.Tensor, node: Node) -> None:
        """From now on, ``node`` stands for ``tensor``."""

    @abc.abstractmethod
    def _origin(self) -> Origin:
        """Where the model's Python is now."""

    def _describe(self, tensor: torch.Tensor) -> TensorInfo:
        return describe_tensor(tensor)

    def _add_op(
        self, op: OpOverload, given: Arguments, operands: Arguments, result: Any, shared: list[torch.Tensor]
    ) -> Node:
        """Record an op that has run, and what it writes and views.

        ``operands`` are ``given``, with nodes. ``shared`` are those of them whose memory the result shares.
        """
        results, nodes = ops.tensors_of(result), list[Node]()
        written = ops.written_by(op, bind(op, *given)) if ops.may_write(op) else []
        map_arg(operands, nodes.append)
        node_of = dict(zip(map(id, ops.tensors_of(given)), nodes, strict=True)) if written or shared else {}
        bases = (written if results and ops.returns_alias(op) else []) + shared
        node = self._add(op, *operands, alias_of=node_of[id(bases[0])] if bases else None)
        node.meta["writes"] = tuple(node_of[id(tensor)] for tensor in written)
        if isinstance(result, torch.Tensor):
            self._bind(result, node)
        elif results:
            node.meta["tensors"] = tuple(map(self._describe, results))
            for index, part in enumerate(result):
                if isinstance(part, torch.Tensor):
                    self._bind(part, self._add(operator.getitem, (node, index), {}, alias_of=node if bases else None))
        return node

    def _add(
        self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], alias_of: Node | None = None
    ) -> Node:
        if len(self.graph.nodes) > MAX_NODES:
            raise RecursionError(f"over {MAX_NODES:,} ops ran in one call")
        name = target.overloadpacket.__name__ if isinstance(target, OpOverload) else getattr(target, "__name__", "call")
        node = add_node(self.graph, "call_function", target, args, kwargs, name)
        node.meta.update(origin=self._origin(), alias_of=alias_of)
        return node

    def _bind(self, tensor: torch.Tensor, node: Node) -> Node:
        node.meta["tensor"] = self._describe(tensor)
        self._remember(tensor, node)
        return node
