"""The time and the footprint of every node, on every device, at each size of micro-batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cost_models.compute import Kernel
from cost_models.tokens import USUAL_OVERHEAD, TokenCosts
from fxsplit.capture.program import Program, arguments, info
from fxsplit.devices import Device
from fxsplit.measure.cases import Case, case_of, representatives
from fxsplit.measure.footprint import Footprint, footprint
from fxsplit.measure.probes import NO_KERNEL
from fxsplit.measure.timing import LAUNCH_HOST_S, Timer, release_probes
from fxsplit.measure.timing_cache import Timing
from fxsplit.passes.batching import Batching
from fxsplit.passes.placements import Division
from fxsplit.passes.weight_work import trained_weight
from fxsplit.progress import phase

#: What Python takes to carry one tensor to the next part of a sequence, in each direction.
_CARRY_HOST_S = 5e-5


@dataclass(frozen=True)
class DeviceProfile:
    """What a program's nodes cost on one device.

    Attributes:
        footprints: For the whole batch.
        timings: By number of micro-batches. A pipelined node's is for one of them. Empty if nothing was timed.
        lacking: The nodes for which the device has no kernel.
    """

    footprints: Mapping[Node, Footprint]
    timings: Mapping[int, Mapping[Node, Timing]]
    lacking: frozenset[Node] = frozenset()

    def spread_to(self, alike: Mapping[Node, Node]) -> DeviceProfile:
        """The profile of all nodes, from this one of those that represent them."""
        return DeviceProfile(
            {node: self.footprints[first] for node, first in alike.items()},
            {count: {node: own[first] for node, first in alike.items()} for count, own in self.timings.items()},
            frozenset(node for node, first in alike.items() if first in self.lacking),
        )


def measure(
    program: Program, batching: Batching, timers: Sequence[Timer], counts: Sequence[int]
) -> list[DeviceProfile]:
    """A profile for each of ``timers``. ``counts`` are numbers of micro-batches, ascending from 1."""
    alike = representatives(program, [batching, *filter(None, [batching.tokens])])
    whole = {node: case_of(program, node) for node in dict.fromkeys(alike.values())}
    cases = {count: whole | _divided(program, batching.into(count), whole, count) for count in counts}
    # The time of an op without products is linear in its size, so its smallest and its largest case are enough.
    ends = {1, *{id(batching.into(count)): count for count in counts}.values()}
    heavy = {node for node, case in whole.items() if footprint(case, timers[0].device).flops}
    chosen = (case for count in counts for node, case in cases[count].items() if count in ends or node in heavy)
    distinct = list(dict.fromkeys(chosen))
    measured = {timer: _time(timer, distinct) for timer in dict.fromkeys(timers)}
    release_probes(timer.device for timer in timers)
    # One thread issues the work of all accelerators, so what differs between its readings is noise.
    for case in distinct:
        issued = [timings for timings in measured.values() if case in timings and timings[case].host_s]
        for timings in issued:
            timings[case] = timings[case]._replace(host_s=min(each[case].host_s for each in issued))
    profiles = {timer: _profile(program, batching, timer, cases, timings) for timer, timings in measured.items()}
    profiles = {timer: profile.spread_to(alike) for timer, profile in profiles.items()}
    return [profiles[timer] for timer in timers]


def untimed(program: Program, devices: Sequence[Device]) -> list[DeviceProfile]:
    """Profiles with footprints and no times, which are enough to work out memory. No device runs anything."""
    alike = representatives(program)
    cases = {node: case_of(program, node) for node in dict.fromkeys(alike.values())}
    kinds = [(device.location.type, device.card) for device in devices]
    by_kind = {
        kind: DeviceProfile({node: footprint(case, device) for node, case in cases.items()}, {}).spread_to(alike)
        for kind, device in dict(zip(kinds, devices, strict=True)).items()
    }
    return [by_kind[kind] for kind in kinds]


def able_to_run(nodes: Sequence[Node], allowed: frozenset[int], profiles: Sequence[DeviceProfile]) -> frozenset[int]:
    """Those of the ``allowed`` devices that have a kernel for each of ``nodes``, or all of them if none does."""
    return frozenset(index for index in allowed if profiles[index].lacking.isdisjoint(nodes)) or allowed


def _time(timer: Timer, cases: Sequence[Case]) -> dict[Case, Timing]:
    """The timings that can be measured."""
    timings = {}
    with phase(f"measuring {timer.device.name}", len(cases)) as advance:
        for case, timing in zip(cases, timer.time(cases), strict=True):
            if timing:
                timings[case] = timing
            advance(1)
    return timings


def _divided(program: Program, batching: Batching, whole: Mapping[Node, Case], count: int) -> dict[Node, Case]:
    rows = math.ceil(batching.example / count)
    return {
        node: replace(case_of(program, node, batching.divisions[node], rows, batching.example), whole=case)
        for node, case in whole.items()
        if count > 1 and batching.is_main(node)
    }


def _profile(
    program: Program,
    batching: Batching,
    timer: Timer,
    cases: Mapping[int, Mapping[Node, Case]],
    measured: Mapping[Case, Timing],
) -> DeviceProfile:
    """A case that was not ``measured`` is scaled from the next smaller one that was, or else estimated."""
    timings: dict[int, dict[Node, Timing]] = {count: {} for count in cases}

    def move_s(size_bytes: int) -> float:
        return timer.kernels_s([Kernel(0, size_bytes, "float32")])

    for node in cases[1]:
        smaller: tuple[Timing, float] | None = None
        for count in reversed(list(cases)):
            case, own = cases[count][node], batching.into(count)
            share = math.ceil(own.example / count) / own.example
            if measured.get(case, NO_KERNEL) != NO_KERNEL:
                timing = measured[case]
                smaller = timing, share
            elif smaller is not None:
                timing = _scaled(*smaller, share, measured.get(cases[1][node], NO_KERNEL))
            else:
                timing = timer.estimate(case)
            if own.is_main(node):
                # Micro-batches differ by a row at most, and the case is for the larger ones.
                mean = 1 / (count * share)
                timing = Timing(mean * timing.forward_s, mean * timing.backward_s, timing.host_s)
            if node in own.causal:
                timing = _with_carrying(timing, program, own.divisions[node], count, move_s)
            sums = list(_sums(program, own, node, count))
            sums_s = sum(often * move_s(size_bytes) for often, size_bytes in sums)
            host_s = timing.host_s and timing.host_s + LAUNCH_HOST_S * sum(often for often, _ in sums)
            timings[count][node] = Timing(timing.forward_s, timing.backward_s + sums_s, host_s)
    lacking = frozenset(
        node for each in cases.values() for node, case in each.items() if measured.get(case) == NO_KERNEL
    )
    return DeviceProfile({node: footprint(case, timer.device) for node, case in cases[1].items()}, timings, lacking)


def _scaled(small: Timing, small_share: float, share: float, whole: Timing) -> Timing:
    """The timing for ``share`` of the batch: on the line from a smaller share's to the whole's, or in proportion."""
    if whole == NO_KERNEL or small_share == 1:
        return Timing(share / small_share * small.forward_s, share / small_share * small.backward_s, small.host_s)
    weight = max(share - small_share, 0) / (1 - small_share)
    return Timing(*(low + weight * (high - low) for low, high in zip(small, whole, strict=True)))


def _with_carrying(
    timing: Timing, program: Program, division: Division, count: int, move_s: Callable[[int], float]
) -> Timing:
    """Add the copy of a part's keys behind the earlier ones, and the sum of their gradients from the later parts."""
    forward_s, backward_s, host_s = timing
    for carry in division.carried:
        read_bytes = carry.size_bytes if carry.prefix.padded else carry.size_bytes * (count + 1) // (2 * count)
        repeat_s = move_s((1 + carry.prefix.repeats) * read_bytes) if carry.prefix.repeats > 1 else 0.0
        is_differentiable = program.training and info(carry.operand).requires_grad
        forward_s += move_s(2 * carry.size_bytes // count) + repeat_s
        backward_s += is_differentiable * (move_s(3 * read_bytes) + repeat_s)
        host_s += bool(host_s) * (1 + is_differentiable) * _CARRY_HOST_S
    return Timing(forward_s, backward_s, host_s)


def token_costs(batching: Batching, profiles: Sequence[DeviceProfile]) -> TokenCosts | None:
    """How a part's time grows with its tokens, from the times of the whole call and of the smallest parts."""
    if (tokens := batching.tokens) is None:
        return None
    count = max(profiles[0].timings)

    def time_s(nodes: Sequence[Node], count: int) -> float:
        timings = (profile.timings[count].get(node, Timing()) for profile in profiles for node in nodes)
        return sum(each.forward_s + each.backward_s for each in timings)

    divided = [node for node in tokens.divisions if count == 1 or batching.into(count).is_main(node)]
    others = [node for node in divided if node not in tokens.causal]
    fixed_s = max(count * time_s(others, count) - time_s(others, 1), 0.0) / max(count - 1, 1)
    token_s = max(time_s(others, 1) - fixed_s, 0.01 * fixed_s, 1e-12) / tokens.example
    # On the whole call, attention with a mask computes every pair of tokens, and without one only half of them.
    fused = [node for node, each in tokens.causal.items() if each.division.is_fused_attention]
    pairs_s = sum(time_s([node], 1) * (1 + arguments(node)["is_causal"]) for node in fused)
    # Without a second size to compare with, the call is short, and most of its time goes to reading the weights.
    overhead = (
        batching.example * fixed_s / token_s if count > 1 else max(USUAL_OVERHEAD, batching.example * tokens.example)
    )
    return TokenCosts(batching.example, tokens.example, overhead, pairs_s / tokens.example**2 / token_s)


def _sums(program: Program, batching: Batching, node: Node, count: int) -> Iterator[tuple[float, int]]:
    """The additions of gradients from a tensor's several users, and from several micro-batches.

    Each is the share of the micro-batches that need it, and the bytes that it moves.
    """
    division = batching.divisions[node] if batching.is_main(node) else None
    for operand in node.all_input_nodes if program.training else ():
        if "tensor" not in operand.meta or not info(operand).requires_grad:
            continue
        shared = division is None or operand not in division.operands
        size_bytes = info(operand).size_bytes // (1 if shared else count)
        if node is not next(iter(operand.users)):
            yield 1.0, 3 * size_bytes
        if shared and division is not None:
            # A weight's gradient that is multiplied straight into its sum costs only one more read of that sum.
            yield (count - 1) / count, size_bytes * (1 if operand is trained_weight(node, batching.divisions) else 3)
