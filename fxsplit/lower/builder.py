"""Copies a program's ops into a new graph that can be run."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.program import alias_of, arguments, info, origin, writes
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.bindings import quickest
from fxsplit.lower.partition import Place
from fxsplit.passes.division import call_of
from fxsplit.passes.experts import is_grouped_product
from fxsplit.passes.placements import START, Carry, Division
from fxsplit.runtime.carrying import carry, with_earlier_keys
from fxsplit.runtime.current import autocasting, placed
from fxsplit.runtime.draws import seeded

#: Gives a random op its key. Ops with equal keys and seeds draw the same numbers.
DrawKey = Callable[[Node], str]


class Builder(abc.ABC):
    """A graph under construction. Subclasses say where its operands, sizes and seed come from.

    Attributes:
        copies: For each of the program's nodes, the new graph's.
        states: Likewise for what is carried: as it comes in, and once its op has been added, as it goes out.
        draw_key: If given, random ops draw from the seed, instead of from their device's generator.
    """

    def __init__(
        self, places: Mapping[Node, Place], divisions: Mapping[Node, Division], draw_key: DrawKey | None
    ) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.states: dict[Carry, Node] = {}
        self.places, self.divisions, self.draw_key = places, divisions, draw_key
        self._modules: dict[str, nn.Module] = {}
        self._sizes: dict[sympy.Basic, Node] = {}

    @abc.abstractmethod
    def operand(self, node: Node, location: torch.device) -> Node:
        """The new graph's node for the value of ``node``, at ``location``."""

    @abc.abstractmethod
    def new_size(self, formula: sympy.Basic) -> Node:
        """A node for the value of a formula in the program's symbolic sizes."""

    @abc.abstractmethod
    def seed(self) -> Node:
        """The node for the call's seed."""

    def location(self, node: Node) -> torch.device:
        """Where an op runs."""
        return self.places[node].device.location

    def computing(self, node: Node, op: Any) -> Any:
        """What to call for any op. By default it is the op."""
        return op

    def size(self, value: Any) -> Any:
        """The node for a formula. Any other value is returned as it is."""
        if not isinstance(value, sympy.Basic):
            return value
        if value not in self._sizes:
            self._sizes[value] = self.new_size(value)
        return self._sizes[value]

    def kept_operand(self, node: Node, location: torch.device, snapshots: Collection[Node]) -> Node:
        """Like ``operand``, but a copy if ``node`` is among the ``snapshots``."""
        operand = self.operand(node, location)
        return self.graph.call_function(torch.ops.aten.clone.default, (operand,)) if node in snapshots else operand

    def add_op(self, node: Node, received: Mapping[Node, Node] | None = None) -> None:
        """``received`` has nodes that it reads in place of some operands' own."""
        place, location, division = self.places[node], self.location(node), self.divisions.get(node)
        extended = {each.operand: self._extended(each, location) for each in division.carried} if division else {}
        extended |= received or {}

        def convert(value: Any) -> Any:
            if isinstance(value, Node):
                return extended.get(value) or self.operand(value, location)
            return location if isinstance(value, torch.device) else self.size(value)

        target, args, kwargs = call_of(node, division)
        given = args, kwargs
        args, kwargs = map_aggregate(given, convert)
        if self._is_fused_attention(node):
            # One tensor may be both the queries and the keys.
            args = (self.operand(node.all_input_nodes[0], location), *args[1:])
        if isinstance(target, OpOverload | OpaqueLayer):
            target = self.wrapped(node, target)
        if isinstance(target, Node):
            target, args = operator.call, (target, *args)
        callee = quickest(target, given)
        kind = "call_method" if isinstance(callee, str) else "call_function"
        copy = self.graph.create_node(kind, callee, args, kwargs, node.name)
        copy.meta["op"] = target
        if is_autocast_result(node) and not place.device.is_accelerator:
            # The CPU's autocast has other rules than an accelerator's, whose dtypes the later nodes expect.
            copy = self.graph.call_function(torch.ops.aten.to.dtype, (copy, info(node).dtype))
        self.copies[node] = copy

    def add_module(self, name: str, module: Callable[..., Any]) -> str:
        self._modules[name] = module if isinstance(module, nn.Module) else _Function(module)
        return name

    def module_node(self, name: str, module: Callable[..., Any]) -> Node:
        return self.graph.create_node("get_attr", self.add_module(name, module))

    def unpack(self, results: Node, originals: Sequence[Node]) -> None:
        """Take the items of ``results`` as the copies of ``originals``."""
        for index, original in enumerate(originals):
            self.copies[original] = self.graph.create_node(
                "call_function", operator.getitem, (results, index), name=original.name
            )

    def finish(self, result: Any) -> GraphModule:
        self.graph.output(result)
        return GraphModule(self._modules, self.graph)

    def _extended(self, carried: Carry, location: torch.device) -> Node:
        """The operand with its earlier micro-batches."""
        new, prefix = self.operand(carried.operand, location), carried.prefix
        total = info(carried.operand).shape[prefix.dim]
        numbers = prefix.dim, self.size(START), self.size(total), prefix.padded, prefix.repeats
        both = self.graph.call_function(carry, (self.states[carried], new, *numbers))
        self.states[carried] = self.graph.call_function(operator.getitem, (both, 0))
        return self.graph.call_function(operator.getitem, (both, 1))

    def _is_fused_attention(self, node: Node) -> bool:
        return node in self.divisions and self.divisions[node].is_fused_attention

    def wrapped(self, node: Node, op: Any, part: Place | None = None) -> Any:
        """``op``, or a node for a function that runs it on the right device, under autocast or from a seed.

        A sharded op has a ``part`` on each device, and those draw different numbers.
        """
        place, autocast, is_layer = part or self.places[node], origin(node).autocast, isinstance(op, OpaqueLayer)
        location, suffix = (part.device.location, f" {part.device.name}") if part else (self.location(node), "")
        fallback = None if is_layer or alias_of(node) is not None or writes(node) else place.fallback
        is_custom, op = is_layer or op.namespace != "aten", self.computing(node, op)
        if is_custom or fallback:
            op = self.module_node(f"layer_{node.name}", op) if not isinstance(op, OpOverload) else op
            op = self.graph.call_function(placed, (op, location, fallback))
        if self._is_fused_attention(node):
            op = self.graph.call_function(with_earlier_keys, (op,))
        if autocast is not None:
            op = self.graph.call_function(autocasting, (op, location, autocast))
        if self.draw_key is not None and may_draw(node):
            op = self.graph.call_function(seeded, (op, location, self.seed(), self.draw_key(node) + suffix))
        return op


def boundary(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """What ``nodes`` take from outside, and which of them are used outside."""
    inside = set(nodes)
    inputs = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes if operand not in inside)
    return list(inputs), [node for node in nodes if any(user not in inside for user in node.users)]


def snapshots_of(nodes: Sequence[Node], places: Mapping[Node, Place]) -> set[Node]:
    return {operand for node in nodes for operand in places[node].snapshots}


def may_draw(node: Node) -> bool:
    """Whether an op may draw random numbers. Only ATen's ops are sure to declare it."""
    if not isinstance(node.target, OpOverload):
        return False
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return node.target.namespace != "aten" and not is_grouped_product(node)
    named = arguments(node)
    return named.get("dropout_p", named.get("dropout")) != 0


def is_known_to_draw(node: Node) -> bool:
    """Unlike ``may_draw``, this takes a custom op that does not declare any draws at its word."""
    return may_draw(node) and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_autocast_result(node: Node) -> bool:
    producer = node.all_input_nodes[0] if node.target is operator.getitem else node
    return "tensor" in node.meta and origin(producer).autocast is not None


class _Function(nn.Module):
    """Holds a callable for a graph. A layer of the user's inside it does not become the graph's submodule."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)
