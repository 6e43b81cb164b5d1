"""The benchmark's stage cost, on a workload small enough to try every placement."""

import runpy
from itertools import product
from pathlib import Path

import networkx as nx
import pytest

PLACE = runpy.run_path(str(Path(__file__).parents[2] / "examples/benchmarks/placement.py"))["place"]
TIMES = [4.0, 1.0, 6.0, 3.0]
FORWARD_EDGES = [(0, 1), (0, 2), (1, 3), (2, 3)]
#: Node 4 + n is the backward of node n.
WORKLOAD = {
    "maxFPGAs": 2,
    "maxCPUs": 1,
    "maxSizePerFPGA": 4.0,
    "nodes": [
        {
            "id": node,
            "colorClass": node % 4,
            "isBackwardNode": node >= 4,
            "supportedOnFpga": True,
            "fpgaLatency": TIMES[node % 4],
            "cpuLatency": 5 * TIMES[node % 4],
            "size": 1.0,
        }
        for node in range(8)
    ],
    "edges": [
        {"sourceId": a, "destId": b, "cost": 0.25}
        for a, b in [*FORWARD_EDGES, (3, 7), *((4 + b, 4 + a) for a, b in FORWARD_EDGES)]
    ],
}


def busiest(placement):
    loads = {}
    for device in set(placement.values()):
        nodes = [node for node in WORKLOAD["nodes"] if placement[node["id"]] == device]
        if device == "cpu0":
            loads[device] = sum(node["cpuLatency"] for node in nodes)
            continue
        edges = [(edge["sourceId"], edge["destId"]) for edge in WORKLOAD["edges"]]
        moved = {a for a, b in edges if (placement[a] == device) != (placement[b] == device)}
        loads[device] = sum(node["fpgaLatency"] for node in nodes) + 0.25 * len(moved) + 1e9 * (len(nodes) > 4)
    return max(loads.values())


def is_one_stage_each(devices):
    crossing = [(devices[a], devices[b]) for a, b in FORWARD_EDGES if devices[a] != devices[b]]
    return nx.is_directed_acyclic_graph(nx.DiGraph(crossing))


def test_the_example_reaches_the_best_placement_of_one_stage_on_each_device():
    choices = filter(is_one_stage_each, product(["acc0", "acc1", "cpu0"], repeat=4))
    best = min(busiest({node: devices[node % 4] for node in range(8)}) for devices in choices)
    assert busiest(PLACE(WORKLOAD)) == pytest.approx(best)
