"""Lowers one pipelined phase: a graph for each stage, and the numbered values that pass between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import networkx as nx
import torch
from torch.fx import Node

from cost_models.schedule import StageCost, Transfer
from fxsplit.capture.program import base_of, has_gradient, info, writes
from fxsplit.devices import Device
from fxsplit.lower.builder import boundary, may_draw
from fxsplit.lower.partition import Place
from fxsplit.lower.stage import GraphRunner, by_name, lower_stage, pieces
from fxsplit.lower.verify import verify_wiring
from fxsplit.passes.experts import is_grouped_product
from fxsplit.passes.placements import Division, Share
from fxsplit.passes.weight_work import trained_weight
from fxsplit.runtime.pipeline import Pipeline
from fxsplit.runtime.wiring import Result, WiredStage, Wiring

#: A node as a stage wants it: as a share, whole on the stage's device or, for a group, whole wherever it is.
Wanted = tuple[Node, Share | torch.device | None]
#: The share of a value that is made by the only micro-batch, which has all of it.
_ONLY = Share(0)


def lower_pipeline(
    nodes: Sequence[Node],
    places: Mapping[Node, Place],
    divisions: Mapping[Node, Division],
    planned: Sequence[StageCost],
    joined_on: Callable[[Node], torch.device],
    casts: Collection[Node] = (),
    *,
    seeds_each_op: bool = False,
) -> tuple[Pipeline, list[Wanted]]:
    """The pipeline for ``nodes``, which are in order of their stages, and its inputs.

    Args:
        planned: The costs of the plan's stages.
        joined_on: Says where a result's micro-batches are joined.
        casts: The casts of weights that are left to the pipeline. It takes their operands in their place.
        seeds_each_op: Makes every random op draw from the call's seed.
    """
    results = boundary(nodes)[1]
    by_stage = (list(run) for _, run in groupby(nodes, lambda node: places[node].stage))
    runs = [piece for run in by_stage for piece in pieces(run, places)]
    devices = [places[run[0]].devices[0] for run in runs]
    watched, threaded = _watched_layers(nodes, places, divisions), _threaded(nodes, places)
    # Stages with threads of their own reach a generator in no fixed order, so they draw from seeds.
    seeded = set(devices) if seeds_each_op else threaded
    graphs = [
        lower_stage(run, places, divisions, draw_key=by_name if device in seeded else None, watched=watched)
        for run, device in zip(runs, devices, strict=True)
    ]
    made = {node: (node, graph.shares.get(node, _ONLY)) for graph in graphs for node in graph.outputs}
    locations = [None if places[run[0]].sharding else places[run[0]].device.location for run in runs]
    wanted: list[list[Wanted]] = [
        [made.get(node) or (node, graph.shares.get(node, location)) for node in graph.inputs]
        for graph, location in zip(graphs, locations, strict=True)
    ]
    inputs = list(dict.fromkeys(value for values in wanted for value in values if value[0] not in made))
    number = {value: index for index, value in enumerate([*inputs, *made.values()])}
    stages = tuple(
        WiredStage(
            device=device,
            run=device.backend.runner(graph, places) if isinstance(device.backend, GraphRunner) else graph.run,
            ops=graph.nodes,
            inputs=tuple(number[value] for value in values),
            outputs=tuple(number[made[node]] for node in graph.outputs),
            carried=len(graph.carried),
        )
        for graph, device, values in zip(graphs, devices, wanted, strict=True)
    )
    nearest = _nearest_results(flow := _gradient_flow(nodes), results)
    components = {node: index for index, each in enumerate(nx.weakly_connected_components(flow)) for node in each}
    drawing = (places[node].devices for node in nodes if may_draw(node))
    written = {node for graph in graphs for node in graph.inputs[: graph.buffer_count]}
    wiring = Wiring(
        stages=stages,
        inputs=tuple(how if isinstance(how, Share) else None for _, how in inputs),
        results=tuple(
            Result(
                number[made[node]],
                node,
                made[node][1],
                joined_on(node),
                components.get(node, -1),
                nearest.get(node, ()),
            )
            for node in results
        ),
        costs=_costs(stages, [places[run[0]].stage for run in runs], planned),
        dependents=_dependents(flow, results, [node for node, _ in inputs]),
        generators=frozenset(device.location for group in drawing if group[0] not in seeded for device in group),
        members=frozenset(device.location for run in runs for device in places[run[0]].devices),
        written=frozenset(number[value] for value in inputs if value[0] in written),
        takes_seed=any(graph.takes_seed for graph in graphs),
        casts={number[node, how]: info(node).dtype for node, how in inputs if node in casts},
        watched=frozenset(
            number[each, places[at].device.location] for at, weights in watched.items() for each in weights
        ),
        threaded=threaded,
        compiles_on_threads=bool(threaded) and any(places[node].compiled for node in nodes),
    )
    verify_wiring(wiring)
    return Pipeline(wiring), [(node.all_input_nodes[0] if node in casts else node, how) for node, how in inputs]


def _watched_layers(
    nodes: Sequence[Node], places: Mapping[Node, Place], divisions: Mapping[Node, Division]
) -> dict[Node, list[Node]]:
    """The layers whose weights' gradients the pipeline computes, with those weights and their biases."""
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        place, weight = places[node], trained_weight(node, divisions)
        is_plain = place.region is None and not (place.compiled or place.sharding)
        if weight and is_plain and place.device.backend.runs_python:
            whole = (each for each in node.all_input_nodes if each not in divisions[node].operands)
            # Two CPU workers could add to one gradient at the same moment.
            own = [
                each for each in whole if all(places[at].device == place.device for at in each.users if at in divisions)
            ]
            found |= {node: own} if weight in own else {}
    return found


