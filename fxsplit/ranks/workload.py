"""States a measured model as placement problems for one mesh, in which a device stands for the ranks of a stage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from cost_models.collectives import all_reduce_s
from cost_models.link import Link
from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.ranks.mesh import Mesh, Topology
from fxsplit.ranks.traits import SiteTraits

#: The whole model on one rank, for each number of micro-batches.
Measured = Mapping[int, solve.Problem]


@dataclass(frozen=True)
class Arrangement:
    """A mesh, and whether its replicas shard their weights."""

    mesh: Mesh
    sharded: bool = False


class Workload:
    """A model on a job's ranks. ``measured`` has an entry for each kind of rank."""

    def __init__(self, measured: Sequence[Measured], traits: Sequence[SiteTraits], topology: Topology) -> None:
        self._measured, self._traits, self._topology = measured, traits, topology
        self._example = next(iter(measured[0].values()))
        self.counts = sorted(measured[0])
        self._rank_costs, self._stage_links = cache(self._find_rank_costs), cache(self._find_stage_links)

    def problem(self, arrangement: Arrangement, count: int) -> solve.Problem:
        """The step's pipelined part, at ``count`` micro-batches. ``gradients_s`` comes on top."""
        by_stage = [self._on_stage(arrangement.mesh, stage, count) for stage in range(arrangement.mesh.pp)]
        costs = {each: [_with_dp(cost, arrangement) for cost in each.sites] for each in set(by_stage)}
        columns = zip(self._example.sites, zip(*map(costs.get, by_stage), strict=True), strict=True)
        sites = [replace(site, costs=own) for site, own in columns]
        return self._problem(arrangement.mesh, count, sites, self._example.values)

    def ideal_problem(self, arrangement: Arrangement, count: int) -> solve.Problem:
        """As if the model could be cut anywhere, and as cheaply as at its narrowest: site k is stage k's fair share."""
        stages = range(arrangement.mesh.pp)
        totals = [self._on_stage(arrangement.mesh, stage, count).total for stage in stages]
        speeds = [1 / max(total.forward_s + total.backward_s, 1e-12) for total in totals]
        shares = [_scaled(total, speed / sum(speeds)) for total, speed in zip(totals, speeds, strict=True)]
        sites = [
            solve.SiteCosts("", tuple(_with_dp(share, arrangement) if at == stage else None for at in stages))
            for stage, share in enumerate(shares)
        ]
        values = [solve.Value(stage - 1, (stage,), self._narrowest_cut_bytes) for stage in stages[1:]]
        return self._problem(arrangement.mesh, count, sites, values)

    def gradients_s(self, arrangement: Arrangement, stages: Sequence[solve.Stage] = ()) -> float:
        """The collectives over ``dp`` and over tied weights, which come when the pipeline is empty.

        The stages do theirs at the same time. Without ``stages``, each is taken to have an equal share.
        """
        mesh, times_s = arrangement.mesh, []
        for stage in range(mesh.pp):
            costs, ranks = self._on_stage(mesh, stage, self.counts[0]), mesh.ranks_of(stage)
            sites, share = (stages[stage].sites, 1.0) if stages else (range(len(self._traits)), 1 / mesh.pp)
            held = Memory.total([costs.sites[site].memory for site in sites]) if stages else costs.total.memory
            if arrangement.sharded:
                # fully_shard gathers the weights and scatters the gradients, each in one call: half an all-reduce each.
                size_bytes, calls = (held.weights + held.gradients) / 2, 1.0
            else:
                size_bytes, calls = held.gradients, share * sum(self._traits[site].trained_tensors for site in sites)
            link = self._topology.link(ranks[0], ranks[-1], at_once=mesh.tp)
            times_s.append(all_reduce_s(link, mesh.dp, share * size_bytes, calls))
        tied_bytes = sum(each.tied_bytes for each in self._traits) * self._example.training * (mesh.pp > 1)
        return max(times_s) + (all_reduce_s(self._stage_links(mesh)[0][-1], 2, tied_bytes) if tied_bytes else 0.0)

    def _problem(
        self, mesh: Mesh, count: int, sites: Iterable[solve.SiteCosts], values: Iterable[solve.Value]
    ) -> solve.Problem:
        return solve.Problem(
            sites=tuple(sites),
            values=tuple(values),
            devices=tuple(self._device(mesh.ranks_of(stage)) for stage in range(mesh.pp)),
            links=self._stage_links(mesh),
            microbatches=count,
            schedule=mesh.training_schedule(count) if self._example.training else "inference",
            in_order=True,
        )

    def _device(self, ranks: range) -> solve.DeviceSpec:
        name = f"ranks {ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
        capacity_bytes = min(self._topology.ranks[rank].capacity_bytes for rank in ranks)
        return solve.DeviceSpec(name, capacity_bytes, self._topology.estimated)

    def _find_stage_links(self, mesh: Mesh) -> tuple[tuple[Link, ...], ...]:
        def link(earlier: int, later: int) -> Link:
            ranks = mesh.ranks_of(earlier)
            return self._topology.link(ranks[0], mesh.ranks_of(later)[-1], at_once=len(ranks))

        return tuple(tuple(link(min(a, b), max(a, b)) for b in range(mesh.pp)) for a in range(mesh.pp))

    @cached_property
    def _narrowest_cut_bytes(self) -> int:
        change = np.zeros(len(self._example.sites), int)
        for value in self._example.values:
            change[[value.producer, max(value.consumers)]] += value.size_bytes, -value.size_bytes
        return int(min(change.cumsum()[:-1], default=0))

    def _on_stage(self, mesh: Mesh, stage: int, count: int) -> _RankCosts:
        ranks = mesh.ranks_of(stage)
        kinds = frozenset(self._topology.ranks[rank].kind for rank in ranks)
        link = self._topology.link(ranks[0], ranks[mesh.tp - 1])
        return self._rank_costs(kinds, count, mesh.tp, link, copies_ties=stage > 0)

    def _find_rank_costs(self, kinds: frozenset[int], count: int, tp: int, link: Link, copies_ties: bool) -> _RankCosts:
        """For a rank among others of ``kinds``, whose group of ``tp`` ranks is joined by ``link``."""
        by_kind = ([site.costs[0] for site in self._measured[kind][count].sites] for kind in sorted(kinds))
        # The ranks of a stage wait for each other, so the slowest counts.
        slowest = [max(each, key=lambda cost: cost.forward_s + cost.backward_s) for each in zip(*by_kind, strict=True)]
        divided = [_with_tp(cost, traits, tp, count) for cost, traits in zip(slowest, self._traits, strict=True)]
        whole = _total(divided)
        # Each rank has a Python thread of its own, which is either hidden behind its device or sets the pace.
        pace = max(sum(cost.host_s for cost in slowest) / max(whole.forward_s + whole.backward_s, 1e-12), 1.0)
        sites = []
        for cost, traits in zip(divided, self._traits, strict=True):
            forward_s, backward_s = (
                all_reduce_s(link, tp, sum(each) / count, len(each)) for each in traits.summed_bytes
            )
            copy = _lasting_share(whole.memory, copies_ties * traits.tied_bytes / max(whole.memory.weights, 1))
            sites.append(
                solve.Cost(
                    forward_s=pace * cost.forward_s + forward_s,
                    backward_s=pace * cost.backward_s + backward_s,
                    memory=cost.memory + copy,
                    recomputing=cost.recomputing + copy,
                )
            )
        return _RankCosts(sites, _total(sites))


