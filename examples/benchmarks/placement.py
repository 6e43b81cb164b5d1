"""Place a workload of Tarnawski et al. (NeurIPS 2020) with fxsplit's solver, and print the placement as JSON.

Usage: python placement.py WORKLOAD.json

The workloads are in github.com/msr-fiddle/dnn-partitioning. The search is the one behind objective="memory", with
the same settings. This file only states their stage cost: a device pays for its nodes, and an accelerator also for
each tensor that enters or leaves it. The busiest one counts.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from fxsplit.solve import Goal
from fxsplit.solve.balance import balance
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.graph import Flow, Graph, dag
from fxsplit.solve.ilp.busiest import Busiest
from fxsplit.solve.ilp.objective import Outlook
from fxsplit.solve.ilp.variables import Formulation

Workload = dict[str, Any]
MEMORY, LOAD = 0, 1


class BusiestWithinMemory(Busiest):
    """The row MEMORY is a limit, and only the row LOAD is minimised."""

    limits = 1

    def floor(self, cost: np.ndarray) -> np.ndarray:
        return cost[:, LOAD]

    def estimate(self, state: list[np.ndarray], outlook: Outlook) -> np.ndarray:
        rest = None if outlook.rest is None else outlook.rest[LOAD:]
        return super().estimate(state, outlook._replace(held=outlook.held[LOAD:], rest=rest))

    def formulate(self, ilp: Formulation) -> None:
        for device in ilp.devices:
            ilp.require(ilp.held(LOAD, device) * ilp.scale <= ilp.value)

    def bound(self, graph: Graph, stages: int) -> float:
        return super().bound(replace(graph, own=graph.own[:, LOAD:], largest=graph.largest[:, LOAD:]), stages)


def groups_of(workload: Workload) -> tuple[dict[int, int], nx.DiGraph]:
    """Join the nodes that must share a device. Returns each node's group, in topological order, and their edges."""
    nodes = {node["id"]: node for node in workload["nodes"]}
    colour = {name: node.get("colorClass", f"node {name}") for name, node in nodes.items()}
    forward_colours = {colour[name] for name, node in nodes.items() if not node["isBackwardNode"]}
    order = nx.DiGraph()
    order.add_nodes_from(colour.values())
    for edge in workload["edges"]:
        ends = edge["sourceId"], edge["destId"]
        source, target = (colour[end] for end in ends)
        if not any(nodes[end]["isBackwardNode"] for end in ends):
            order.add_edge(source, target)
        elif all(nodes[end]["isBackwardNode"] for end in ends) and not {source, target} <= forward_colours:
            order.add_edge(target, source)  # a backward node with no forward twin goes where the twin would
    acyclic = nx.condensation(order)
    number = {group: index for index, group in enumerate(nx.topological_sort(acyclic))}
    group_of = {name: number[acyclic.graph["mapping"][colour[name]]] for name in nodes}
    return group_of, dag(len(number), ((number[a], number[b]) for a, b in acyclic.edges))


def graph_of(workload: Workload, group_of: dict[int, int], edges: nx.DiGraph) -> Graph:
    is_accelerator = np.arange(workload["maxFPGAs"] + workload["maxCPUs"]) < workload["maxFPGAs"]
    own = np.zeros((len(edges), 2, len(is_accelerator)))
    allowed = np.ones((len(edges), len(is_accelerator)), bool)
    for node in workload["nodes"]:
        group = group_of[node["id"]]
        own[group, MEMORY] += is_accelerator * node["size"] / workload["maxSizePerFPGA"]
        own[group, LOAD] += np.where(is_accelerator, node["fpgaLatency"], node["cpuLatency"])
        allowed[group] &= ~is_accelerator | bool(node["supportedOnFpga"])

    users, cost = defaultdict(set), {}
    for edge in workload["edges"]:
        if group_of[edge["sourceId"]] != group_of[edge["destId"]]:
            users[edge["sourceId"]].add(group_of[edge["destId"]])
            cost[edge["sourceId"]] = edge["cost"]
    crossing = np.zeros((len(users), 2, len(is_accelerator)))
    crossing[:, LOAD] = np.outer([cost[source] for source in users], is_accelerator)
    return Graph(
        edges=edges,
        flows=[Flow(group_of[source], tuple(sorted(targets))) for source, targets in users.items()],
        ties=[],
        device_of=np.arange(len(is_accelerator)),
        kinds=np.where(is_accelerator, 0, workload["maxFPGAs"]).tolist(),
        allowed=allowed,
        own=own,
        largest=np.zeros_like(own),
        entering=crossing,
        leaving=crossing,
    )


def place(workload: Workload) -> dict[int, str]:
    group_of, edges = groups_of(workload)
    graph = graph_of(workload, group_of, edges)
    assignment, _ = balance(graph, BusiestWithinMemory(), Deadline(Goal.time_limit_s))
    if assignment is None:
        raise SystemExit("No placement keeps every accelerator within its memory.")
    names = [f"acc{index}" for index in range(workload["maxFPGAs"])]
    names += [f"cpu{index}" for index in range(workload["maxCPUs"])]
    return {node: names[assignment.places[assignment.stage_of[group]]] for node, group in group_of.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    arguments = parser.parse_args()
    print(json.dumps(place(json.loads(arguments.workload.read_bytes()))))
