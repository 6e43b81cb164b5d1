"""The planning passes, in order: from a captured program to a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.fx import Node

from cost_models import tokens
from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.capture.program import Call, Program, describe, info, infos, origin
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU
from fxsplit.errors import FxsplitError, warn
from fxsplit.lower.partition import planned_stages
from fxsplit.measure.formulation import Cluster, Step, formulate, untimed, weights_memory
from fxsplit.measure.links import probe_links
from fxsplit.measure.profile import able_to_run, measure, token_costs
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching, with_tokens
from fxsplit.passes.linearity import can_interleave
from fxsplit.passes.simplify import simplified
from fxsplit.passes.sites import Site, find_sites, layers_of
from fxsplit.planning.offloading import Offloading
from fxsplit.plans import Plan, Weight
from fxsplit.plans.paths import is_within, nearest

_MAX_AUTOMATIC_MICROBATCHES = 32
#: Unless it is asked for, a sequence is divided into at most this many parts for each device, of at least this length.
_PARTS_PER_DEVICE, _SHORTEST_PART = 8, 16


@dataclass(frozen=True)
class Situation:
    """What planning needs to know besides the program and the options.

    Attributes:
        home: Where the inputs are.
        resident_bytes: What the model itself already holds on each device, and would give back.
        optimized_input_bytes: The size of inputs that are parameters, such as an image being painted.
        one_f_one_b: Whether the step interleaves forward and backward.
        cache_growth: How many times longer than now a generated sequence may get.
        claimed_bytes: What other compiled models have planned to allocate on each device.
        shared_bytes: What other models hold or have claimed of the same ``max_memory``.
        copies: How many copies of the model keep their weights beside its own.
        leanest: Whether to give up speed for the least memory, because a call has run out of it.
        advises: Whether a refusal names options that would help.
    """

    home: torch.device | None = None
    resident_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    optimized_input_bytes: int = 0
    one_f_one_b: bool = False
    cache_growth: float = 1.0
    claimed_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    shared_bytes: Mapping[torch.device, int] = field(default_factory=dict)
    copies: int = 0
    leanest: bool = False
    advises: bool = True


@dataclass(frozen=True)
class Room:
    """One device during one call.

    Attributes:
        memory: What the call needs there.
        usable_bytes: What the device has for this model.
        capacity_bytes: As much of that as ``max_memory`` allows.
    """

    memory: Memory
    usable_bytes: int
    capacity_bytes: int


def plan_for(
    model: nn.Module, program: Program, options: Options, situation: Situation, keep: Plan | None = None
) -> Plan:
    """With ``keep``, its cuts stay, and only the number of micro-batches and what is recomputed are chosen anew."""
    step = _with_tokens(step_of(model, program, options, situation), options)
    counts = _counts(step.batching, options)[-1 if situation.leanest else 0 :]
    profiles = measure(step.program, step.batching, options.devices, sorted({1, *counts}))
    step = replace(step, tokens=token_costs(step.batching, profiles))
    by_hand = _stages_of(keep, step.sites, with_recompute=False) if keep else _stages_by_hand(step, options)
    # Cuts that are given stay. An op that its stage's device lacks then runs on another one.
    if by_hand is None:
        pairs = zip(step.sites, step.allowed, strict=True)
        step = replace(step, allowed=[able_to_run(site.nodes, allowed, profiles) for site, allowed in pairs])
    cluster = _cluster(options, situation)
    problems = formulate(step, cluster, profiles, counts)
    # Only a graph can be told to recompute.
    recompute = options.recompute if program.training and not _reason(program, options) else False
    # After a trace that stopped early, only the weights' sizes are known.
    objective = "memory" if situation.leanest or program.error else options.objective
    recompute = bool(recompute) if situation.leanest else recompute
    goal = solve.Goal(objective, recompute, by_hand, advises=situation.advises)
    offloading = Offloading(
        model, step.program, step.weights, options, situation.resident_bytes.get(CPU, 0), step.copies
    )
    solution, streamed = offloading.place(problems, goal, keep)
    if solution.problem.microbatches > 1 and not _is_pipelined(step, solution.stages):
        solution, streamed = offloading.place(formulate(step, cluster, profiles, [1]), goal, keep)
    if solution.timed_out:
        warn(f"fxsplit ran out of time planning; the plan is within {solution.gap:.1%} of the best.")
    return Plan(
        model=type(model).__name__,
        inputs=tuple(f"{node.target}: {info(node)}" for node in program.inputs if info(node).size_bytes),
        objective=options.objective,
        weights=_weights(solution, step.weights, streamed, options),
        solution=solution,
        batch_size=step.batching.example,
        mixing=describe(step.batching.mixing) if step.batching.mixing and not program.doubts else None,
        eager=_reason(program, options),
        tokens=step.tokens,
    )


def assess(model: nn.Module, program: Program, options: Options, situation: Situation, plan: Plan) -> list[Room]:
    """The memory of ``program`` when it runs by ``plan``, which may be for another call. Nothing is timed or solved."""
    step, planned = step_of(model, program, options, situation), plan.solution
    count = options.microbatches or planned.problem.microbatches
    if may_divide_tokens(plan, options, is_train_step=situation.one_f_one_b):
        step = replace(_with_tokens(step, options), tokens=plan.tokens)
    if (sequence := step.batching.tokens) and plan.tokens and not options.microbatches:
        count = plan.tokens.fewest(count, step.batching.example, sequence.example)
    divided = step.batching.into(count)
    stages = _stages_of(plan, step.sites, with_recompute=not _reason(program, options))
    count = min(count, divided.example if divided.divisions and _is_pipelined(step, stages) else 1)
    limits = device_limits(options, situation)
    cluster = Cluster(_devices(options, limits), planned.problem.links, _home(options, situation))
    anywhere = [frozenset(range(len(options.devices)))] * len(step.sites)
    profiles = untimed(step.program, options.devices, count)
    (problem,) = formulate(replace(step, allowed=anywhere), cluster, profiles, [count])
    (problem,), stages = Offloading(model, step.program, step.weights, options).as_planned([problem], stages, plan)
    # The runtime orders a step's actions by the plan's times.
    times = solve.evaluate(planned.problem, planned.stages).stage_costs
    timed_as = [times[rank % len(times)] for rank in sorted(set(planned_stages(plan, step.sites)))]
    memory = solve.evaluate(problem, stages, timed_as).memory
    return [Room(each, *limit) for each, limit in zip(memory, limits, strict=True)]


def may_divide_tokens(plan: Plan, options: Options, *, is_train_step: bool) -> bool:
    """Whether a call that runs by ``plan`` is divided along its tokens if it has too few samples."""
    # The parts of a sequence all wait for backward together, and such a plan has no room for that.
    if is_train_step and plan.solution.problem.schedule == "1f1b" and plan.solution.problem.microbatches > 1:
        return False
    return options.microbatches > 1 if options.microbatches else plan.tokens is not None


def plan_by_weights(model: nn.Module, options: Options, situation: Situation, training: bool, reason: str) -> Plan:
    """A plan that needs no trace: layers in the order of their definition, with the weights' memory balanced."""
    layers = layers_of(model, options.keep_together)
    weights: dict[str, dict[str, torch.Tensor]] = {path: {} for path, _ in model.named_modules()}
    for name, tensor in named_tensors(model):
        weights[layers[name]][name] = tensor
    paths = [path for path, held in weights.items() if held or path in (options.split_at or ())] or [""]

    def site(path: str) -> solve.SiteCosts:
        memory = weights_memory(weights[path].values(), options.optimizer, trained=training)
        allowed, cost = _allowed(Site(path, ()), weights[path], options), solve.Cost(0.0, 0.0, 0.0, 0.0, memory, memory)
        return solve.SiteCosts(path, tuple(cost if at in allowed else None for at in range(len(options.devices))))

    cluster = _cluster(options, situation)
    chain = tuple(solve.Value(index - 1, (index,), 0, False, False) for index in range(1, len(paths)))
    problem = solve.Problem(
        tuple(map(site, paths)), chain, cluster.devices, cluster.links, schedule="flush" if training else "inference"
    )
    by_hand = None if options.split_at is None else _stages_from([0, *map(paths.index, options.split_at)], len(paths))
    goal = solve.Goal("memory", False, None if by_hand is None else tuple(at for at in by_hand if at.sites))
    held = [weights[path] for path in paths]
    offloading = Offloading(model, None, held, options, situation.resident_bytes.get(CPU, 0))
    solution, streamed = offloading.place([problem], goal)
    homes = _weights(solution, held, streamed, options)
    return Plan(type(model).__name__, (), "memory", homes, solution, eager=reason)


