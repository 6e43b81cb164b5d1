"""How the planner's time, memory and gap grow with the graph, on 16 unequal devices.

Usage: python solver_scale.py [NODES ...]

The graph is a stack of residual blocks with parallel branches and random costs. Half of its ops are bound by
arithmetic and half by memory traffic, and the devices differ in both, so no device is a multiple of another.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import resource
import time

from cost_models.compute import Kernel, Roofline
from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit.solve import Cost, DeviceSpec, Goal, Problem, SiteCosts, Value, evaluate, solve

DEVICES, MICROBATCHES, MIB = 16, 128, 1 << 20
#: For each op of a block, how far back its inputs are.
BLOCK = [(1,), (1,), (2,), (3,), (1, 2, 3), (1, 6), (1,), (1,), (2,), (1, 2, 4)]


def problem_of(nodes: int) -> Problem:
    """One model's worth of work and memory, divided into ``nodes`` ops."""
    rng, part = random.Random(0), 1000 / nodes
    rooflines = [Roofline(rng.uniform(20e12, 80e12), rng.uniform(0.4e12, 1.6e12), 0.0) for _ in range(DEVICES)]
    sites, users = [], [[] for _ in range(nodes)]
    for index in range(nodes):
        size = part * rng.uniform(0.5, 1.5)
        kernel = Kernel(int(size * 20e9 * (index % 2)), int(size * 100 * MIB), "bfloat16")
        weights = int(size * 16 * MIB * (index % 2))
        memory = Memory(weights, weights, 2 * weights, weights, activations=int(size * 64 * MIB))
        times_s = (roofline.time_s([kernel]) for roofline in rooflines)
        sites.append(SiteCosts(f"op{index}", tuple(Cost(each, 2 * each, 0.0, 0.0, memory, memory) for each in times_s)))
        for back in BLOCK[index % len(BLOCK)]:
            if back <= index:
                users[index - back].append(index)
    link = Link(latency_s=1e-5, bytes_per_s=25e9)
    return Problem(
        sites=tuple(sites),
        values=tuple(Value(index, tuple(each), 512 * MIB) for index, each in enumerate(users) if each),
        devices=tuple(DeviceSpec(f"gpu:{index}", rng.choice([24, 40, 80]) << 30) for index in range(DEVICES)),
        links=tuple(tuple(SHARED_MEMORY if a == b else link for b in range(DEVICES)) for a in range(DEVICES)),
        microbatches=MICROBATCHES,
    )


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report(nodes: int) -> None:
    problem = problem_of(nodes)
    before_mib, began_s = peak_mib(), time.perf_counter()
    solution = solve([problem], Goal())
    time_s, added_mib = time.perf_counter() - began_s, peak_mib() - before_mib
    step_s = evaluate(problem, solution.stages).step_time_s
    print(f"{nodes:7} {time_s:8.1f} {added_mib:10.0f} {solution.gap:7.2%} {len(solution.stages):7} {step_s:7.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nodes", type=int, nargs="*", default=[1000, 2000, 5000, 10000])
    print("  nodes  solve s  added MiB     gap  stages  step s", flush=True)
    for count in parser.parse_args().nodes:
        # A process of its own gives each size its own peak memory.
        process = multiprocessing.Process(target=report, args=(count,))
        process.start()
        process.join()
