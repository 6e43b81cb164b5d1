"""Lowers one stage's ops to a graph that needs nothing but its arguments, and so can run in any process."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit._compat.dynamo import Compiler
from fxsplit.capture.program import info, op_name, writes
from fxsplit.lower.builder import Builder, DrawKey, boundary, may_draw, snapshots_of
from fxsplit.lower.compilation import compiled
from fxsplit.lower.partition import Place
from fxsplit.lower.shards import add_sharded
from fxsplit.lower.verify import verify_stage
from fxsplit.passes.placements import Carry, Division, shares_in
from fxsplit.runtime import weight_gradients
from fxsplit.runtime.recompute import recompute
from fxsplit.runtime.shards.shipments import settling
from fxsplit.runtime.stage_graph import StageFunction, StageGraph


class GraphRunner(ABC):
    """A backend that runs stages outside this process."""

    @abstractmethod
    def runner(self, stage: StageGraph, places: Mapping[Node, Place]) -> StageFunction:
        """What takes the place of ``stage.run``. ``places`` has every op of the program."""


def by_name(node: Node) -> str:
    return node.name


def lower_stage(
    nodes: Sequence[Node],
    places: Mapping[Node, Place],
    divisions: Mapping[Node, Division],
    *,
    outputs: Sequence[Node] | None = None,
    draw_key: DrawKey | None = None,
    watched: Collection[Node] = (),
) -> StageGraph:
    """The graph for ``nodes``, which are in running order and on one device or group.

    Args:
        divisions: How the nodes run on a micro-batch. Empty if they run on the whole batch.
        outputs: What to return, instead of what later ops use. Any that is not among ``nodes`` is passed through.
        draw_key: Makes random ops draw from the stage's seed, instead of from their device's generator.
        watched: The layers that leave their weights' gradients to the pipeline.
    """
    needed, used = boundary(nodes)
    outputs = used if outputs is None else outputs
    inside, written = set(nodes), {target for node in nodes for target in writes(node)}
    inputs = dict.fromkeys([*needed, *(node for node in outputs if node not in inside)])
    buffers = [node for node in inputs if node in written]
    operands = [node for node in inputs if node not in written]
    divided = {node: divisions[node] for node in nodes if node in divisions}
    carried = tuple(each for division in divided.values() for each in division.carried)
    own_key = draw_key if any(map(may_draw, nodes)) else None
    builder = _StageBuilder(places, divisions, [*buffers, *operands], carried, own_key, watched)
    add_ops(builder, nodes)
    stage = StageGraph(
        graph=builder.finish((*(builder.copies[node] for node in outputs), *builder.states.values())),
        nodes=tuple(nodes),
        inputs=(*buffers, *operands),
        buffer_count=len(buffers),
        sizes=tuple(builder.formulas),
        takes_seed=own_key is not None,
        outputs=tuple(outputs),
        shares=shares_in(divided),
        carried=carried,
    )
    if len(devices := places[nodes[0]].devices if nodes else ()) > 1:
        stage.graph.forward = functools.partial(settling, [each.location for each in devices], stage.graph.forward)
    verify_stage(stage, places, divided)
    return stage


def pieces(nodes: Sequence[Node], places: Mapping[Node, Place]) -> list[list[Node]]:
    """Cut one device's ops where autograd must be able to look in.

    Ops on another machine are a single node to autograd, so a result that later ops consume has to end a piece.
    """
    cut: list[list[Node]] = [[]]
    returned: set[Node] = set()
    for node in nodes:
        if not places[node].device.backend.runs_python and not returned.isdisjoint(node.all_input_nodes):
            cut.append([])
            returned.clear()
        cut[-1].append(node)
        if any(user.op == "output" for user in node.users) and info(node).requires_grad:
            returned.add(node)
    return cut


def add_ops(builder: Builder, nodes: Sequence[Node]) -> None:
    """Copy ``nodes`` into the builder's graph. Each run of them that is recomputed or compiled becomes one call."""
    for place, run in groupby(nodes, functools.partial(_outermost, builder)):
        if place.region is not None:
            _add_region(builder, list(run))
        elif place.compiled is not None:
            _add_compiled(builder, list(run), place.compiled.compiler)
        elif place.sharding is not None:
            add_sharded(builder, list(run))
        else:
            for node in run:
                builder.add_op(node)


