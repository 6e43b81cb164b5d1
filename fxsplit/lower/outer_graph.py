"""Lowers a whole program to one graph: ops on their devices, transfers between them, and a node for each pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from cost_models.schedule import StageCost
from fxsplit.capture.program import Program, info, infos
from fxsplit.capture.sizes import evaluate, source_of
from fxsplit.devices import CPU, Device
from fxsplit.lower.builder import Builder, boundary
from fxsplit.lower.partition import Place
from fxsplit.lower.phase import lower_pipeline
from fxsplit.lower.stage import add_ops, by_name, lower_stage
from fxsplit.passes.batching import Batching
from fxsplit.passes.weight_work import is_weight_cast
from fxsplit.runtime.cpu_results import keep_on_cpu
from fxsplit.runtime.draws import new_seed
from fxsplit.runtime.masks import cut_where_causal
from fxsplit.runtime.pipeline import Pipeline, interleave
from fxsplit.runtime.transfers import transfer


@dataclass(frozen=True)
class Target:
    """Where a program is to run.

    Attributes:
        input_devices: Where the inputs arrive.
        output_device: Where results are wanted; None leaves each where it was computed.
        stage_costs: The plan's, which decide the order of a pipeline's actions.
    """

    places: Mapping[Node, Place]
    input_devices: Sequence[torch.device]
    output_device: torch.device | None
    stage_costs: Sequence[StageCost] = ()

    @cached_property
    def is_compiled(self) -> bool:
        return any(place.compiled for place in self.places.values())

    def uncompiled(self) -> Target:
        return replace(self, places={node: replace(place, compiled=None) for node, place in self.places.items()})


def lower(program: Program, target: Target, batching: Batching) -> GraphModule:
    """A module that takes a ``Batch``, the input tensors and those that the program reads, and returns its results."""
    builder = _ProgramBuilder(program, target, batching, _sources(program, target))
    builder.add_phases(program.ops)
    return builder.finish(builder.results())


def lower_interleaved(program: Program, target: Target, batching: Batching) -> GraphModule:
    """Like ``lower``, for a program that ``can_interleave``. The module runs backward too, and returns the loss."""
    before, pipelined, after = ([node for node in program.ops if batching.phase(node) == phase] for phase in range(3))
    head = _ProgramBuilder(program, target, batching, _sources(program, target))
    head.add_phases(before)
    pipeline, inputs = head.pipeline(pipelined)
    results = {result.node: result.device for result in pipeline.wiring.results}
    others = {node: head.locations[node] for node in boundary(after)[0] if node not in results}
    tail = _ProgramBuilder(program, target, batching, results | others)
    tail.add_phases(after)
    modules = head.module_node("pipeline", pipeline), head.module_node("tail", tail.finish(tail.results()))
    passed_on = [head.copies[node] for node in others]
    return head.finish(head.graph.call_function(interleave, (*modules, head.batch, inputs, passed_on)))


def bypassed_results(program: Program, target: Target, batching: Batching) -> dict[int, list[int]]:
    """For each result, by position: the results that it is computed from, and that the caller gets only a copy of."""
    leaves: Any = program.output.args[0]
    returned = {leaf for leaf in program.returned if isinstance(leaf, Node)}
    positions = {leaf: index for index, leaf in enumerate(leaves) if isinstance(leaf, Node) and leaf in target.places}

    def is_copied(node: Node) -> bool:
        users = [user for user in node.users if user in target.places]
        if node in batching.divisions and any(batching.phase(user) == batching.phase(node) for user in users):
            return True
        holders = users if node in batching.divisions else [node]
        wanted = CPU if info(node).is_on_cpu else target.output_device
        is_brought = wanted is not None and node in returned
        return is_brought and any(target.places[each].device.location != wanted for each in holders)

    copied = set(filter(is_copied, positions))
    behind: dict[Node, set[Node]] = {}
    for node in program.ops if copied else ():
        if any(each.requires_grad for each in infos(node)):
            operands = [operand for operand in node.all_input_nodes if operand in behind]
            behind[node] = copied.intersection(operands).union(*(behind[operand] for operand in operands))
    return {index: [positions[each] for each in behind[node]] for node, index in positions.items() if behind.get(node)}


def _sources(program: Program, target: Target) -> dict[Node, torch.device]:
    held = {node: program.tensors[str(node.target)].device for node in program.graph.find_nodes(op="get_attr")}
    return dict(zip(program.inputs, target.input_devices, strict=True)) | held


class _ProgramBuilder(Builder):
    """Knows where each tensor is, and sends it once to each device that needs it."""

    def __init__(
        self, program: Program, target: Target, batching: Batching, arguments: Mapping[Node, torch.device]
    ) -> None:
        super().__init__(target.places, {})
        self._program, self._target, self._batching = program, target, batching
        self.batch = self.graph.placeholder("batch")
        self.copies.update({node: self.graph.placeholder(f"in_{node.name}") for node in arguments})
        self.locations = {node: place.device.location for node, place in target.places.items()} | dict(arguments)
        self._sent: dict[tuple[Node, torch.device], Node] = {}
        casts = (node for node in program.ops if is_weight_cast(program, node, batching.divisions))
        self._casts = {node for node in casts if not target.places[next(iter(node.users))].device.remote}

    def operand(self, node: Node, location: torch.device) -> Node:
        if self.locations[node] == location or "tensor" not in node.meta:
            return self.copies[node]
        if (node, location) not in self._sent:
            self._sent[node, location] = self.graph.call_function(transfer, (self.copies[node], location))
        return self._sent[node, location]

    def new_size(self, formula: sympy.Basic) -> Node:
        sizes = self.graph.call_function(getattr, (self.batch, "sizes"))
        return self.graph.call_function(evaluate, (source_of(formula), sizes))

    def add_phases(self, nodes: Sequence[Node]) -> None:
        phase = self._batching.phase
        for number, run in groupby(sorted((node for node in nodes if node not in self._casts), key=phase), phase):
            if number % 2:
                pipelined = list(run)
                batch, (pipeline, inputs) = self._checked_batch(pipelined), self.pipeline(pipelined)
                call = self.graph.call_module(self.add_module(f"pipeline_{number}", pipeline), (batch, *inputs))
                self.unpack(call, [result.node for result in pipeline.wiring.results])
            else:
                for device, part in groupby(self._by_stage(list(run)), lambda node: self.places[node].device):
                    self._add_whole(list(part), device)

    def pipeline(self, nodes: Sequence[Node]) -> tuple[Pipeline, list[Node]]:
        """The pipeline for ``nodes``, and the tensors to call it with."""
        divisions, costs = self._batching.divisions, self._target.stage_costs
        pipeline, wanted = lower_pipeline(
            self._by_stage(nodes), self.places, divisions, costs, self._joined_on, self._casts
        )
        self.locations |= {result.node: result.device for result in pipeline.wiring.results}
        # Micro-batches of an input travel one by one. What they all share is sent first, once.
        return pipeline, [
            self.operand(node, how) if isinstance(how, torch.device) else self.copies[node] for node, how in wanted
        ]

    def results(self) -> tuple[Any, ...]:
        leaves: Any = self._program.output.args[0]
        returned = self._program.returned
        return (
            *(self._result(leaf) if isinstance(leaf, Node) else self.size(leaf) for leaf in returned),
            *(self.copies[leaf] if isinstance(leaf, Node) else self.size(leaf) for leaf in leaves[len(returned) :]),
        )

    def _result(self, node: Node) -> Node:
        result = self.operand(node, self._returned_on(node))
        return self.graph.call_function(keep_on_cpu, (result,)) if info(node).is_on_cpu else result

    def _checked_batch(self, nodes: Sequence[Node]) -> Node:
        """The batch for a pipeline of ``nodes``, whose tokens are cut only where its masks allow."""
        checks = [
            ([(self._here(at.node), at.hides, at.fill) for at in each.masks], each.dtype)
            for each in self._batching.checks(set(nodes))
        ]
        return self.graph.call_function(cut_where_causal, (self.batch, checks)) if checks else self.batch

    def _by_stage(self, nodes: Sequence[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: self.places[node].stage)

    def _add_whole(self, nodes: Sequence[Node], device: Device) -> None:
        """Add ops of the whole batch. Inline, each tensor arrives at its first use and is freed at its last."""
        if not device.remote:
            add_ops(self, nodes)
            return
        stage = lower_stage(nodes, self.places, {}, draw_key=by_name)
        name = self.add_module(f"stage_{nodes[0].name}", device.backend.runner(stage, self.places))
        tensors = [self.operand(node, device.location) for node in stage.inputs]
        seed = self.graph.call_function(new_seed) if stage.takes_seed else 0
        self.unpack(self.graph.call_module(name, (tensors, self.batch, 0, seed)), stage.outputs)

    def _here(self, node: Node) -> Node:
        """The node's tensor on a device of this machine."""
        location = self.locations[node]
        return self.operand(node, CPU if location.type == "cpu" else location)

    def _returned_on(self, result: Node) -> torch.device:
        """The user's Python gets no result that is on another machine."""
        device = self._target.output_device or self.locations[result]
        return CPU if device.type == "cpu" or info(result).is_on_cpu else device

    def _joined_on(self, node: Node) -> torch.device:
        """Where the micro-batches of a pipeline's result are joined: at its first user."""
        phase = self._batching.phase
        users = [user for user in node.users if user in self.places and phase(user) != phase(node)]
        if users:
            return self.places[users[0]].device.location
        return self._returned_on(node) if any(leaf is node for leaf in self._program.returned) else self.locations[node]