def _threaded(nodes: Sequence[Node], places: Mapping[Node, Place]) -> frozenset[Device]:
    """The devices that need a thread: CPU workers, and cards whose grouped products make the host wait for them."""
    devices = {places[node].device for node in nodes if not places[node].sharding}
    waited_for = {places[node].device for node in nodes if is_grouped_product(node) and len(devices) > 1}
    return frozenset(each for each in devices if each.threads or (each.is_accelerator and each in waited_for))


def _gradient_flow(nodes: Sequence[Node]) -> nx.DiGraph[Node]:
    """Has an edge from each node that has a gradient to those that pass one on to it. Its ops are in running order."""
    flow: nx.DiGraph[Node] = nx.DiGraph()
    writers: dict[Node, Node] = {}
    for node in filter(has_gradient, nodes):
        operands = node.all_input_nodes
        written = (writers[base] for base in map(base_of, operands if writers else ()) if base in writers)
        flow.add_node(node)
        flow.add_edges_from((operand, node) for operand in (*filter(has_gradient, operands), *written))
        writers |= dict.fromkeys(map(base_of, writes(node)), node)
    return flow


def _nearest_results(flow: nx.DiGraph[Node], results: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
    """For each node, the indices of the results that its gradient flows to without passing another."""
    indices = {node: index for index, node in enumerate(results)}
    nearest: dict[Node, tuple[int, ...]] = {}
    for node, operands in flow.pred.items():
        found = ([indices[each]] if each in indices else nearest.get(each, ()) for each in operands)
        nearest[node] = tuple(sorted(set().union(*found)))
    return nearest


def _dependents(flow: nx.DiGraph[Node], results: Sequence[Node], inputs: Sequence[Node]) -> dict[int, frozenset[int]]:
    """For each input that can get a gradient, by index, the indices of the results that give it one."""
    reaching = {node: frozenset([index]) for index, node in enumerate(results)}
    for node in reversed(list(flow)):
        for operand in flow.pred[node] if node in reaching else ():
            reaching[operand] = reaching[node].union(reaching.get(operand, ()))
    return {index: reaching[node] for index, node in enumerate(inputs) if node in reaching}


def _costs(stages: Sequence[WiredStage], indices: Sequence[int], planned: Sequence[StageCost]) -> tuple[StageCost, ...]:
    """The plan's times, with the dependencies that this graph really has. ``indices`` are the stages' in the plan."""
    maker = {value: index for index, stage in enumerate(stages) for value in stage.outputs}
    costs = []
    for stage, index in zip(stages, indices, strict=True):
        cost = planned[index % len(planned)]
        known = {transfer.source: transfer for transfer in cost.receives}
        sources = sorted({maker[value] for value in stage.inputs if value in maker})
        receives = (known.get(indices[source], Transfer(source))._replace(source=source) for source in sources)
        costs.append(replace(cost, receives=tuple(receives)))
    return tuple(costs)