def _outermost(builder: Builder, node: Node) -> Place:
    """The op's place, without its compiler if it is in a region (which compiles inside), carries state or is seeded."""
    place, op = builder.places[node], node.all_input_nodes[0] if node.target is operator.getitem else node
    if place.compiled is None:
        return place.on(place.devices[0]) if place.sharding else place
    carries = op in builder.divisions and builder.divisions[op].carried
    is_seeded = builder.draw_key is not None and may_draw(op)
    return replace(place, compiled=None) if place.region is not None or carries or is_seeded else place


def _add_compiled(builder: Builder, nodes: list[Node], compiler: Compiler) -> None:
    place = replace(builder.places[nodes[0]], compiled=None, fallback=None)
    part, location = lower_stage(nodes, dict.fromkeys(nodes, place), builder.divisions), place.device.location
    arguments = *(builder.operand(node, location) for node in part.inputs), *map(builder.size, part.sizes)
    name = builder.add_module(f"compiled_{nodes[0].name}", compiled(part, compiler, location))
    builder.unpack(builder.graph.call_module(name, arguments), part.outputs)


def _add_region(builder: Builder, nodes: list[Node]) -> None:
    places = {node: replace(builder.places[node], region=None) for node in nodes}
    region = lower_stage(nodes, places, builder.divisions, draw_key=builder.draw_key)
    location, devices = places[nodes[0]].device.location, places[nodes[0]].devices
    # A pipeline takes its snapshots once, for all micro-batches.
    snapshots = () if builder.divisions else snapshots_of(nodes, places)
    tensors = [builder.kept_operand(node, location, snapshots) for node in region.inputs]
    arguments: tuple[Any, ...] = (
        builder.module_node(f"region_{nodes[0].name}", region.graph),
        [each.location for each in devices] if builder.draw_key is None and any(map(may_draw, nodes)) else [],
        tensors[: region.buffer_count],
        *tensors[region.buffer_count :],
        *(builder.states[each] for each in region.carried),
        *map(builder.size, region.sizes),
        *([builder.seed()] if region.takes_seed else []),
    )
    results = builder.graph.call_function(recompute, arguments)
    builder.unpack(results, region.outputs)
    for index, each in enumerate(region.carried, len(region.outputs)):
        builder.states[each] = builder.graph.call_function(operator.getitem, (results, index))


class _StageBuilder(Builder):
    """Makes an argument of all that the ops need: tensors, carried state, sizes and the seed, in that order."""

    def __init__(
        self,
        places: Mapping[Node, Place],
        divisions: Mapping[Node, Division],
        inputs: Sequence[Node],
        carried: Sequence[Carry],
        draw_key: DrawKey | None,
        watched: Collection[Node],
    ) -> None:
        super().__init__(places, divisions, draw_key)
        self.copies.update({node: self.graph.placeholder(f"in_{node.name}") for node in inputs})
        self.states.update({each: self.graph.placeholder(f"earlier_{index}") for index, each in enumerate(carried)})
        self.formulas: list[sympy.Basic] = []
        self._watched = watched
        self._last_argument = next(iter(reversed(self.graph.nodes)), None)
        self._seed = self.graph.placeholder("seed") if draw_key else None

    def seed(self) -> Node:
        assert self._seed is not None
        return self._seed

    def operand(self, node: Node, location: torch.device) -> Node:
        return self.copies[node]

    def new_size(self, formula: sympy.Basic) -> Node:
        self.formulas.append(formula)
        last = self._last_argument
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._last_argument = self.graph.placeholder(f"formula_{len(self.formulas)}")
        return self._last_argument

    def computing(self, node: Node, op: Any) -> Any:
        return getattr(weight_gradients, op_name(node)) if node in self._watched else op
