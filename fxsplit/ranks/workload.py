"""States a measured model as placement problems for one mesh, in which a device stands for the ranks of a stage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cost_models.collectives import all_reduce_s
from cost_models.link import Link
from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.ranks.mesh import Mesh, Topology
from fxsplit.ranks.site_chain import SiteTraits

#: The whole model on one rank, for each number of micro-batches.
Measured = Mapping[int, solve.Problem]

_PER_WEIGHT = ("weights", "gradients", "optimizer", "update")


class Workload:
    """A model on a job's ranks. ``measured`` has an entry for each kind of rank."""

    def __init__(self, measured: Sequence[Measured], traits: Sequence[SiteTraits], topology: Topology) -> None:
        self._measured, self._traits, self._topology = measured, traits, topology
        self._example = next(iter(measured[0].values()))
        self.counts = sorted(measured[0])
        self._rank_costs, self._stage_links = cache(self._find_rank_costs), cache(self._find_stage_links)
        change = np.zeros(len(traits), int)
        for value in self._example.values:
            change[[value.producer, max(value.consumers)]] += value.size_bytes, -value.size_bytes
        self._narrowest_cut_bytes = int(min(change.cumsum()[:-1], default=0))

    def problem(self, mesh: Mesh, count: int) -> solve.Problem:
        """The step's pipelined part, at ``count`` micro-batches. ``gradients_s`` comes on top."""
        by_stage = self._by_stage(mesh, count)
        costs = {each: [_with_dp(cost, mesh) for cost in each.sites] for each in set(by_stage)}
        columns = zip(self._example.sites, zip(*map(costs.get, by_stage), strict=True), strict=True)
        return self._problem(mesh, count, [replace(site, costs=own) for site, own in columns], self._example.values)

    def ideal_problem(self, mesh: Mesh, count: int) -> solve.Problem:
        """As if the model could be cut anywhere, and as cheaply as at its narrowest: site k is stage k's fair share."""
        totals = [each.total for each in self._by_stage(mesh, count)]
        speeds = [1 / max(_time_s(total), 1e-12) for total in totals]
        shares = [_with_dp(_scaled(totals[at], speed / sum(speeds)), mesh) for at, speed in enumerate(speeds)]
        sites = [solve.SiteCosts("", (share,) * mesh.pp) for share in shares]
        values = [solve.Value(stage - 1, (stage,), self._narrowest_cut_bytes) for stage in range(1, mesh.pp)]
        return self._problem(mesh, count, sites, values)

    def gradients_s(self, mesh: Mesh, memory: Sequence[Memory]) -> float:
        """The collectives over ``dp`` and over tied weights, if a rank of each stage holds ``memory``.

        They come when the pipeline is empty, and all stages do theirs at the same time.
        """
        times_s, calls = [], 1 if mesh.sharded else sum(each.trained_tensors for each in self._traits) / mesh.pp
        for stage, held in enumerate(memory):
            # fully_shard gathers the weights and scatters the gradients: half an all-reduce each, less its own shards.
            size_bytes = (held.weights + held.gradients) / (1 + 1 / mesh.dp) / 2 if mesh.sharded else held.gradients
            link = self._topology.link(mesh.ranks_of(stage)[0], mesh.ranks_of(stage)[-1], at_once=mesh.tp)
            times_s.append(all_reduce_s(link, mesh.dp, size_bytes, calls))
        tied_bytes = sum(each.tied_bytes for each in self._traits) * self._example.training * (mesh.pp > 1)
        return max(times_s) + (all_reduce_s(self._stage_links(mesh)[0][-1], 2, tied_bytes) if tied_bytes else 0.0)

    def _problem(
        self, mesh: Mesh, count: int, sites: Iterable[solve.SiteCosts], values: Iterable[solve.Value]
    ) -> solve.Problem:
        devices = tuple(self._device(mesh.ranks_of(stage)) for stage in range(mesh.pp))
        problem = solve.Problem(tuple(sites), tuple(values), devices, self._stage_links(mesh), count, in_order=True)
        if not self._example.training:
            return replace(problem, schedule="inference")
        # torch's 1F1B needs a micro-batch for each stage.
        return replace(problem, schedule="1f1b" if count >= mesh.pp else "flush")

    def _device(self, ranks: range) -> solve.DeviceSpec:
        name = f"ranks {ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
        capacity_bytes = min(self._topology.ranks[rank].capacity_bytes for rank in ranks)
        return solve.DeviceSpec(name, capacity_bytes, self._topology.estimated)

    def _find_stage_links(self, mesh: Mesh) -> tuple[tuple[Link, ...], ...]:
        stages, link = list(map(mesh.ranks_of, range(mesh.pp))), self._topology.link
        return tuple(tuple(link(min(a[0], b[0]), max(a[-1], b[-1]), len(a)) for b in stages) for a in stages)

    def _by_stage(self, mesh: Mesh, count: int) -> list[_RankCosts]:
        found: list[_RankCosts] = []
        for ranks in map(mesh.ranks_of, range(mesh.pp)):
            kinds = frozenset(self._topology.ranks[rank].kind for rank in ranks)
            link = self._topology.link(ranks[0], ranks[mesh.tp - 1])
            found.append(self._rank_costs(kinds, count, mesh.tp, link, copies_ties=bool(found)))
        return found

    def _find_rank_costs(self, kinds: frozenset[int], count: int, tp: int, link: Link, copies_ties: bool) -> _RankCosts:
        """For a rank among others of ``kinds``, whose group of ``tp`` ranks is joined by ``link``."""
        by_kind = ([site.costs[0] for site in self._measured[kind][count].sites] for kind in sorted(kinds))
        # The ranks of a stage wait for each other, so the slowest counts.
        slowest = [max(each, key=_time_s) for each in zip(*by_kind, strict=True)]
        divided = [_with_tp(cost, traits, tp, count) for cost, traits in zip(slowest, self._traits, strict=True)]
        whole = _total(divided)
        # If a rank's Python thread takes longer to issue the ops than its device takes to run them, it sets the pace.
        pace = max(sum(cost.host_s for cost in slowest) / max(_time_s(whole), 1e-12), 1.0)
        sites = []
        for cost, traits in zip(divided, self._traits, strict=True):
            sums_s = [all_reduce_s(link, tp, sum(each) / count, len(each)) for each in traits.summed_bytes]
            tied_share = copies_ties * traits.tied_bytes / max(whole.memory.weights, 1)
            copy = Memory(**_share(whole.memory, tied_share, _PER_WEIGHT))
            forward_s, backward_s = pace * cost.forward_s + sums_s[0], pace * cost.backward_s + sums_s[1]
            sites.append(solve.Cost(forward_s, backward_s, 0.0, 0.0, cost.memory + copy, cost.recomputing + copy))
        return _RankCosts(sites, _total(sites))