def _weights(
    solution: solve.Solution, held: Sequence[Mapping[str, torch.Tensor]], streamed: set[torch.Tensor], options: Options
) -> dict[str, Weight]:
    return {
        name: Weight(tuple(tensor.shape), options.devices[stage.device].name, tensor in streamed)
        for stage in solution.stages
        for site in stage.sites
        for name, tensor in held[site].items()
    }


def _reason(program: Program, options: Options) -> str | None:
    if options.mode == "eager":
        return 'mode="eager" was asked for'
    return next((f"the model {doubt}" for doubt in program.doubts if not doubt.passing), None)


def step_of(model: nn.Module, program: Program, options: Options, situation: Situation) -> Step:
    program = program if _reason(program, options) else simplified(program)
    sites, weights = _with_all_weights(model, program, find_sites(program, options.keep_together), options)
    whole = _outside_any_graph(program, options)
    batching = find_batching(program, whole)
    interleaves = situation.one_f_one_b and not _reason(program, options) and can_interleave(program, batching)
    return Step(
        program=program,
        batching=batching,
        sites=sites,
        weights=weights,
        allowed=[_allowed(site, held, options) for site, held in zip(sites, weights, strict=True)],
        optimizer=options.optimizer,
        schedule="1f1b" if interleaves else "flush",
        cache_growth=situation.cache_growth,
        # Which parts of an eager call get a graph depends on the cuts.
        in_python=set(program.ops) if whole else (),
        copies=situation.copies,
    )


