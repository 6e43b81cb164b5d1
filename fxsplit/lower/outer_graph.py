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
from fxsplit.capture.program import Program, base_of, info, written_bases
from fxsplit.capture.sizes import evaluate, source_of
from fxsplit.devices import CPU, Device, backend_at
from fxsplit.lower.builder import Builder, boundary, snapshots_of
from fxsplit.lower.partition import Place
from fxsplit.lower.phase import lower_pipeline
from fxsplit.lower.stage import GraphRunner, add_ops, by_name, lower_stage, pieces
from fxsplit.passes.batching import Batching, returned_views
from fxsplit.passes.regions import added_buffers
from fxsplit.passes.weight_work import is_weight_cast
from fxsplit.runtime.cpu_results import keep_on_cpu
from fxsplit.runtime.draws import home_generator, new_seed
from fxsplit.runtime.masks import cut_where_causal
from fxsplit.runtime.pipeline import Pipeline, interleave
from fxsplit.runtime.returned import as_copy_of, results_to
from fxsplit.runtime.transfers import transfer


@dataclass(frozen=True)
class Target:
    """Where a program is to run.

    Attributes:
        input_devices: Where the inputs arrive.
        output_device: Where results are wanted; None leaves each where it was computed.
        stage_costs: The plan's, which decide the order of a pipeline's actions.
        seeds_each_op: Gives each random op a seed of its own. That is slower, but draws the same in any placement.
    """

    places: Mapping[Node, Place]
    input_devices: Sequence[torch.device]
    output_device: torch.device | None
    stage_costs: Sequence[StageCost] = ()
    seeds_each_op: bool = False

    @cached_property
    def home(self) -> torch.device:
        """The device whose generator decides all that a call draws."""
        return home_generator(self.output_device or next(iter(self.input_devices), None))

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
    pipeline.interleaves = True
    results = {result.node: result.device for result in pipeline.wiring.results}
    others = {node: head.locations[node] for node in boundary(after)[0] if node not in results}
    tail = _ProgramBuilder(program, target, batching, results | others)
    tail.add_phases(after)
    modules = head.module_node("pipeline", pipeline), head.module_node("tail", tail.finish(tail.results()))
    passed_on = [head.copies[node] for node in others]
    seed = head.seed() if pipeline.wiring.takes_seed else 0
    return head.finish(head.graph.call_function(interleave, (*modules, head.batch, seed, inputs, passed_on)))


def _sources(program: Program, target: Target) -> dict[Node, torch.device]:
    held = {node: program.tensors[str(node.target)].device for node in program.graph.find_nodes(op="get_attr")}
    return dict(zip(program.inputs, target.input_devices, strict=True)) | held


def _on_this_machine(location: torch.device) -> torch.device:
    """The CPU, for a location that stands for a device of another machine."""
    return CPU if location.type == "cpu" else location