@dataclass(frozen=True, eq=False)
class _RankCosts:
    """What each site would cost one rank, before ``dp`` shards anything."""

    sites: Sequence[solve.Cost]
    total: solve.Cost


def _with_tp(cost: solve.Cost, traits: SiteTraits, tp: int, count: int) -> solve.Cost:
    shares = traits.time_share, traits.weight_share, traits.activation_share
    time, weights, activations = (1 - share + share / tp for share in shares)

    def divided(held: Memory) -> Memory:
        passing = {"activations": int(held.activations * activations), "undivided": int(held.undivided * activations)}
        return replace(_lasting_share(held, weights), cache=held.cache, transient=held.transient, **passing)

    # Work on the whole batch holds up only its own rank, so it is spread over that rank's micro-batches.
    serial_s = cost.serial_s / (2 * count)
    return solve.Cost(
        forward_s=time * (cost.forward_s + serial_s),
        backward_s=time * (cost.backward_s + serial_s),
        memory=divided(cost.memory),
        recomputing=divided(cost.recomputing),
    )


def _with_dp(cost: solve.Cost, arrangement: Arrangement) -> solve.Cost:
    def sharded(held: Memory) -> Memory:
        """During a step the stage's weights and gradients are whole, beside the shards that last."""
        shards = _lasting_share(held, 1 / arrangement.mesh.dp)
        return replace(
            held,
            weights=held.weights + shards.weights,
            gradients=held.gradients + shards.gradients,
            optimizer=shards.optimizer,
            update=max(shards.update, held.gradients),
        )

    if not arrangement.sharded:
        return cost
    return replace(cost, memory=sharded(cost.memory), recomputing=sharded(cost.recomputing))


def _lasting_share(held: Memory, share: float) -> Memory:
    """A share of the weights, with their gradients and what the optimizer needs for them."""
    return Memory(*(int(share * each) for each in (held.weights, held.gradients, held.optimizer, held.update)))


def _total(costs: Sequence[solve.Cost]) -> solve.Cost:
    return solve.Cost(
        forward_s=sum(cost.forward_s for cost in costs),
        backward_s=sum(cost.backward_s for cost in costs),
        memory=Memory.total([cost.memory for cost in costs]),
        recomputing=Memory.total([cost.recomputing for cost in costs]),
    )


def _scaled(cost: solve.Cost, share: float) -> solve.Cost:
    memory, recomputing = (
        Memory(**{kind: int(share * size_bytes) for kind, size_bytes in vars(held).items()})
        for held in (cost.memory, cost.recomputing)
    )
    return solve.Cost(share * cost.forward_s, share * cost.backward_s, memory=memory, recomputing=recomputing)
