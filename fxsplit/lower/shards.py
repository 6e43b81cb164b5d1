"""Lowers ops that a group of devices runs together. A divided value is one node, which holds all the devices' parts."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
from torch.fx import Node

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.program import Program, arguments, info, infos, op_name
from fxsplit.lower.builder import Builder, is_autocast_result, may_draw
from fxsplit.lower.partition import Place
from fxsplit.passes.batching import Batching
from fxsplit.passes.division import call_of
from fxsplit.passes.placements import MEAN, WHOLE, Division, Joint, Placement, Share, Window
from fxsplit.passes.shards.exchanges import Exchange, Run, steps_of
from fxsplit.passes.shards.sharding import as_one_microbatch, find_sharding
from fxsplit.passes.shards.windows import cuts_along, spatial_dims, windowed_call
from fxsplit.runtime.draws import seeded
from fxsplit.runtime.shards import channels, parts, shipments
from fxsplit.solve import Axis


def with_sharding(
    program: Program, places: Mapping[Node, Place], batching: Batching, axis: Axis | None, uncut: Collection[object]
) -> tuple[Mapping[Node, Place], Batching]:
    """Tell the pipelined ops of each group how they are divided. A call without micro-batches becomes one."""
    phased = batching if batching.divisions else as_one_microbatch(program)
    stages = {node: place.stage for node, place in places.items() if place.group}
    sharding = find_sharding(program, axis, phased, stages, uncut)
    if not (sharding.divisions or batching.divisions):
        return places, batching
    marked = {
        node: replace(places[node], sharding=sharding, compiled=None) for node in stages if phased.phase(node) % 2
    }
    return {**places, **marked}, phased


def add_sharded(builder: Builder, nodes: Sequence[Node]) -> None:
    """Copy ``nodes`` into the builder's graph, with the exchanges that they need."""
    _Emitter(builder, nodes).run()


