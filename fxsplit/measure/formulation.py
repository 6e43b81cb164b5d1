"""States a measured program as placement problems, one for each number of micro-batches."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cost_models.actions import ScheduleKind
from cost_models.link import Link
from cost_models.memory import Memory
from cost_models.tokens import TokenCosts
from fxsplit import solve
from fxsplit.capture.program import Program, base_of, info, op_name, origin, writes
from fxsplit.devices import Device
from fxsplit.integrations import stored_bytes
from fxsplit.integrations.quantized import unpacked_bytes
from fxsplit.measure.activations import Activations, account
from fxsplit.measure.cases import case_of
from fxsplit.measure.footprint import footprint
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
        )
        for count in counts
    ]


def _costs(step: Step, profile: DeviceProfile, counts: Sequence[int]) -> dict[int, list[solve.Cost]]:
    traced = [site for site in step.sites if site.nodes]
    plain, recomputing = (
        account(step.program, step.batching, profile.footprints, regions, step.in_python)
        for regions in (checkpoint_regions(step.program), recompute_regions(step.program, traced))
    )
    lasting = [_lasting(step, index) for index in range(len(step.sites))]
    pipelined = [held + _own_sums(step, weights.values()) for held, weights in zip(lasting, step.weights, strict=True)]
    costs = {
        count: [
            replace(
                _times(step, site, profile.timings[count], count),
                memory=held + _passing(step, site, plain, count),
                recomputing=held + _passing(step, site, recomputing, count),
            )
            for site, held in zip(step.sites, pipelined if count > 1 else lasting, strict=True)
        ]
        for count in counts
    }
    return {count: _extrapolate(step, each) if step.program.error else each for count, each in costs.items()}


def _times(step: Step, site: Site, timings: Mapping[Node, Timing], count: int) -> solve.Cost:
    forward_s = backward_s = host_s = put_off_s = 0.0
    divisions, serial_s = step.batching.divisions, _CHECKS_S if site.nodes else 0.0
    linears = [node for node in site.nodes if op_name(node) == "linear" and trained_weight(node, divisions)]
    for node in site.nodes:
        timing = timings.get(node, Timing())
        again_s = timing.forward_s if step.program.training and origin(node).checkpoint is not None else 0.0
        if count == 1 or step.batching.is_main(node):
            forward_s, backward_s = forward_s + timing.forward_s, backward_s + timing.backward_s + again_s
            host_s += timing.host_s * (1.5 if again_s else 1.0)
            if step.batching.is_main(node) and node in linears:
                put_off_s += timing.backward_s / (1 + info(node.all_input_nodes[0]).requires_grad)
        elif is_weight_cast(step.program, node, divisions):
            # A stage casts its weights once for all micro-batches, while the other stages work.
            forward_s, backward_s = forward_s + timing.forward_s / count, backward_s + timing.backward_s / count
            host_s += timing.host_s / count
        else:
            serial_s += max(timing.forward_s + timing.backward_s + again_s, timing.host_s)
    put_off_bytes = sum(map(_put_off_bytes, linears))
    return solve.Cost(forward_s, backward_s, serial_s, host_s, put_off_s=put_off_s, put_off_bytes=put_off_bytes)


def _put_off_bytes(linear: Node) -> int:
    """A weight's gradient is the product of the result's gradient and the input, which layers may share."""
    input = linear.all_input_nodes[0]
    first = next(user for user in input.users if user.target is linear.target)
    return info(linear).size_bytes + info(input).size_bytes * (first is linear)


def untimed(program: Program, devices: Sequence[Device], count: int) -> list[DeviceProfile]:
    """Profiles with footprints and no times, which are enough to work out memory. No device runs anything."""
    cases = {node: case_of(program, node) for node in program.ops if node.target is not operator.getitem}
    kinds = [(device.location.type, device.card) for device in devices]
    by_kind = {
        kind: DeviceProfile({node: footprint(case, device) for node, case in cases.items()}, {count: {}})
        for kind, device in dict(zip(reversed(kinds), reversed(devices), strict=True)).items()
    }
    return [by_kind[kind] for kind in kinds]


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


def _passing(step: Step, site: Site, activations: Activations, count: int) -> Memory:
    """A site's memory that is freed by the end of a step."""
    share = _largest_share(step, count)
    carried = sum(activations.carried[node] + (share < 1) * activations.shared[node] for node in site.nodes)
    kept = sum(activations.kept[node] for node in site.nodes)
    undivided = sum(activations.kept[node] for node in site.nodes if not step.batching.is_main(node))
    if step.schedule == "1f1b":
        # The micro-batches that a stage holds at once may all be of the largest size.
        kept = undivided + round((kept - undivided) * share * count)
    transient = max((activations.transient_bytes(node, share) for node in site.nodes), default=0)
    operands = (each for node in site.nodes for each in node.all_input_nodes if each.op == "get_attr")
    transient += max((unpacked_bytes(step.program.tensors[str(each.target)]) for each in operands), default=0)
    # Each step copies a layer's keys and values, and attention may repeat them for every head.
    cached = (_largest_copy(node) for node in site.nodes if node in step.program.cache_bytes and step.cache_growth > 1)
    transient += int(2 * step.cache_growth * max(cached, default=0))
    return Memory(activations=kept + carried, undivided=undivided + carried, transient=transient)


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
    output = step.program.output
    for node in (*step.program.inputs, *step.program.ops):
        producer = index_of.get(node)
        consumers = sorted({index_of[user] for user in node.users if user is not output} - {producer})
        if "tensor" in node.meta and (consumers or output in node.users):
            divisions = [step.batching.divisions[user] for user in node.users if step.batching.is_main(user)]
            yield solve.Value(
                producer=producer,
                consumers=tuple(consumers),
                size_bytes=info(node).size_bytes,
                split=step.batching.is_main(node) or any(node in each.operands for each in divisions),
                differentiable=step.program.training and info(node).requires_grad,
                returned=output in node.users,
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
