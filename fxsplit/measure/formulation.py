"""States a measured program as placement problems, one for each number of micro-batches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cost_models.actions import ScheduleKind
from cost_models.link import Link
from cost_models.memory import Memory
from cost_models.tokens import TokenCosts
from fxsplit import solve
from fxsplit.capture.program import Program, base_of, info, op_name, origin, writes
from fxsplit.integrations import stored_bytes
from fxsplit.integrations.quantized import unpacked_bytes
from fxsplit.measure.activations import Activations, account
from fxsplit.measure.optimizers import OptimizerCost
from fxsplit.measure.profile import DeviceProfile
from fxsplit.measure.timing_cache import Timing
from fxsplit.passes.batching import Batching
from fxsplit.passes.regions import checkpoint_regions, recompute_regions
from fxsplit.passes.sites import Site
from fxsplit.passes.weight_work import is_weight_cast, trained_weight
from fxsplit.weights.sharing import overlapping

#: What the runtime's Python takes to start a task, and a copy on side streams.
_TASK_S = 1e-4
_TRANSFER_S = 5e-5
#: The host's time for each site before a call's first op, to check the guards and to pass the weights in.
_CHECKS_S = 2e-5


@dataclass(frozen=True)
class Cluster:
    devices: tuple[solve.DeviceSpec, ...]
    links: tuple[tuple[Link, ...], ...]
    home: int | None
    decoding: solve.Decoding | None = None


@dataclass(frozen=True)
class Step:
    """What the planner is asked to place.

    Attributes:
        sites: Those of the program, and one without nodes for each layer that the trace did not reach.
        weights: The parameters and buffers that each site holds.
        allowed: The devices that each site may use.
        schedule: The kind of schedule that it runs if it trains.
        cache_growth: How many times larger the cache will get.
        tokens: What a part of a sequence costs, which decides where sequences are cut.
        in_python: The nodes that run eagerly, in the model's own code.
        copies: How many copies of the model keep their weights beside its own.
    """

    program: Program
    batching: Batching
    sites: Sequence[Site]
    weights: Sequence[Mapping[str, torch.Tensor]]
    allowed: Sequence[frozenset[int]]
    optimizer: OptimizerCost
    schedule: ScheduleKind = "flush"
    cache_growth: float = 1.0
    tokens: TokenCosts | None = None
    in_python: Collection[Node] = ()
    copies: int = 0


def formulate(
    step: Step, cluster: Cluster, profiles: Sequence[DeviceProfile], counts: Sequence[int]
) -> list[solve.Problem]:
    by_samples = [count for count in counts if step.batching.into(count) is step.batching]
    problems = _formulate(step, cluster, profiles, by_samples) if by_samples else []
    if by_tokens := counts[len(by_samples) :]:
        # The backward of a sequence's first part needs that of its last, so none can start early.
        along_tokens = replace(step, batching=step.batching.into(by_tokens[0]), schedule="flush")
        problems += _formulate(along_tokens, cluster, profiles, by_tokens)
    return problems


def _formulate(
    step: Step, cluster: Cluster, profiles: Sequence[DeviceProfile], counts: Sequence[int]
) -> list[solve.Problem]:
    distinct = {id(profile): profile for profile in profiles}
    costs = {key: _costs(step, profile, counts) for key, profile in distinct.items()}
    values, ties = tuple(_values(step)), _ties(step)
    flops = [
        sum(profiles[0].footprints[node].flops for node in site.nodes if node in profiles[0].footprints)
        for site in step.sites
    ]

    def site(index: int, count: int) -> solve.SiteCosts:
        own = (costs[id(each)][count][index] if at in step.allowed[index] else None for at, each in enumerate(profiles))
        return solve.SiteCosts(step.sites[index].name, tuple(own), flops[index], step.sites[index].source)

    return [
        solve.Problem(
            sites=tuple(site(index, count) for index in range(len(step.sites))),
            values=values,
            devices=cluster.devices,
            links=cluster.links,
            microbatches=count,
            schedule=step.schedule if step.program.training else "inference",
            ties=ties,
            home=cluster.home,
            task_s=_TASK_S if count > 1 else 0.0,
            transfer_s=_TRANSFER_S,
            decoding=cluster.decoding,
        )
        for count in counts
    ]


def _costs(step: Step, profile: DeviceProfile, counts: Sequence[int]) -> dict[int, list[solve.Cost]]:
    program, traced = step.program, [site for site in step.sites if site.nodes]
    modes = [checkpoint_regions(program), *([recompute_regions(program, traced)] if program.training else ())]
    accounts = [account(program, step.batching, profile.footprints, regions, step.in_python) for regions in modes]
    shares = {count: _largest_share(step, count) for count in counts}
    costs: dict[int, list[solve.Cost]] = {count: [] for count in counts}
    for index, site in enumerate(step.sites):
        lasting, sums = _lasting(step, index), _own_sums(step, step.weights[index].values())
        passing = [_passing(step, site, activations, shares) for activations in accounts]
        times = _times(step, site, profile.timings)
        for count in counts:
            held = lasting + sums if count > 1 else lasting
            memory, recomputing = held + passing[0][count], held + passing[-1][count]
            costs[count].append(replace(times(count), memory=memory, recomputing=recomputing))
    return {count: _extrapolate(step, each) if program.error else each for count, each in costs.items()}


def _times(step: Step, site: Site, timings: Mapping[int, Mapping[Node, Timing]]) -> Callable[[int], solve.Cost]:
    """A function from the number of micro-batches to the site's times."""
    divisions = step.batching.divisions
    linears = [node for node in site.nodes if op_name(node) == "linear" and trained_weight(node, divisions)]
    put_off_bytes, main = sum(map(_put_off_bytes, linears)), set(filter(step.batching.is_main, site.nodes))
    repeated = {node for node in site.nodes if step.program.training and origin(node).checkpoint is not None}

    def at(count: int) -> solve.Cost:
        forward_s = backward_s = host_s = put_off_s = 0.0
        serial_s, timed = _CHECKS_S if site.nodes else 0.0, timings.get(count, {})
        for node in filter(timed.__contains__, site.nodes):
            timing = timed[node]
            again_s = timing.forward_s if node in repeated else 0.0
            if count == 1 or node in main:
                forward_s, backward_s = forward_s + timing.forward_s, backward_s + timing.backward_s + again_s
                host_s += timing.host_s * (1.5 if again_s else 1.0)
                if node in main and node in linears:
                    put_off_s += timing.backward_s / (1 + info(node.all_input_nodes[0]).requires_grad)
            elif is_weight_cast(step.program, node, divisions):
                # A stage casts its weights once for all micro-batches, while the other stages work.
                forward_s, backward_s = forward_s + timing.forward_s / count, backward_s + timing.backward_s / count
                host_s += timing.host_s / count
            else:
                serial_s += max(timing.forward_s + timing.backward_s + again_s, timing.host_s)
        return solve.Cost(forward_s, backward_s, serial_s, host_s, put_off_s=put_off_s, put_off_bytes=put_off_bytes)

    return at


