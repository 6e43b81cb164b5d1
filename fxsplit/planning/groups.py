"""Chooses whether devices work as groups. To the solver a group is one device, so it also finds pipelines of them."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, permutations
from typing import get_args

from torch.fx import Node

from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.capture.program import Program, info, infos
from fxsplit.errors import DoesNotFitError
from fxsplit.lower.builder import is_known_to_draw
from fxsplit.lower.partition import homes_in
from fxsplit.measure.formulation import Step
from fxsplit.measure.profile import DeviceProfile
from fxsplit.measure.shards.costs import GroupCosts
from fxsplit.measure.timing_cache import Timing
from fxsplit.options import Options
from fxsplit.passes.batching import Batching
from fxsplit.passes.placements import WHOLE, bounds
from fxsplit.passes.shards.sharding import Sharding, as_one_microbatch, find_sharding
from fxsplit.planning.step import eager_reason
from fxsplit.plans import Plan
from fxsplit.solve import Axis, Goal, Group, Problem, Solution, Stage

#: Groups must be predicted to be this many times faster. They load the links more, which may share a bus.
_GAIN = 1.05
#: Pipelines of groups are tried if the best so far is this many times slower than the devices' speeds allow.
_POOR = 1.25
#: The copies from two homes overlap a little, so only this share of their time is sure.
_BORROWING_SHARE = 0.7


def must_shard(step: Step, options: Options, keep: Plan | None) -> bool:
    """Whether no plan without groups may be made."""
    if keep is not None:
        return bool(keep.solution.problem.groups)
    return options.shard is True and len(options.devices) > 1 and not eager_reason(step.program, options)


@dataclass
class Grouping:
    """Places one step on groups. ``problems`` are its own on single devices, by count of micro-batches from 1."""

    step: Step
    problems: Sequence[Problem]
    profiles: Sequence[DeviceProfile]
    options: Options

    def required(self, goal: Goal, keep: Plan | None) -> Solution:
        """All devices in one group, or in the groups of ``keep``."""
        groups = [each.devices for each in keep.solution.problem.groups] if keep else [self._ordered(self._usable)]
        # A single group gains nothing from micro-batches, unless they are asked for.
        problems = self._divisible if len(groups) > 1 else self._divisible[-1 if self.options.microbatches else 0 :][:1]
        try:
            return self._best(groups, problems, goal, math.inf, keep)
        except DoesNotFitError as error:
            if self.options.shard is not True:
                raise
            advice = 'With shard=True each device borrows the weights, and none is offloaded. Try shard="auto".'
            raise DoesNotFitError(f"{error} {advice}", error.needed_bytes, error.available_bytes) from None

    def better_than(self, rival: Solution | None, goal: Goal) -> Solution | None:
        """Groups that are clearly faster than ``rival`` or, if nothing else fits, any that fit."""
        program, options, best = self.step.program, self.options, None
        is_by_hand = options.split_at or options.pin or options.microbatches or (rival and goal.objective == "memory")
        # Each step of a generation would run on one device at a time, wherever its weights happen to be.
        is_generation = bool(program.cache_bytes) and not program.training
        if options.shard is False or is_by_hand or is_generation or eager_reason(program, options):
            return None
        if rival is None and not self._has_room():
            return None
        limit_s = _time_s(rival) / _GAIN if rival else math.inf
        for groups, problems in self._layouts():
            if len(groups) > 1 and limit_s < _POOR * self._bound_s(self._usable, 1):
                break
            devices = [at for group in groups for at in group]
            if self._bound_s(devices, len(groups[0])) < limit_s and self._borrowing_s(groups) < limit_s:
                with contextlib.suppress(DoesNotFitError):
                    found = self._best(groups, problems, replace(goal, advises=False), limit_s, None)
                    if _time_s(found) < limit_s and any(group.axis for group in found.problem.groups):
                        best, limit_s = found, _time_s(found) / 1.01
        return best

    def as_planned(self, plan: Plan) -> Problem:
        """The step on the groups of ``plan``, which may be for another call."""
        (problem,), groups = self.problems, plan.solution.problem.groups
        return _with_groups(
            problem, [self._costs(problem, each, self._homes(each.devices, 1, plan)) for each in groups]
        )

    def _layouts(self) -> Iterator[tuple[list[tuple[int, ...]], Sequence[Problem]]]:
        """One group of the fastest few devices, and then groups of equal size, in the order of the user's list."""
        usable = self._usable
        fastest = sorted(usable, key=lambda at: self._alone_s[at])
        times_s = [*(self._alone_s[at] for at in fastest), math.inf]
        for size in range(len(usable), 1, -1):
            # Each try takes a simulation, so among equal devices only powers of two get one.
            if size.bit_count() == 1 or times_s[size] > _POOR * times_s[size - 1]:
                yield [self._ordered(fastest[:size])], [self._whole]
        for size in (size for size in range(len(usable) // 2, 1, -1) if len(usable) % size == 0):
            problems = [each for each in self._divisible if 1 < each.microbatches <= self.step.batching.example / size]
            yield (
                [self._ordered(usable[at : at + size]) for at in range(0, len(usable), size)],
                [self._whole, *problems],
            )

    def _best(
        self,
        groups: Sequence[tuple[int, ...]],
        problems: Sequence[Problem],
        goal: Goal,
        limit_s: float,
        keep: Plan | None,
    ) -> Solution:
        """Takes the fastest axis that fits. Shares follow the devices' speeds, or their memory if they must."""
        if len(groups) == 1 and keep is None:
            goal = replace(goal, stages=(Stage(groups[0][0], tuple(range(len(self.step.sites)))),))
        homes = [self._homes(group, len(groups), keep) for group in groups]
        failure = DoesNotFitError("No group of devices is fast enough.")
        for by_memory in (1.0,) if goal.objective == "memory" else (0.0, 0.5, 1.0):
            tried = []
            for axis in self._axes or [None]:
                shared = [Group(group, self._shares(group, axis, by_memory), axis) for group in groups]
                able = [each for each in problems if each.microbatches == 1 or axis == "samples"] or [self._whole]
                tried.append(
                    [(at, [self._costs(at, *pair) for pair in zip(shared, homes, strict=True)]) for at in able]
                )
            for costs in sorted(tried, key=lambda each: each[0][1][0].time_s) if len(tried) > 1 else tried:
                if len(groups) == 1 and costs[0][1][0].time_s >= limit_s:
                    break
                try:
                    found = solve.solve([_with_groups(*each) for each in costs], goal)
                except DoesNotFitError as error:
                    failure = error
                    continue
                gap = max(1 - self._bound_s(self._usable, 1) / (_time_s(found) or 1.0), 0.0)
                return replace(found, gap=gap, alone_s=solve.alone_s(self._whole, goal))
        raise failure

    def _costs(self, problem: Problem, group: Group, homes: Sequence[int]) -> GroupCosts:
        sharding = self._sharding(group.axis, problem.microbatches > 1)
        is_synchronous = [device.is_cpu_worker for device in self.options.devices]
        return GroupCosts(self.step, problem, self.profiles, is_synchronous, group, homes, sharding)

    def _sharding(self, axis: Axis | None, is_pipelined: bool) -> Sharding:
        if (axis, is_pipelined) not in self._shardings:
            program, batching = self.step.program, self.step.batching if is_pipelined else self._one_microbatch
            stages = dict.fromkeys(program.ops, 0)
            self._shardings[axis, is_pipelined] = find_sharding(
                program, axis, batching, stages, self.options.keep_together
            )
        return self._shardings[axis, is_pipelined]

    def _shares(self, group: Sequence[int], axis: Axis | None, by_memory: float) -> tuple[float, ...]:
        divided = self._sharding(axis, False).divisions
        speeds = [1 / (self._work_s(at, divided) or 1.0) for at in group]
        rooms = [self._whole.devices[at].capacity_bytes + 1 for at in group]
        pairs = zip(speeds, rooms, strict=True)
        return tuple(round((1 - by_memory) * a / sum(speeds) + by_memory * b / sum(rooms), 4) for a, b in pairs)

    def _homes(self, group: Sequence[int], laps: int, keep: Plan | None) -> list[int]:
        """Each site's device in the group: runs of sites by the devices' memory, ``laps`` times round the group.

        With a lap for each group, any stage finds its weights spread over all its devices.
        """
        if keep is not None:
            return [group.index(home) if home in group else 0 for home in homes_in(keep, self.step.sites)]
        rooms = list(accumulate(self._whole.devices[at].capacity_bytes + 1 for at in group))
        sizes = [_plain(site).memory.lasting_bytes for site in self._whole.sites]
        middles = ((end - size / 2) / max(sum(sizes), 1) for size, end in zip(sizes, accumulate(sizes), strict=True))
        homes = [sum(min(laps * at, laps - 1e-9) % 1 * rooms[-1] > end for end in rooms[:-1]) for at in middles]
        for first, *others in self._whole.ties:
            for site in others:
                homes[site] = homes[first]
        return homes

    def _ordered(self, devices: Sequence[int]) -> tuple[int, ...]:
        """The device with the inputs comes first, since results are gathered on the first."""
        return tuple(sorted(devices, key=lambda at: (at != self._whole.home, at)))

    def _bound_s(self, devices: Sequence[int], size: int) -> float:
        """No groups of this ``size`` are faster than their devices together, or than their Python."""
        host_s = size * sum(_plain(site).host_s for site in self._whole.sites) if size > 1 else 0.0
        return max(1 / sum(1 / (self._alone_s[at] or 1e-9) for at in devices), host_s)

    def _borrowing_s(self, groups: Sequence[Sequence[int]]) -> float:
        """About the least time that borrowed weights take. They leave one home after another, for each micro-batch."""
        fastest = max(self._whole.links[a][b].bytes_per_s for group in groups for a, b in permutations(group, 2))
        return _BORROWING_SHARE * self._borrowed_bytes / fastest * min(2 / len(groups), 1)

    @cached_property
    def _borrowed_bytes(self) -> int:
        """What divided ops read whole, and its gradients, along the axis that has the least of that."""

        def along(axis: Axis | None) -> int:
            sharding = self._sharding(axis, False)
            divided = sharding.divisions.items()
            read = {at for node, division in divided for at in node.all_input_nodes if division.of(at) == WHOLE}
            whole = (each for at in read if not sharding.share_of(at) for each in infos(at))
            return sum(each.size_bytes * (1 + (each.requires_grad and self._whole.training)) for each in whole)

        return min(map(along, self._axes), default=0)

    def _has_room(self) -> bool:
        """Shards spread memory more evenly than stages can, but need no less in all."""
        costs = map(_plain, self._whole.sites)
        least = Memory.total([cost.recomputing if self._whole.training else cost.memory for cost in costs])
        room_bytes = sum(self._whole.devices[at].capacity_bytes for at in self._usable)
        return least.lasting_bytes + max(least.activations, least.transient) <= room_bytes

    def _work_s(self, device: int, nodes: Mapping[Node, object]) -> float:
        timings = self.profiles[device].timings[1]
        return sum(sum(timings.get(node, Timing())[:2]) for node in nodes)

    @cached_property
    def _axes(self) -> list[Axis | None]:
        """Those that divide a good part of what any does."""
        if _may_be_repeated(self.step.program):
            return []
        work_s = Counter({axis: self._work_s(0, self._sharding(axis, False).divisions) for axis in get_args(Axis)})
        axes = [axis for axis, time_s in work_s.items() if 2 * time_s > max(work_s.values())]
        # Samples need the fewest exchanges, so nothing else is tried if there are enough of them.
        return axes[:1] if "samples" in axes and self._has_samples_for_all else axes

    @cached_property
    def _has_samples_for_all(self) -> bool:
        """Whether whole samples can be shared so that no device has much more than its speed allows."""
        node, share = next(iter(next(iter(self._sharding("samples", False).divisions.values())).shares.items()))
        samples = info(node).example[share.dim] // (share.inner if isinstance(share.inner, int) else 1)
        shares = self._shares(self._usable, "samples", 0.0)
        pairs = zip(bounds(samples, shares), shares, strict=True)
        return all(stop - start <= _POOR * samples * own for (start, stop), own in pairs)

    @cached_property
    def _usable(self) -> list[int]:
        devices, sites = self.options.devices, self._whole.sites
        has_kernels = (
            self.options.shard is True or all(site.costs[at] for site in sites) for at in range(len(devices))
        )
        return [at for at, is_able in enumerate(has_kernels) if is_able and devices[at].backend.runs_python]

    @cached_property
    def _alone_s(self) -> dict[int, float]:
        costs = {at: list(filter(None, (site.costs[at] for site in self._whole.sites))) for at in self._usable}
        return {at: sum(cost.forward_s + cost.backward_s for cost in each) for at, each in costs.items()}

    @cached_property
    def _divisible(self) -> list[Problem]:
        """A group cannot divide the micro-batches of a sequence again."""
        return [each for each in self.problems if each.microbatches <= max(self.step.batching.example, 1)]

    @cached_property
    def _one_microbatch(self) -> Batching:
        return as_one_microbatch(self.step.program)

    @cached_property
    def _shardings(self) -> dict[tuple[Axis | None, bool], Sharding]:
        return {}

    @property
    def _whole(self) -> Problem:
        return self.problems[0]


def _may_be_repeated(program: Program) -> bool:
    """Whether the call draws random numbers in train mode without gradients. Such a call runs unsharded."""
    draws = map(is_known_to_draw, program.ops)
    return not program.training and any(call.module.training for call in program.calls) and any(draws)


def _plain(site: solve.SiteCosts) -> solve.Cost:
    return next(filter(None, site.costs))


def _time_s(solution: Solution) -> float:
    return solve.evaluate(solution.problem, solution.stages).step_time_s


def _with_groups(problem: Problem, groups: Sequence[GroupCosts]) -> Problem:
    """Only a group's first device may be given a stage."""
    by_first = {each.group.devices[0]: each.by_site for each in groups}
    sites = tuple(
        replace(site, costs=tuple(by_first[at][index] if at in by_first else None for at in range(len(site.costs))))
        for index, site in enumerate(problem.sites)
    )
    return replace(problem, sites=sites, groups=tuple(replace(each.group, traffic=each.traffic) for each in groups))
