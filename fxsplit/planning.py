"""The planning passes, in order: from a captured program to a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.fx import Node

from fxsplit import solve
from fxsplit.capture.program import Call, Program, describe, info, infos, origin
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError, warn
from fxsplit.lower.partition import planned_stages
from fxsplit.measure.links import probe_links
from fxsplit.measure.problems import Cluster, Step, formulate
from fxsplit.measure.profile import measure
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching
from fxsplit.passes.simplify import simplified
from fxsplit.passes.sites import Site, find_sites
from fxsplit.paths import is_within, nearest
from fxsplit.plans import Plan, Weight

#: The share of a device's free memory left for fragmentation.
RESERVE = 0.05
_MAX_AUTOMATIC_MICROBATCHES = 32


@dataclass(frozen=True)
class Situation:
    """What planning needs to know besides the program and the options.

    Attributes:
        home: Where the inputs are.
        resident_bytes: What the model itself already holds on each device, and would give back.
        optimized_input_bytes: The size of inputs that are parameters, such as an image being painted.
        one_f_one_b: Whether the step interleaves forward and backward.
        cache_growth: How many times longer than now a generated sequence may get.
    """

    home: torch.device | None = None
    resident_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    optimized_input_bytes: int = 0
    one_f_one_b: bool = False
    cache_growth: float = 1.0


def plan_for(
    model: nn.Module, program: Program, options: Options, situation: Situation, keep: Plan | None = None
) -> Plan:
    """With ``keep``, its cuts stay, and only the number of micro-batches and what is recomputed are chosen anew."""
    step = step_of(model, program, options, situation)
    counts = _counts(step.batching, options)
    profiles = measure(step.program, step.batching, options.devices, sorted({1, *counts}))
    problems = formulate(step, _cluster(options, situation), profiles, counts)
    by_hand = _stages_of(keep, step.sites) if keep else _stages_by_hand(step, options)
    # Only a graph can be told to recompute.
    recompute = options.recompute if program.training and not _reason(program, options) else False
    solution = solve.solve(problems, solve.Goal(options.objective, recompute, by_hand))
    if solution.timed_out:
        warn(f"fxsplit ran out of time planning; the plan is within {solution.gap:.1%} of the best.")
    return Plan(
        model=type(model).__name__,
        inputs=tuple(f"{node.target}: {info(node)}" for node in program.inputs),
        objective=options.objective,
        weights={
            name: Weight(tuple(tensor.shape), options.devices[stage.device].name)
            for stage in solution.stages
            for site in stage.sites
            for name, tensor in step.weights[site].items()
        },
        solution=solution,
        batch_size=step.batching.example,
        mixing=describe(step.batching.mixing) if step.batching.mixing and not program.doubts else None,
        eager=_reason(program, options),
    )


def _reason(program: Program, options: Options) -> str | None:
    if options.mode == "eager":
        return 'mode="eager" was asked for'
    return next((f"the model {doubt}" for doubt in program.doubts if not doubt.passing), None)


def step_of(model: nn.Module, program: Program, options: Options, situation: Situation) -> Step:
    program = program if _reason(program, options) else simplified(program)
    sites, weights = _with_all_weights(model, program, find_sites(program, options.keep_together))
    return Step(
        program=program,
        batching=find_batching(program, _outside_any_graph(program, options)),
        sites=sites,
        weights=weights,
        allowed=[_allowed(site, held, options) for site, held in zip(sites, weights, strict=True)],
        optimizer=options.optimizer,
        schedule="1f1b" if situation.one_f_one_b else "flush",
        cache_growth=situation.cache_growth,
    )


def _outside_any_graph(program: Program, options: Options) -> set[Node]:
    """Where the model runs eagerly, only the largest submodule call that raises no doubt is pipelined."""
    if not _reason(program, options):
        return set()
    doubted = {call for doubt in program.doubts for call in doubt.calls}
    sizes: dict[Call, int] = {}
    for node in program.ops if options.mode != "eager" and not program.error else ():
        if call := next((call for call in origin(node).calls if call not in doubted), None):
            sizes[call] = sizes.get(call, 0) + sum(each.size_bytes for each in infos(node))
    largest = max(sizes, key=sizes.__getitem__, default=None)
    return {node for node in program.ops if largest not in origin(node).calls}


def _with_all_weights(
    model: nn.Module, program: Program, sites: Sequence[Site]
) -> tuple[list[Site], list[dict[str, torch.Tensor]]]:
    """Give each weight to its first user. A layer that did not run gets a site after the one before it."""
    holder: dict[str, Site] = {}
    for site in reversed(sites):
        holder |= {
            str(each.target): site for node in site.nodes for each in node.all_input_nodes if each.op == "get_attr"
        }
    followers: dict[Site, dict[str, Site]] = {site: {} for site in sites}
    previous = sites[0]
    by_path = {site.path: site for site in reversed(sites)}
    for name, _ in model.named_parameters():
        owner = name.rpartition(".")[0] or name
        if name in holder:
            previous = holder[name]
        elif owner in by_path:
            holder[name] = by_path[owner]
        else:
            after = sites[-1] if program.error else previous
            holder[name] = by_path[owner] = followers[after][owner] = Site(owner, (), after.position)
    ordered = [each for site in sites for each in (site, *followers[site].values())]
    weights: dict[Site, dict[str, torch.Tensor]] = {site: {} for site in ordered}
    for name, tensor in named_tensors(model):
        weights[holder.get(name) or by_path[nearest(name, by_path)]][name] = tensor
    return ordered, list(weights.values())


def _allowed(site: Site, weights: Mapping[str, torch.Tensor], options: Options) -> frozenset[int]:
    """The innermost pin of the site, and of each of its weights."""
    allowed = {device.name for device in options.devices}
    for path in (site.path, *weights):
        allowed &= {device.name for device in options.allowed(path)}
    if not allowed:
        raise FxsplitError(f"pin leaves no device for {site.path}, which cannot be cut. Pin all of it to one device.")
    return frozenset(index for index, device in enumerate(options.devices) if device.name in allowed)


def _counts(batching: Batching, options: Options) -> list[int]:
    rows = batching.example if batching.share else 1
    if options.microbatches is not None:
        return [min(options.microbatches, rows)]
    most = min(rows, _MAX_AUTOMATIC_MICROBATCHES) if batching.share > 0.2 and len(options.devices) > 1 else 1
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _cluster(options: Options, situation: Situation) -> Cluster:
    links = probe_links(options.devices, options.catalogue, options.link)
    # Inputs that are only described, on the meta device, would be on the first device.
    is_described = options.devices[0].card is not None or situation.home == torch.device("meta")
    home = next(
        (index for index, each in enumerate(options.devices) if is_described or each.location == situation.home), None
    )
    devices = []
    for index, device in enumerate(options.devices):
        # Measured after the probes, so that the workspace of the device's libraries is already taken.
        sharing = 1 if device.card else sum(other.location == device.location for other in options.devices)
        usable = (
            device.free_bytes() + (0 if device.card else situation.resident_bytes.get(device.location, 0))
        ) / sharing
        capacity = (
            min(options.max_memory[device.name], usable)
            if device.name in options.max_memory
            else usable * (1 - RESERVE)
        )
        if index == home:
            capacity -= situation.optimized_input_bytes * (1 + options.optimizer.state + options.optimizer.update)
        devices.append(solve.Device(device.name, max(int(capacity), 0), estimated=device.card is not None))
    return Cluster(tuple(devices), links, home)


def _stages_by_hand(step: Step, options: Options) -> tuple[solve.Stage, ...] | None:
    if options.split_at is None:
        return None
    starts = [0]
    for cut in options.split_at:
        starts.append(first_site(cut, step, options))
        if starts[-1] < starts[-2]:
            raise FxsplitError(f"split_at names {cut} after a module that runs later. List the cuts in running order.")
    spans = zip(starts, [*starts[1:], len(step.sites)], strict=True)
    stages = [solve.Stage(device, tuple(range(*span))) for device, span in enumerate(spans)]
    for stage, cut in zip(stages, ("", *options.split_at), strict=True):
        if not stage.sites:
            name = options.devices[stage.device].name
            warn(f"split_at leaves {name} nothing to run from {cut or 'the start'} to the next cut.")
    return tuple(stage for stage in stages if stage.sites)


def first_site(cut: str, step: Step, options: Options) -> int:
    calls = [call for call in step.program.calls if call.path == cut]
    for call in step.program.calls:
        if call.module in options.keep_together and call.path != cut and is_within(cut, call.path):
            raise FxsplitError(f"split_at cuts at {cut}, inside {call.path}, which keep_together keeps whole.")
    for index, site in enumerate(step.sites):
        if is_within(site.path, cut) or (calls and site.nodes and site.position >= calls[0].position):
            return index
    if not calls:
        raise FxsplitError(f"split_at names {cut}, which the model does not call on these inputs.")
    return len(step.sites)


def _stages_of(plan: Plan, sites: Sequence[Site]) -> tuple[solve.Stage, ...]:
    """The stages of ``plan``, for the sites of another program."""
    ranks = planned_stages(plan, sites)
    stages = plan.solution.stages
    return tuple(
        solve.Stage(stages[rank % len(stages)].device, tuple(index for index, own in enumerate(ranks) if own == rank))
        for rank in sorted(set(ranks))
    )
