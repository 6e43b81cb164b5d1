"""Turns one pipelined phase into stages: a GraphModule each, and the values that pass between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import networkx as nx
import sympy
import torch
from torch.fx import Node

from cost_models.schedule import StageCost, Transfer
from fxsplit.capture.program import Size, TensorInfo, info, infos
from fxsplit.capture.sizes import source_of
from fxsplit.devices import Device
from fxsplit.lower.builder import boundary, start_function
from fxsplit.lower.partition import Place
from fxsplit.passes.batching import Batching
from fxsplit.passes.samples import Layout
from fxsplit.remote.stage import RemoteStage
from fxsplit.runtime.pipeline import Pipeline
from fxsplit.runtime.wiring import Axis, Result, Stage, Wiring

#: A value is a node as one stage wants it: divided by a layout, or whole on a device.
_Value = tuple[Node, Layout | Device]


def build_pipeline(
    nodes: Sequence[Node],
    places: Mapping[Node, Place],
    batching: Batching,
    planned: Sequence[StageCost],
    gathered_on: Callable[[Node], torch.device],
) -> tuple[Pipeline, list[tuple[Node, Device | None]], list[Node]]:
    """The pipeline; its inputs, each with the device that needs it whole, if one does; and its results."""
    runs = {rank: list(run) for rank, run in groupby(nodes, lambda node: places[node].rank)}
    wanted = {rank: _inputs(run, places, batching) for rank, run in runs.items()}
    inside = set(nodes)
    feeds = list(dict.fromkeys(value for values in wanted.values() for value in values if value[0] not in inside))
    made = [(node, batching.divisions[node].result) for run in runs.values() for node in boundary(run)[1]]
    number: dict[_Value, int] = {value: index for index, value in enumerate([*feeds, *made])}

    stages = []
    for rank, run in runs.items():
        device, outputs = places[run[0]].device, boundary(run)[1]
        stages.append(
            Stage(
                device=device,
                graph=_graph(run, wanted[rank], outputs, places, batching),
                inputs=tuple(number[value] for value in wanted[rank]),
                outputs=tuple(number[node, batching.divisions[node].result] for node in outputs),
            )
        )
    results, towers = boundary(nodes)[1], _towers(nodes)
    wiring = Wiring(
        stages=tuple(stages),
        feeds=tuple(_axis(how) if isinstance(how, Layout) else None for _, how in feeds),
        results=tuple(_result(node, number, batching, gathered_on(node), towers.get(node, -1)) for node in results),
        costs=_costs(stages, list(runs), planned),
    )
    return Pipeline(wiring), [(node, how if isinstance(how, Device) else None) for node, how in feeds], results


def _wanted_as(operand: Node, user: Node, places: Mapping[Node, Place], batching: Batching) -> _Value:
    return operand, batching.divisions[user].operands.get(operand) or places[user].device


def _inputs(run: Sequence[Node], places: Mapping[Node, Place], batching: Batching) -> list[_Value]:
    inside = set(run)
    uses = ((operand, node) for node in run for operand in node.all_input_nodes if operand not in inside)
    return list(dict.fromkeys(_wanted_as(operand, node, places, batching) for operand, node in uses))


def _graph(
    run: Sequence[Node],
    inputs: Sequence[_Value],
    outputs: Sequence[Node],
    places: Mapping[Node, Place],
    batching: Batching,
) -> torch.nn.Module:
    builder = start_function(
        [node for node, _ in inputs], places, batching.divisions, replayable=bool(places[run[0]].device.threads)
    )
    builder.add(run)
    graph = builder.finish(tuple(builder.copies[node] for node in outputs))
    if places[run[0]].device.remote:
        return RemoteStage(graph, run, [node for node, _ in inputs], outputs, places, batching.divisions)
    return graph


def _source(size: Size) -> str:
    return source_of(sympy.sympify(size))


def _axis(layout: Layout) -> Axis:
    return Axis(layout.dim, _source(layout.outer))


def _towers(nodes: Sequence[Node]) -> dict[Node, int]:
    differentiable = {node for node in nodes if any(each.requires_grad for each in infos(node))}
    graph = nx.Graph(
        (operand, node)
        for node in differentiable
        for operand in (node, *node.all_input_nodes)
        if operand in differentiable
    )
    return {node: index for index, tower in enumerate(nx.connected_components(graph)) for node in tower}


def _result(node: Node, number: Mapping[_Value, int], batching: Batching, device: torch.device, tower: int) -> Result:
    layout, tensor = batching.divisions[node].result, info(node)
    shape = tuple(map(_source, tensor.shape))
    return Result(
        number[node, layout], _axis(layout), device, shape, _order(tensor), tensor.dtype, tensor.requires_grad, tower
    )


def _order(tensor: TensorInfo) -> tuple[int, ...]:
    """Dimensions from the outermost in memory. Those that take up none, being expanded or of size 1, stay in place."""
    stored = [dim for dim, size in enumerate(tensor.example) if size > 1 and tensor.stride[dim]]
    moved = dict(zip(stored, sorted(stored, key=lambda dim: -tensor.stride[dim]), strict=True))
    return tuple(moved.get(dim, dim) for dim in range(len(tensor.example)))


def _costs(stages: Sequence[Stage], ranks: Sequence[int], planned: Sequence[StageCost]) -> tuple[StageCost, ...]:
    """The plan's times, with the dependencies that this graph really has."""
    producer = {value: index for index, stage in enumerate(stages) for value in stage.outputs}
    costs = []
    for stage, rank in zip(stages, ranks, strict=True):
        cost = planned[rank % len(planned)]
        known = {transfer.source: transfer for transfer in cost.receives}
        sources = sorted({producer[value] for value in stage.inputs if value in producer})
        receives = (known.get(ranks[source], Transfer(source))._replace(source=source) for source in sources)
        costs.append(replace(cost, receives=tuple(receives)))
    return tuple(costs)