def _is_pipelined(step: Step, stages: Sequence[solve.Stage]) -> bool:
    """In an eager call, only a submodule that spans devices gets a graph, and so micro-batches."""
    divided = step.batching.tokens or step.batching
    sites = ((stage.device, step.sites[site]) for stage in stages for site in stage.sites)
    return not step.in_python or len({device for device, site in sites if any(map(divided.is_main, site.nodes))}) > 1


def _with_tokens(step: Step, options: Options) -> Step:
    whole = _outside_any_graph(step.program, options)
    return replace(step, batching=with_tokens(step.program, step.batching, whole))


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
    model: nn.Module, program: Program, sites: Sequence[Site], options: Options
) -> tuple[list[Site], list[dict[str, torch.Tensor]]]:
    """Give each weight to its first user. A layer that did not run gets a site after the one before it."""
    holder: dict[str, Site] = {}
    for site in reversed(sites):
        holder |= {
            str(each.target): site for node in site.nodes for each in node.all_input_nodes if each.op == "get_attr"
        }
    followers: dict[Site, dict[str, Site]] = {site: {} for site in sites}
    previous, layers = sites[0], layers_of(model, options.keep_together)
    by_path = {site.path: site for site in reversed(sites)}
    for name, _ in model.named_parameters():
        owner = layers[name] or name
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
        return [min(options.microbatches, max(rows, batching.tokens.example if batching.tokens else 1))]
    most = min(rows, _MAX_AUTOMATIC_MICROBATCHES) if batching.share > 0.2 and len(options.devices) > 1 else 1
    # With one micro-batch more than there are devices, each has work while a copy is under way.
    counts = {most, min(most, len(options.devices) + 1), *(2**power for power in range(most.bit_length()))}
    if batching.tokens and len(options.devices) > 1:
        parts = min(_PARTS_PER_DEVICE * len(options.devices), batching.tokens.example // _SHORTEST_PART)
        # With a few samples for each device, there is little left to gain.
        counts |= {count for count in tokens.COUNTS if rows < count <= parts and rows < 4 * len(options.devices)}
    return sorted(counts)


def _cluster(options: Options, situation: Situation) -> Cluster:
    links = probe_links(options.devices, options.catalogue, options.link)
    # Measured after the probes, so that the workspace of the devices' libraries is already taken.
    return Cluster(_devices(options, device_limits(options, situation)), links, _home(options, situation))


def _devices(options: Options, limits: Sequence[tuple[int, int]]) -> tuple[solve.Device, ...]:
    pairs = zip(options.devices, limits, strict=True)
    return tuple(solve.Device(device.name, capacity, device.card is not None) for device, (_, capacity) in pairs)


def _home(options: Options, situation: Situation) -> int | None:
    # Inputs that are only described, on the meta device, would be on the first device.
    if options.devices[0].card is not None or situation.home == torch.device("meta"):
        return 0
    return next((index for index, each in enumerate(options.devices) if each.location == situation.home), None)


def device_limits(options: Options, situation: Situation) -> list[tuple[int, int]]:
    """For each device, the bytes that it has for this model, and as many of them as ``max_memory`` allows."""
    limits, home = [], _home(options, situation)
    for index, device in enumerate(options.devices):
        usable, location = float(device.free_bytes()), device.location
        sharers = sum(other.location == location for other in options.devices)
        if device.card is None:
            usable += situation.resident_bytes.get(location, 0) - situation.claimed_bytes.get(location, 0)
            usable /= sharers
        usable = device.less_reserve(max(usable, 0))
        allowed = options.max_memory.get(device.name, math.inf) - situation.shared_bytes.get(location, 0) / sharers
        capacity = min(allowed, usable)
        optimized = situation.optimized_input_bytes * (1 + options.optimizer.state + options.optimizer.update)
        taken = optimized if index == home else 0
        limits.append((max(int(usable - taken), 0), max(int(capacity - taken), 0)))
    return limits


def _stages_by_hand(step: Step, options: Options) -> tuple[solve.Stage, ...] | None:
    if options.split_at is None:
        return None
    starts = [0]
    for cut in options.split_at:
        starts.append(first_site(cut, step, options))
        if starts[-1] < starts[-2]:
            raise FxsplitError(f"split_at names {cut} after a module that runs later. List the cuts in running order.")
    stages = _stages_from(starts, len(step.sites))
    for stage, cut in zip(stages, ("", *options.split_at), strict=True):
        if not stage.sites:
            name = options.devices[stage.device].name
            warn(f"split_at leaves {name} nothing to run from {cut or 'the start'} to the next cut.")
    return tuple(stage for stage in stages if stage.sites)


def _stages_from(starts: Sequence[int], sites: int) -> list[solve.Stage]:
    spans = zip(starts, [*starts[1:], sites], strict=True)
    return [solve.Stage(device, tuple(range(*span))) for device, span in enumerate(spans)]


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


def _stages_of(plan: Plan, sites: Sequence[Site], *, with_recompute: bool) -> tuple[solve.Stage, ...]:
    """The stages of ``plan``, for the sites of another program."""
    ranks, stages = planned_stages(plan, sites), plan.solution.stages
    return tuple(
        solve.Stage(
            stages[rank % len(stages)].device,
            tuple(index for index, own in enumerate(ranks) if own == rank),
            with_recompute and stages[rank % len(stages)].recompute,
        )
        for rank in sorted(set(ranks))
    )