class _Emitter:
    def __init__(self, builder: Builder, nodes: Sequence[Node]) -> None:
        place = builder.places[nodes[0]]
        assert place.group is not None
        assert place.sharding is not None
        self._builder, self._nodes, self._group, self._sharding = builder, nodes, place.group, place.sharding
        self._locations = tuple(device.location for device in place.group.devices)
        self._members = self._call(shipments.Members, self._locations, place.group.shares)
        self._begun: dict[Exchange, Node] = {}
        self._ended: dict[Exchange, Node] = {}
        self._placements: dict[Placement, Node] = {}

    def run(self) -> None:
        inside = set(self._nodes)
        for step in steps_of(self._nodes, self._sharding, lambda node: self._home(node) if node in inside else None):
            if isinstance(step, Run):
                self._add(step.node, {operand: self._result(each) for operand, each in step.reads.items()})
            elif isinstance(step.source, Exchange):
                self._begun[step] = self._begin(self._result(step.source), None, step)
            else:
                self._begun[step] = self._begin(
                    self._builder.copies[step.node], self._sharding.share_of(step.node), step
                )

    def _home(self, node: Node) -> int:
        return self._group.devices.index(self._builder.places[node].device)

    def _begin(self, value: Node, have: Share | None, exchange: Exchange) -> Node:
        placements = self._placement(have), self._placement(exchange.wanted)
        return self._call(shipments.begin, value, *placements, self._members, exchange.reader is not None)

    def _result(self, exchange: Exchange) -> Node:
        if exchange not in self._ended:
            self._ended[exchange] = self._call(operator.call, self._begun[exchange])
        return self._ended[exchange]

    def _add(self, node: Node, received: Mapping[Node, Node]) -> None:
        division, copies = self._sharding.divisions.get(node), self._builder.copies
        if division is None:
            self._builder.add_op(node, received)
            return
        operands = {operand: received.get(operand, copies[operand]) for operand in node.all_input_nodes}
        result = (self._joint if isinstance(division, Joint) else self._divided)(node, division, operands)
        if division.result == MEAN:
            result = self._call(parts.weighted, result, operands[node.all_input_nodes[0]])
        if not isinstance(division.result, Share):
            result = self._call(shipments.summed, result, self._home(node), self._members)
        elif node in self._sharding.gathered:
            result = self._call(operator.call, self._begin(result, division.result, Exchange(node, 0)))
        copies[node] = result

    def _divided(self, node: Node, division: Division, operands: Mapping[Node, Node]) -> Node:
        """The op on each device's parts."""
        share, shares = division.result, self._group.shares
        first, window = next(((at, each) for at, each in division.operands.items() if each != WHOLE), (None, None))
        if first is None:
            assert isinstance(share, Share)
            shapes = self._call(parts.shapes, self._convert(list(info(node).shape), {}), self._placement(share), shares)
            return self._on_each(node, shapes, node.target, (shapes,), self._convert(node.kwargs, {}))
        if isinstance(share, Share) and cuts_along(node, share.dim):
            return operands[first]
        if node.target is operator.getitem:
            result = self._call(parts.item, operands[first], node.args[1])
            return self._with_traced_dtype(node, result)
        if isinstance(window, Window) and op_name(node) == "cat":
            return self._call(parts.joined, window.dim, *(operands[each] for each in arguments(node)["tensors"]))
        target, args, kwargs = call_of(node, division)
        if isinstance(window, Window) or (isinstance(share, Share) and share.dim in spatial_dims(node)):
            args, kwargs = windowed_call(node, window), {}
        result = self._on_each(node, operands[first], target, *self._convert((args, kwargs), operands))
        if isinstance(window, Window) and not window.is_exact:
            length = self._builder.size(infos(first)[0].shape[window.dim])
            return self._call(parts.cropped, result, self._placement(window), length, shares)
        return result

    def _on_each(self, node: Node, like: Node, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        builder = self._builder
        if isinstance(op, OpOverload):
            place = builder.places[node]
            own = [builder.wrapped(node, op, place.on(device)) for device in self._group.devices]
            op = op if all(each is op for each in own) else self._call(parts.Parts, own)
        else:
            op = builder.module_node(f"op_{node.name}", op)
        call = builder.graph.create_node("call_function", parts.each, (like, op, *args), dict(kwargs), node.name)
        return self._with_traced_dtype(node, call)

    def _with_traced_dtype(self, node: Node, result: Node) -> Node:
        """The CPU's autocast has other rules than an accelerator's, whose dtypes the later nodes expect."""
        if is_autocast_result(node) and not all(device.is_accelerator for device in self._group.devices):
            return self._call(parts.each, result, torch.ops.aten.to.dtype, result, info(node).dtype)
        return result

    def _joint(self, node: Node, division: Division, operands: Mapping[Node, Node]) -> Node:
        builder, home = self._builder, self._builder.location(node)
        function, args = (
            getattr(channels, op_name(node)),
            (home, *self._convert(tuple(arguments(node).values()), operands)),
        )
        if builder.draw_key is None or not may_draw(node):
            return self._call(function, *args)
        drawing = builder.module_node(f"op_{node.name}", function), home, builder.seed(), builder.draw_key(node)
        return self._call(operator.call, self._call(seeded, *drawing), *args)

    def _convert(self, value: Any, operands: Mapping[Node, Node]) -> Any:
        """Arguments for the new graph. One that differs between the devices becomes a node for its ``Parts``."""
        if isinstance(value, Mapping):
            return {name: self._convert(each, operands) for name, each in value.items()}
        if isinstance(value, tuple):
            return tuple(self._convert(each, operands) for each in value)
        if isinstance(value, list):
            items = [self._convert(each, operands) for each in value]
            return self._call(parts.listed, *items) if any(isinstance(each, Node) for each in value) else items
        if isinstance(value, torch.device):
            return self._call(parts.Parts, self._locations)
        return operands[value] if isinstance(value, Node) else self._builder.size(value)

    def _placement(self, placement: Placement | int | None) -> Any:
        """The node for a placement with this call's sizes in it."""
        if not isinstance(placement, Placement):
            return placement
        if placement not in self._placements:
            self._placements[placement] = self._call(type(placement), *map(self._builder.size, astuple(placement)))
        return self._placements[placement]

    def _call(self, function: Any, *args: Any) -> Node:
        return self._builder.graph.call_function(function, args)
