"""Copies a program's nodes into a new graph that can be run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fxsplit.capture.program import alias_of, arguments, base_of, info, origin, writes
from fxsplit.capture.sizes import source_of
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.partition import Place
from fxsplit.passes.samples import Division, call_of
from fxsplit.remote.stage import RemoteStage
from fxsplit.runtime.context import recompute
from fxsplit.runtime.current import on_device, placed
from fxsplit.torch_private import OpOverload

Fetch = Callable[[Node, Place], Node]


class Builder:
    """A graph under construction. ``context`` is its node for the call's ``Context``.

    Args:
        fetch: Gives the new node for an operand that is wanted at a place.
        replayable: Whether the graph may run again, or beside other threads, and must then draw the same numbers.
    """

    def __init__(
        self,
        graph: Graph,
        context: Node,
        places: Mapping[Node, Place],
        divisions: Mapping[Node, Division],
        fetch: Fetch | None = None,
        *,
        replayable: bool = False,
    ) -> None:
        self.graph, self.context = graph, context
        self.copies: dict[Node, Node] = {}
        self.attributes: dict[str, Any] = {}
        self._places, self._divisions, self._replayable = places, divisions, replayable
        self._fetch = fetch or (lambda node, _: self.copies[node])
        self._sizes: dict[sympy.Basic, Node] = {}

    def add(self, nodes: Sequence[Node]) -> None:
        """Copy ``nodes``, which are in running order."""
        for place, run in groupby(nodes, self._places.__getitem__):
            if place.region is None:
                for node in run:
                    self.add_op(node)
            else:
                self._add_region(list(run), place)

    def add_remote(self, nodes: Sequence[Node]) -> None:
        """Copy ``nodes``, which are all on one device of another machine, as one call."""
        inputs, outputs = boundary(nodes)
        inner = start_function(inputs, self._places, {}, replayable=True)
        inner.add(nodes)
        graph, name = inner.finish(tuple(inner.copies[node] for node in outputs)), f"remote_{nodes[0].name}"
        self.attributes[name] = RemoteStage(graph, nodes, inputs, outputs, self._places, {})
        operands = [self._fetch(node, self._places[nodes[0]]) for node in inputs]
        self.unpack(self.graph.call_module(name, (self.context, *operands)), outputs)

    def add_op(self, node: Node, *, again: bool = False) -> None:
        place = self._places[node]

        def convert(value: Any) -> Any:
            if not isinstance(value, Node):
                return place.device.location if isinstance(value, torch.device) else self.size(value)
            if again and value in writes(node) and base_of(value).op == "get_attr":
                return self.graph.call_method(
                    "first_time_only", (self.context, f"{node} {value}", self._fetch(value, place))
                )
            return self._fetch(value, place)

        target, args, kwargs = call_of(node, self._divisions.get(node))
        args, kwargs = map_aggregate((args, kwargs), convert)
        other = place.other_kind if alias_of(node) is None and not writes(node) else None
        if isinstance(target, OpOverload) and (target.namespace != "aten" or other):
            target = self.graph.call_function(placed, (target, place.device.location, other))
        autocast = origin(node).autocast
        if isinstance(target, OpaqueLayer):
            self.attributes[node.name] = _Opaque(target, autocast)
            copy = self.graph.call_module(node.name, args)
        elif self._replayable and is_random(node):
            copy = self.graph.call_method("draw", (self.context, node.name, autocast, target, *args), kwargs)
        elif autocast is not None:
            copy = self.graph.call_method("autocast", (self.context, autocast, target, *args), kwargs)
        elif isinstance(target, Node):
            copy = self.graph.create_node("call_function", operator.call, (target, *args), kwargs, node.name)
        else:
            copy = self.graph.create_node("call_function", target, args, kwargs, node.name)
        if _is_autocast_result(node) and not place.device.is_accelerator:
            # The CPU's autocast has other rules than an accelerator's, whose dtypes the later nodes expect.
            copy = self.graph.call_function(torch.ops.aten.to.dtype, (copy, info(node).dtype))
        self.copies[node] = copy

    def size(self, value: Any) -> Any:
        """A node that computes a symbolic size. Any other value is returned as it is."""
        if not isinstance(value, sympy.Basic):
            return value
        if value not in self._sizes:
            self._sizes[value] = self.graph.call_method("size", (self.context, source_of(value)))
        return self._sizes[value]

    def unpack(self, results: Node, originals: Sequence[Node]) -> None:
        for index, original in enumerate(originals):
            self.copies[original] = self.graph.create_node(
                "call_function", operator.getitem, (results, index), name=original.name
            )

    def finish(self, result: Any) -> GraphModule:
        self.graph.output(result)
        return GraphModule(self.attributes, self.graph)

    def _add_region(self, nodes: list[Node], place: Place) -> None:
        inputs, outputs = boundary(nodes)
        written = {target for node in nodes for target in writes(node)}
        buffers, inputs = ([each for each in inputs if (each in written) == wanted] for wanted in (True, False))
        inner = start_function([*buffers, *inputs], self._places, self._divisions, replayable=True)
        for node in nodes:
            inner.add_op(node, again=True)
        name = f"region_{nodes[0].name}"
        self.attributes[name] = inner.finish(tuple(inner.copies[node] for node in outputs))
        operands: list[Any] = [
            [self._fetch(node, place) for node in buffers],
            *(self._fetch(node, place) for node in inputs),
        ]
        self.unpack(
            self.graph.call_function(recompute, (self.graph.create_node("get_attr", name), self.context, *operands)),
            outputs,
        )


def start_function(
    inputs: Sequence[Node],
    places: Mapping[Node, Place],
    divisions: Mapping[Node, Division],
    *,
    replayable: bool = False,
) -> Builder:
    """A builder for a graph that is called with a context and ``inputs``, all on one device."""
    graph = Graph()
    builder = Builder(graph, graph.placeholder("context"), places, divisions, replayable=replayable)
    builder.copies.update({node: graph.placeholder(f"in_{node.name}") for node in inputs})
    return builder


def boundary(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """What ``nodes`` take from outside, and which of them are used outside."""
    inside = set(nodes)
    inputs = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes if operand not in inside)
    return list(inputs), [node for node in nodes if any(user not in inside for user in node.users)]


def _is_autocast_result(node: Node) -> bool:
    producer = node.all_input_nodes[0] if node.target is operator.getitem else node
    return "tensor" in node.meta and origin(producer).autocast is not None


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    named = arguments(node)
    return named.get("dropout_p", named.get("dropout")) != 0


class _Opaque(nn.Module):
    """Calls a layer of the user's without making it a submodule of the graph."""

    def __init__(self, layer: OpaqueLayer, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.layer, self.autocast = layer, autocast

    def forward(self, input: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        with torch.autocast(input.device.type, self.autocast, enabled=self.autocast is not None):
            return on_device(input.device, self.layer, input)
