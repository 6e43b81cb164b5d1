"""Small random problems, and every way to cut them."""

from dataclasses import replace
from itertools import product

import numpy as np
from hypothesis import strategies as st

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit.solve import Cost, DeviceSpec, Host, Problem, SiteCosts, Streamable, Value
from fxsplit.solve.graph import Assignment

MIB = 1 << 20
milliseconds = st.integers(0, 20).map(lambda count: count / 1e3)
mebibytes = st.integers(0, 8).map(lambda count: count * MIB)


@st.composite
def sites(draw, index, devices):
    memory = Memory(draw(mebibytes), update=draw(mebibytes), activations=draw(mebibytes), transient=draw(mebibytes))
    recomputing = Memory(memory.weights, update=memory.update, transient=memory.transient)
    serial_s, host_s = (draw(st.sampled_from([0.0, 0.0, 0.0, 0.002])) for _ in range(2))
    costs = [
        Cost(draw(milliseconds), draw(milliseconds), serial_s, host_s, memory, recomputing) for _ in range(devices)
    ]
    if draw(st.integers(0, 4)) == 4:
        costs[draw(st.integers(1, devices - 1))] = None  # device 0 stays open, so pins never contradict ties
    return SiteCosts(f"site{index}", tuple(costs))


@st.composite
def problems(draw, most_sites=6, most_devices=3, capacities=(16, 32, 1024)):
    count, devices = draw(st.integers(2, most_sites)), draw(st.integers(2, most_devices))
    values = [Value(None, (0,), draw(mebibytes), differentiable=False)]
    for producer in range(count - 1):
        consumers = draw(st.sets(st.integers(producer + 1, min(producer + 3, count - 1)), max_size=2))
        split = draw(st.integers(0, 5)) < 5
        values.append(Value(producer, tuple(sorted(consumers)), draw(mebibytes), split, draw(st.booleans())))
    values.append(Value(count - 1, (), draw(mebibytes), returned=True))
    links = st.builds(Link, st.sampled_from([0.0, 1e-3]), st.sampled_from([1e8, 1e9, 1e11]))
    pairs = st.sets(st.integers(0, count - 1), min_size=2, max_size=2).map(sorted).map(tuple)
    return Problem(
        sites=tuple(draw(sites(index, devices)) for index in range(count)),
        values=tuple(values),
        devices=tuple(DeviceSpec(f"gpu:{d}", draw(st.sampled_from(capacities)) * MIB) for d in range(devices)),
        links=tuple(tuple(SHARED_MEMORY if a == b else draw(links) for b in range(devices)) for a in range(devices)),
        microbatches=draw(st.sampled_from([1, 2, 4, 16])),
        schedule=draw(st.sampled_from(["inference", "flush", "1f1b"])),
        ties=tuple(draw(st.lists(pairs, max_size=2))),
        home=draw(st.sampled_from([None, 0, 1])),
        task_s=draw(st.sampled_from([0.0, 1e-4])),
        transfer_s=draw(st.sampled_from([0.0, 1e-4])),
    )


def with_host(problem, bytes_per_s, capacity_bytes=1 << 40):
    """Every weight may be streamed to every device."""

    def offered(site):
        memory = site.costs[0].memory
        freed = Memory(memory.weights, optimizer=memory.optimizer, update=memory.update)
        weights = Streamable(freed, freed.lasting_bytes, backward_loads=int(problem.training))
        return replace(site, streamable=weights if memory.weights else None)

    host = Host(capacity_bytes, (Link(0.0, bytes_per_s),) * len(problem.devices))
    return replace(problem, sites=tuple(map(offered, problem.sites)), host=host)


def every_assignment(graph, stages):
    """Each valid assignment of exactly this many stages in which neighbours have different places."""
    orders = [p for p in product(range(len(graph.device_of)), repeat=stages) if np.diff(p).all()]
    for stage_of in product(range(stages), repeat=len(graph)):
        if len(set(stage_of)) < stages or any(stage_of[a] > stage_of[b] for a, b in graph.edges.edges):
            continue
        for places in orders:
            place_of = [places[stage] for stage in stage_of]
            apart = any(len({graph.device_of[place_of[node]] for node in tie}) > 1 for tie in graph.ties)
            if not apart and all(graph.allowed[node, place] for node, place in enumerate(place_of)):
                yield Assignment(places, np.array(stage_of))