@dataclass(frozen=True, eq=False)
class _RankCosts:
    """What each site would cost one rank, before ``dp`` shards anything."""

    sites: Sequence[solve.Cost]
    total: solve.Cost


def _with_tp(cost: solve.Cost, traits: SiteTraits, tp: int, count: int) -> solve.Cost:
    shares = traits.time_share, traits.weight_share, traits.activation_share
    time, weights, activations = (1 - share + share / tp for share in shares)
    memory, recomputing = (
        replace(held, **_share(held, weights, _PER_WEIGHT), **_share(held, activations, ("activations", "undivided")))
        for held in (cost.memory, cost.recomputing)
    )
    # Work on the whole batch holds up only its own rank, so it is spread over that rank's micro-batches.
    forward_s, backward_s = (time * (each + cost.serial_s / (2 * count)) for each in (cost.forward_s, cost.backward_s))
    return solve.Cost(forward_s, backward_s, memory=memory, recomputing=recomputing)


def _with_dp(cost: solve.Cost, mesh: Mesh) -> solve.Cost:
    def sharded(held: Memory) -> Memory:
        """During a step the stage's weights and gradients are whole, beside the shards that last."""
        shards = Memory(**_share(held, 1 / mesh.dp, _PER_WEIGHT))
        return replace(held + shards, optimizer=shards.optimizer, update=max(shards.update, held.gradients))

    return replace(cost, memory=sharded(cost.memory), recomputing=sharded(cost.recomputing)) if mesh.sharded else cost


def _time_s(cost: solve.Cost) -> float:
    return cost.forward_s + cost.backward_s


def _share(held: Memory, share: float, kinds: Iterable[str]) -> dict[str, int]:
    return {kind: int(share * getattr(held, kind)) for kind in kinds}


def _total(costs: Sequence[solve.Cost]) -> solve.Cost:
    return solve.Cost(
        forward_s=sum(cost.forward_s for cost in costs),
        backward_s=sum(cost.backward_s for cost in costs),
        memory=Memory.total([cost.memory for cost in costs]),
        recomputing=Memory.total([cost.recomputing for cost in costs]),
    )


def _scaled(cost: solve.Cost, share: float) -> solve.Cost:
    memory, recomputing = (Memory(**_share(held, share, vars(held))) for held in (cost.memory, cost.recomputing))
    return solve.Cost(share * cost.forward_s, share * cost.backward_s, memory=memory, recomputing=recomputing)