def _put_off_bytes(linear: Node) -> int:
    """A weight's gradient is the product of the result's gradient and the input, which layers may share."""
    input = linear.all_input_nodes[0]
    first = next(user for user in input.users if user.target is linear.target)
    return info(linear).size_bytes + info(input).size_bytes * (first is linear)


def weights_memory(tensors: Collection[torch.Tensor], optimizer: OptimizerCost, *, trained: bool) -> Memory:
    """What parameters and buffers need whatever the inputs are."""
    trainable = [tensor for tensor in tensors if trained and tensor.requires_grad]
    trained_bytes = sum(map(stored_bytes, trainable))
    return Memory(
        weights=sum(map(stored_bytes, tensors)),
        gradients=sum(map(_gradient_bytes, trainable)),
        optimizer=int(trained_bytes * optimizer.state),
        update=int(trained_bytes * optimizer.update),
    )


def _gradient_bytes(weight: torch.Tensor) -> int:
    dtype = (weight.grad_dtype if weight.is_leaf else None) or weight.dtype
    return stored_bytes(weight) * dtype.itemsize // weight.dtype.itemsize


def _lasting(step: Step, index: int) -> Memory:
    """A site's memory that outlives a call: weights, gradients, optimizer state and KV cache."""
    program, site = step.program, step.sites[index]
    # A layer that the trace did not reach gets no gradient, unless the trace guessed values or stopped early.
    trained = program.training and bool(site.nodes or program.fallback_reasons)
    cache = 0 if program.training else step.cache_growth * sum(program.cache_bytes.get(node, 0) for node in site.nodes)
    own = weights_memory(step.weights[index].values(), step.optimizer, trained=trained)
    return own + Memory(weights=step.copies * own.weights, cache=int(cache))


def _own_sums(step: Step, weights: Collection[torch.Tensor]) -> Memory:
    """A pipeline sums a call's gradients apart from any that are there already, if those are in half precision."""
    earlier = [each.grad for each in weights if step.program.training and each.is_leaf]
    size_bytes = sum(stored_bytes(each) for each in earlier if each is not None and each.element_size() < 4)
    return Memory(activations=size_bytes, undivided=size_bytes)


def _largest_share(step: Step, count: int) -> float:
    """The largest micro-batch's part of the batch."""
    rows = step.batching.example
    if step.batching.is_along_tokens and step.tokens:
        return max(step.tokens.lengths(rows, count)) / rows
    return math.ceil(rows / count) / rows


