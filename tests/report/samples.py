"""Plans made of round numbers, so that tests can work out the right answers by hand."""

from dataclasses import replace
from itertools import pairwise

from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit.plans import Plan, Weight
from fxsplit.solve import Cost, DeviceSpec, Host, Problem, SiteCosts, Solution, Stage, Streamable, Value

MIB = 1 << 20
PARTS = ("attention.query", "attention.output", "mlp.up", "mlp.down")


def chain(cuts=(8,), on=None, layers=4, slowdowns=(1, 1), microbatches=4, link_s=0.0, capacity=1000 * MIB, **fields):
    """Layers of four sites. On a device of slowdown 1, each takes 4 ms forward and 8 ms backward for the batch.

    A site holds 1 MiB each of weights and gradients, 2 of optimizer state and 3 of activations.
    The 1 MiB that it passes on takes ``link_s`` to copy.
    """
    memory = Memory(weights=MIB, gradients=MIB, optimizer=2 * MIB, activations=3 * MIB)
    recomputing = Memory(weights=MIB, gradients=MIB, optimizer=2 * MIB, activations=MIB)
    costs = tuple(
        Cost(0.004 * slow / microbatches, 0.008 * slow / microbatches, memory=memory, recomputing=recomputing)
        for slow in slowdowns
    )
    names = [f"encoder.layer.{layer}.{part}" for layer in range(layers) for part in PARTS]
    sites = tuple(SiteCosts(name, costs, 10**9, f"/home/me/net.py:{10 + at % 4}") for at, name in enumerate(names))
    values = tuple(Value(at, (at + 1,), MIB, label="float32[8, 32768]") for at in range(len(sites) - 1))
    devices = tuple(DeviceSpec(f"card:{at}", capacity, estimated=True) for at in range(len(slowdowns)))
    link = Link(0.0, MIB / link_s) if link_s else SHARED_MEMORY
    links = tuple(tuple(SHARED_MEMORY if a == b else link for b in devices) for a in devices)
    bounds = list(pairwise([0, *cuts, len(sites)]))
    on = on or [at % len(devices) for at in range(len(bounds))]
    stages = tuple(Stage(device, tuple(range(*bound))) for device, bound in zip(on, bounds, strict=True))
    alone_s = tuple(0.012 * slow * len(sites) if 7 * MIB * len(sites) <= capacity else None for slow in slowdowns)
    solution = Solution(Problem(sites, values, devices, links, microbatches), stages, gap=0.004, alone_s=alone_s)
    weights = {f"{names[u]}.weight": Weight((512, 512), devices[s.device].name) for s in stages for u in s.sites}
    fields = {"model": "Net", "batch_size": 8, "objective": "time"} | fields
    return Plan(inputs=("x: float32[8, 32768]",), weights=weights, solution=solution, **fields)


def with_problem(plan, **changes):
    return replace(plan, solution=replace(plan.solution, problem=replace(plan.solution.problem, **changes)))


def with_sites(plan, changes):
    sites = plan.solution.problem.sites
    return with_problem(plan, sites=tuple(replace(site, **changes.get(at, {})) for at, site in enumerate(sites)))


def streaming(plan, sites, load_s, host_bytes=1000 * MIB):
    """``plan`` for inference, with the weights of ``sites`` streamed through room for two. Each takes ``load_s``."""
    weights = Streamable(Memory(weights=MIB), host_bytes=MIB, stored_bytes=MIB)
    host = Host(host_bytes, (Link(0.0, MIB / load_s),) * len(plan.solution.problem.devices))
    plan = with_problem(
        with_sites(plan, {key: {"streamable": weights} for key in sites}), host=host, schedule="inference"
    )
    stages = tuple(
        replace(stage, streamed=own, buffer_bytes=2 * MIB * bool(own))
        for stage in plan.solution.stages
        for own in [tuple(site for site in stage.sites if site in sites)]
    )
    homes = {name: replace(each, streamed=at in sites) for at, (name, each) in enumerate(plan.weights.items())}
    return replace(plan, weights=homes, solution=replace(plan.solution, stages=stages))