class _ProgramBuilder(Builder):
    """Knows where each tensor is, and sends it once to each device that needs it."""

    def __init__(
        self, program: Program, target: Target, batching: Batching, arguments: Mapping[Node, torch.device]
    ) -> None:
        # A view that is returned is made where its base is, by a plain op.
        self._views = {node for node in returned_views(program) if target.places[node].device.backend.runs_python}
        plain = {node: replace(target.places[node], region=None, compiled=None) for node in self._views}
        super().__init__({**target.places, **plain}, {}, by_name if target.seeds_each_op else None)
        self._seed: Node | None = None
        self._program, self._target, self._batching = program, target, batching
        self.batch = self.graph.placeholder("batch")
        self.copies.update({node: self.graph.placeholder(f"in_{node.name}") for node in arguments})
        self.locations = {node: place.device.location for node, place in target.places.items()} | dict(arguments)
        self._written = written_bases(program.graph)
        self._sent: dict[tuple[Node, torch.device], Node] = {}
        casts = (node for node in program.ops if is_weight_cast(program, node, batching.divisions))
        self._casts = {node for node in casts if target.places[next(iter(node.users))].device.backend.runs_python}

    def operand(self, node: Node, location: torch.device) -> Node:
        if self.locations[node] == location or "tensor" not in node.meta:
            return self.copies[node]
        if (node, location) not in self._sent:
            self._sent[node, location] = self.graph.call_function(transfer, (self.copies[node], location))
        return self._sent[node, location]

    def new_size(self, formula: sympy.Basic) -> Node:
        sizes = self.graph.call_function(getattr, (self.batch, "sizes"))
        return self.graph.call_function(evaluate, (source_of(formula), sizes))

    def seed(self) -> Node:
        self._seed = self._seed or self.graph.call_function(new_seed, (self._target.home,))
        return self._seed

    def location(self, node: Node) -> torch.device:
        if node in self._views and backend_at(of_base := self.locations[base_of(node)]).runs_python:
            self.locations[node] = of_base
        return self.locations[node]

    def add_phases(self, nodes: Sequence[Node]) -> None:
        phase = self._batching.phase
        for number, run in groupby(sorted((node for node in nodes if node not in self._casts), key=phase), phase):
            if number % 2:
                pipelined = list(run)
                batch, (pipeline, inputs) = self._checked_batch(pipelined), self.pipeline(pipelined)
                name = self.add_module(f"pipeline_{number}", pipeline)
                call = self.graph.call_module(name, (batch, self.seed() if pipeline.wiring.takes_seed else 0, *inputs))
                self.unpack(call, [result.node for result in pipeline.wiring.results])
            else:
                for device, part in groupby(self._by_stage(list(run)), lambda node: self.places[node].device):
                    self._add_whole(list(part), device)

    def pipeline(self, nodes: Sequence[Node]) -> tuple[Pipeline, list[Node]]:
        """The pipeline for ``nodes``, and the tensors to call it with."""
        divisions, costs = self._batching.divisions, self._target.stage_costs
        pipeline, wanted = lower_pipeline(
            self._by_stage(nodes),
            self.places,
            divisions,
            costs,
            self._joined_on,
            self._casts,
            seeds_each_op=self._target.seeds_each_op,
        )
        self.locations |= {result.node: result.device for result in pipeline.wiring.results}
        snapshots = snapshots_of(nodes, self.places) | added_buffers(self._program, nodes)
        # Micro-batches of an input travel one by one. What they all share is sent first, once.
        locations = (how if isinstance(how, torch.device) else self.locations[node] for node, how in wanted)
        return pipeline, [
            self.kept_operand(node, at, snapshots) for (node, _), at in zip(wanted, locations, strict=True)
        ]

    def results(self) -> tuple[Any, ...]:
        """The graph's outputs: first the caller's results, on the caller's device, and then those that stay."""
        leaves: Any = self._program.output.args[0]
        returned = self._program.returned
        targets = {leaf: self._returned_on(leaf) for leaf in returned if isinstance(leaf, Node)}
        device = self._target.output_device and _on_this_machine(self._target.output_device)
        bound = [leaf for leaf, target in targets.items() if target == device]
        are_related = len(bound) > 1 and (self._program.training or len(set(map(base_of, bound))) < len(bound))
        if are_related and any(self.locations[leaf] != device for leaf in bound):
            self.unpack(self.graph.call_function(results_to, (device, [self.copies[leaf] for leaf in bound])), bound)
            self.locations |= {leaf: targets[leaf] for leaf in bound}
        return (
            *(self._result(leaf) if isinstance(leaf, Node) else self.size(leaf) for leaf in returned),
            *(self.copies[leaf] if isinstance(leaf, Node) else self.size(leaf) for leaf in leaves[len(returned) :]),
        )

    def _result(self, node: Node) -> Node:
        result, base = self.operand(node, self._returned_on(node)), base_of(node)
        if base.op == "get_attr" and self.locations[base] != self._returned_on(node):
            result = self.graph.call_function(as_copy_of, (self.copies[base], result))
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
        """Add ops of the whole batch. Inlined, each tensor is sent at its first use and freed at its last."""
        if not isinstance(device.backend, GraphRunner):
            add_ops(self, nodes)
            return
        for piece in pieces(nodes, self.places):
            stage = lower_stage(piece, self.places, {}, draw_key=by_name)
            name = self.add_module(f"stage_{piece[0].name}", device.backend.runner(stage, self.places))
            tensors = [self.operand(node, device.location) for node in stage.inputs]
            seed = self.seed() if stage.takes_seed else 0
            self.unpack(self.graph.call_module(name, (tensors, self.batch, 0, seed)), stage.outputs)

    def _here(self, node: Node) -> Node:
        """The node's tensor on a device of this machine."""
        return self.operand(node, _on_this_machine(self.locations[node]))

    def _returned_on(self, result: Node) -> torch.device:
        """A buffer that the model updates is returned itself, because the caller may write to it too."""
        if info(result).is_on_cpu:
            return CPU
        base = base_of(result)
        is_state = base.op == "get_attr" and base in self._written and backend_at(self.locations[result]).runs_python
        return _on_this_machine((not is_state and self._target.output_device) or self.locations[result])

    def _joined_on(self, node: Node) -> torch.device:
        """Where the micro-batches of a pipeline's result are joined: at its first user."""
        phase = self._batching.phase
        users = [user for user in node.users if user in self.places and phase(user) != phase(node)]
        if users:
            return self.places[users[0]].device.location
        return self._returned_on(node) if any(leaf is node for leaf in self._program.returned) else self.locations[node]
