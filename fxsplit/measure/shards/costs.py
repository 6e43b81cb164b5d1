"""States what each site costs on one group, for the solver."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch.fx import Node

from cost_models.memory import Memory
from fxsplit.capture.program import info
from fxsplit.measure.formulation import Step
from fxsplit.measure.profile import DeviceProfile
from fxsplit.measure.shards.events import Begin, Event, Pass
from fxsplit.measure.shards.footprints import held_by
from fxsplit.measure.shards.timeline import Timeline, Times
from fxsplit.passes.regions import checkpoint_regions, recompute_regions
from fxsplit.passes.shards.sharding import Sharding
from fxsplit.solve import Cost, Group, Problem, Traffic


@dataclass
class GroupCosts:
    """Each figure is worked out when it is first read, so a group that is too slow costs little.

    Attributes:
        problem: The step on single devices. ``profiles`` and ``is_synchronous`` are for all its devices.
        homes: For each site, the position in the group of the device that holds its weights.
    """

    step: Step
    problem: Problem
    profiles: Sequence[DeviceProfile]
    is_synchronous: Sequence[bool]
    group: Group
    homes: Sequence[int]
    sharding: Sharding

    @property
    def time_s(self) -> float:
        """For one micro-batch through all sites."""
        forward_s, backward_s, host_s = (sum(each.values()) for each in self._times[:3])
        return max(forward_s + backward_s, host_s)

    @cached_property
    def traffic(self) -> tuple[Traffic, ...]:
        counts, sizes = Counter[str](), Counter[str]()
        for copies in (each.copies for each in self._events if isinstance(each, Begin) and each.copies.pieces):
            times = self.problem.microbatches * (1 + copies.has_gradient)
            counts[copies.kind] += times
            sizes[copies.kind] += times * int(sum(copies.pieces.values()))
        return tuple(Traffic(kind, counts[kind], size_bytes) for kind, size_bytes in sizes.most_common())

    @cached_property
    def by_site(self) -> list[Cost]:
        program, times, costs = self.step.program, self._times, []
        plain = recomputing = self._memory(self._events, checkpoint_regions(program))
        if program.training:
            regions = recompute_regions(program, [site for site in self.step.sites if site.nodes])
            recomputing = self._memory(list(self._pass.events(self._nodes, regions)), regions)
        for index, site in enumerate(self.step.sites):
            forward_s, backward_s, host_s = (float(sum(each.get(at, 0.0) for at in site.nodes)) for each in times[:3])
            busy_s = sum((times.busy_s[node] for node in site.nodes), np.zeros(len(self.group.devices))).tolist()
            held = zip(busy_s, plain[index], recomputing[index], strict=True)
            members = tuple(Cost(time_s, memory=memory, recomputing=less) for time_s, memory, less in held)
            own = replace(members[0], forward_s=forward_s, backward_s=backward_s, host_s=host_s, members=members)
            costs.append(replace(own, serial_s=self._alone(index).serial_s, home=self.homes[index]))
        return costs

    def _memory(self, events: Sequence[Event], regions: Mapping[Node, int]) -> list[list[Memory]]:
        """For each site, what each device holds. Weights, and what is made for the whole batch, are at its home."""
        count, footprints = self.problem.microbatches, self.profiles[self.group.devices[0]].footprints
        held = held_by(self.step.program, self.sharding, events, footprints, regions, count) if events else None
        nothing, memories = np.zeros(len(self.group.devices)), []
        for index, site in enumerate(self.step.sites):
            nodes = [node for node in site.nodes if held and node in held.transient]
            kept = sum((held.kept[node] for node in nodes), nothing) * count if held else nothing
            transient = np.max([nothing, *(held.transient[node] for node in nodes)], 0) if held else nothing
            own = [Memory(activations=int(a), transient=int(b)) for a, b in zip(kept, transient, strict=True)]
            alone = self._alone(index).memory
            whole_bytes = alone.undivided * (count > 1)
            own[self.homes[index]] += replace(alone, activations=whole_bytes, undivided=whole_bytes, transient=0)
            memories.append(own)
        memories[0] = [own + more for own, more in zip(memories[0], self._of_exchanges, strict=True)]
        return memories

    @cached_property
    def _of_exchanges(self) -> list[Memory]:
        """Each device's side streams keep a pool for two arrivals. The inputs' gradients are joined from pieces."""
        largest, gradients = np.zeros((2, len(self.group.devices)))
        for copies in (each.copies for each in self._events if isinstance(each, Begin)):
            between = copies.between
            largest = np.max([largest, between.sum(0), between.sum(1) * copies.has_gradient], 0)
            if copies.has_gradient and copies.source in self.step.program.inputs:
                gradients[0] += between.sum() + info(copies.source).size_bytes
        pairs = zip(largest, gradients, strict=True)
        return [Memory(copies=int(2 * each), activations=int(more), undivided=int(more)) for each, more in pairs]

    def _alone(self, site: int) -> Cost:
        costs = self.problem.sites[site].costs
        return costs[self.group.devices[self.homes[site]]] or next(filter(None, costs))

    @cached_property
    def _times(self) -> Times:
        devices, problem = self.group.devices, self.problem
        links = [[problem.links[source][target] for target in devices] for source in devices]
        profiles, is_synchronous = [self.profiles[at] for at in devices], [self.is_synchronous[at] for at in devices]
        timeline = Timeline(self.step.program, self.sharding, profiles, links, is_synchronous, problem.microbatches)
        return timeline.times(self._events)

    @cached_property
    def _events(self) -> list[Event]:
        return list(self._pass.events(self._nodes, checkpoint_regions(self.step.program)))

    @cached_property
    def _nodes(self) -> list[Node]:
        ops = self.step.program.ops
        return list(filter(self.step.batching.is_main, ops)) if self.problem.microbatches > 1 else ops

    @cached_property
    def _pass(self) -> Pass:
        program, sites = self.step.program, list(zip(self.step.sites, self.step.weights, self.homes, strict=True))
        holders = {name: home for _, weights, home in sites for name in weights}
        homes = {node: holders.get(node.target, 0) for node in program.graph.nodes}
        homes |= {node: home for site, _, home in sites for node in site.nodes}
        return Pass(program, self.sharding, homes, self.group.shares, self.problem.microbatches)
