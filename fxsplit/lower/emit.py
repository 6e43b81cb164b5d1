"""Emits a program as a GraphModule: ops on their devices, transfers between them, and one node per pipeline."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cost_models.schedule import StageCost
from fxsplit.capture.program import Program, infos
from fxsplit.devices import CPU
from fxsplit.lower.builder import Builder
from fxsplit.lower.partition import Place
from fxsplit.lower.stages import build_pipeline
from fxsplit.passes.batching import Batching
from fxsplit.runtime.transfers import transfer


@dataclass(frozen=True)
class Target:
    """Where a program is to run.

    Attributes:
        input_devices: Where the inputs arrive.
        output_device: Where results are wanted; None leaves each where it was computed.
        stage_costs: The plan's, which decide the order of a pipeline's tasks.
    """

    places: Mapping[Node, Place]
    input_devices: Sequence[torch.device]
    output_device: torch.device | None
    stage_costs: Sequence[StageCost] = ()


def emit(program: Program, target: Target, batching: Batching) -> GraphModule:
    """A module that is called with a ``Context``, the input tensors and ``program.tensors``, and returns the leaves."""
    graph = Graph()
    emitter = Emitter(program, target, batching, graph, graph.placeholder("context"))
    emitter.add_placeholders(sources_of(program))
    emitter.add_phases(program.ops)
    return emitter.builder.finish(emitter.results())


def emit_callable(program: Program, target: Target, bind: Callable[..., Any], build: Callable[..., Any]) -> GraphModule:
    """The unpipelined module that users see. ``bind`` turns arguments into a context and the input tensors."""
    graph = Graph()
    bound = graph.call_function(bind, (graph.placeholder("*args"), graph.placeholder("**kwargs")))
    emitter = Emitter(program, target, Batching(), graph, graph.call_function(operator.getitem, (bound, 0)))
    builder = emitter.builder
    builder.unpack(graph.call_function(operator.getitem, (bound, 1)), program.inputs)
    for node in program.graph.find_nodes(op="get_attr"):
        builder.attributes[f"model.{node.target}"] = program.tensors[str(node.target)]
        builder.copies[node] = graph.create_node("get_attr", f"model.{node.target}", name=node.name)
    emitter.add_phases(program.ops)
    return builder.finish(graph.call_function(build, (emitter.results(),)))


def bypassed_results(program: Program, target: Target, batching: Batching) -> dict[int, list[int]]:
    """For each result, by position: the results that it is computed from, and that the caller gets only a copy of."""
    leaves: Any = program.output.args[0]
    positions = {leaf: index for index, leaf in enumerate(leaves) if isinstance(leaf, Node) and leaf in target.places}

    def is_copied(node: Node) -> bool:
        users = [user for user in node.users if user in target.places]
        if node in batching.divisions and any(batching.phase(user) == batching.phase(node) for user in users):
            return True
        holders = users if node in batching.divisions else [node]
        return target.output_device is not None and any(
            target.places[each].device.location != target.output_device for each in holders
        )

    copied = set(filter(is_copied, positions))
    behind: dict[Node, set[Node]] = {}
    for node in program.ops if copied else ():
        if any(each.requires_grad for each in infos(node)):
            operands = [operand for operand in node.all_input_nodes if operand in behind]
            behind[node] = copied.intersection(operands).union(*(behind[operand] for operand in operands))
    return {index: [positions[each] for each in behind[node]] for node, index in positions.items() if behind.get(node)}


def sources_of(program: Program) -> list[Node]:
    return [*program.inputs, *program.graph.find_nodes(op="get_attr")]


class Emitter:
    """Builds the outermost graph, which knows where each tensor is and sends it once to each device that needs it."""

    def __init__(self, program: Program, target: Target, batching: Batching, graph: Graph, context: Node) -> None:
        self.builder = Builder(
            graph, context, target.places, {}, lambda node, place: self.at(node, place.device.location)
        )
        self._program, self._target, self._batching = program, target, batching
        self.locations = {node: place.device.location for node, place in target.places.items()}
        self.locations |= dict(zip(program.inputs, target.input_devices, strict=True))
        self.locations |= {
            node: program.tensors[str(node.target)].device for node in program.graph.find_nodes(op="get_attr")
        }
        self._sent: dict[tuple[Node, torch.device], Node] = {}

    def add_placeholders(self, nodes: Sequence[Node]) -> None:
        self.builder.copies.update({node: self.builder.graph.placeholder(f"in_{node.name}") for node in nodes})

    def add_phases(self, nodes: Sequence[Node]) -> None:
        phase, places = self._batching.phase, self._target.places
        for number, run in groupby(sorted(nodes, key=lambda node: (phase(node), places[node].rank)), phase):
            if number % 2 == 0:
                for remote, part in groupby(run, lambda node: places[node].device.remote):
                    (self.builder.add_remote if remote else self.builder.add)(list(part))
            else:
                results, arguments = self.add_pipeline(f"pipeline_{number}", list(run))
                self.builder.unpack(self.builder.graph.call_module(f"pipeline_{number}", arguments), results)

    def add_pipeline(self, name: str, nodes: Sequence[Node]) -> tuple[list[Node], tuple[Any, ...]]:
        """Make ``nodes`` an attribute called ``name``. Return which of them it gives back, and what to call it with."""
        pipeline, feeds, results = build_pipeline(
            nodes, self._target.places, self._batching, self._target.stage_costs, self._gathered_on
        )
        self.builder.attributes[name] = pipeline
        # Micro-batches of an input travel one by one. What they all share is sent first, once.
        inputs = [
            self.builder.copies[node] if device is None else self.at(node, device.location) for node, device in feeds
        ]
        self.locations |= {node: self._gathered_on(node) for node in results}
        return results, (self.builder.context, *inputs)

    def at(self, node: Node, device: torch.device | None) -> Node:
        if device is None or self.locations[node] == device or "tensor" not in node.meta:
            return self.builder.copies[node]
        if (node, device) not in self._sent:
            self._sent[node, device] = self.builder.graph.call_function(transfer, (self.builder.copies[node], device))
        return self._sent[node, device]

    def results(self) -> tuple[Any, ...]:
        leaves: Any = self._program.output.args[0]
        return tuple(
            self.at(leaf, self._wanted_on(leaf)) if isinstance(leaf, Node) else self.builder.size(leaf)
            for leaf in leaves
        )

    def _wanted_on(self, result: Node) -> torch.device:
        """The user's Python gets no result that is on another machine."""
        device = self._target.output_device or self.locations[result]
        return CPU if device.type == "cpu" else device

    def _gathered_on(self, node: Node) -> torch.device:
        """Where the micro-batches of a pipeline's result are put together: at its first user."""
        places, phase = self._target.places, self._batching.phase
        users = [user for user in node.users if user in places and phase(user) != phase(node)]
        return places[users[0]].device.location if users else self._wanted_on(node)