def _passing(step: Step, site: Site, activations: Activations, shares: Mapping[int, float]) -> dict[int, Memory]:
    """A site's memory that is freed by the end of a step, for each count with its largest micro-batch's share."""
    carried, shared, kept = (
        sum(sizes.get(node, 0) for node in site.nodes)
        for sizes in (activations.carried, activations.shared, activations.kept)
    )
    undivided = sum(activations.kept.get(node, 0) for node in site.nodes if not step.batching.is_main(node))
    operands = (each for node in site.nodes for each in node.all_input_nodes if each.op == "get_attr")
    scratch = max((unpacked_bytes(step.program.tensors[str(each.target)]) for each in operands), default=0)
    # Each step copies a layer's keys and values, and attention may repeat them for every head.
    cached = (_largest_copy(node) for node in site.nodes if node in step.program.cache_bytes and step.cache_growth > 1)
    scratch += int(2 * step.cache_growth * max(cached, default=0))

    def at(count: int, share: float) -> Memory:
        throughout = undivided + carried + (share < 1) * shared
        # Under 1F1B, the micro-batches that a stage holds at once may all be of the largest size.
        divided = round((kept - undivided) * share * count) if step.schedule == "1f1b" else kept - undivided
        transient = max((activations.transient_bytes(node, share) for node in site.nodes), default=0)
        return Memory(activations=throughout + divided, undivided=throughout, transient=transient + scratch)

    return {count: at(count, share) for count, share in shares.items()}


def _largest_copy(node: Node) -> int:
    """The size of ``node``'s tensor, or of the largest that is made from it alone."""
    users = (user for user in node.users if "tensor" in user.meta and user.all_input_nodes == [node])
    return max([info(node).size_bytes, *map(_largest_copy, users)])


def _extrapolate(step: Step, costs: list[solve.Cost]) -> list[solve.Cost]:
    """After a trace that ended early, a byte of weights is taken to cost what it did in the traced part."""
    traced = [cost for site, cost in zip(step.sites, costs, strict=True) if site.nodes]
    weights = sum(cost.memory.weights for cost in traced)
    time_s = sum(cost.forward_s + cost.backward_s + cost.serial_s for cost in traced)
    activations = sum(cost.memory.activations for cost in traced)

    def scaled(cost: solve.Cost) -> solve.Cost:
        share = cost.memory.weights / max(weights, 1) if weights else 0.0
        memory = cost.memory + Memory(activations=int(min(share * activations, 4 * cost.memory.weights)))
        return solve.Cost(0.0, serial_s=share * time_s, memory=memory, recomputing=memory)

    return [cost if site.nodes else scaled(cost) for site, cost in zip(step.sites, costs, strict=True)]


def _values(step: Step) -> Iterator[solve.Value]:
    index_of = {node: index for index, site in enumerate(step.sites) for node in site.nodes}
    # A cache stays where it is made.
    output, returned = step.program.output, {each for each in step.program.returned if isinstance(each, Node)}
    for node in (*step.program.inputs, *step.program.ops):
        producer = index_of.get(node)
        consumers = sorted({index_of[user] for user in node.users if user is not output} - {producer})
        if "tensor" in node.meta and (consumers or node in returned):
            divisions = [step.batching.divisions[user] for user in node.users if step.batching.is_main(user)]
            yield solve.Value(
                producer=producer,
                consumers=tuple(consumers),
                size_bytes=info(node).size_bytes,
                split=step.batching.is_main(node) or any(node in each.operands for each in divisions),
                differentiable=step.program.training and info(node).requires_grad,
                returned=node in returned,
                label=str(info(node)),
            )
    # A layer that was not reached stays between its neighbours.
    for index, site in enumerate(step.sites):
        for earlier in (index - 1, index) if not site.nodes else ():
            if earlier >= 0 and earlier + 1 < len(step.sites):
                yield solve.Value(earlier, (earlier + 1,), 0, split=False, differentiable=False)


def _ties(step: Step) -> tuple[tuple[int, ...], ...]:
    """Sites that share the memory of a parameter, or of a buffer that changes. Other buffers are cheap to send."""
    program = step.program
    index_of = {node: index for index, site in enumerate(step.sites) for node in site.nodes}
    changed = {base_of(target) for node in program.ops for target in writes(node)}
    sharers, users = overlapping(program.tensors.values()), defaultdict[torch.Tensor, set[int]](set)
    for node in program.graph.find_nodes(op="get_attr"):
        if program.is_parameter(node) or node in changed:
            tensor = program.tensors[str(node.target)]
            users[sharers.get(tensor, [tensor])[0]] |= {index_of[user] for user in node.users if user in index_of}
    groups = map(sorted, users.values())
    return tuple(dict.fromkeys(tuple(group) for group in groups if len(group) > 1))
