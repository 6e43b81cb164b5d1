"""What a model's layers cost on each stage of one mesh, and a first choice of cuts. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from numpy import ndarray as Array

from cost_models.collectives import all_reduce_s
from cost_models.link import Link
from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.distributed.mesh import Cluster, Mesh

#: The rows of a table, which has a column for each layer. The last six are the fields of ``Memory`` that apply.
FORWARD, BACKWARD, HOST, WEIGHTS, GRADIENTS, OPTIMIZER, UPDATE, ACTIVATIONS, TRANSIENT = range(9)
#: How many stages away from its first one the solver may move a layer.
_REACH = 2


@dataclass(frozen=True)
class Traits:
    """What the mesh changes in each layer's costs, as arrays over the layers.

    Attributes:
        time_share: How much of its time ``tp`` divides. Likewise for its weights and its activations.
        reduced_bytes: What ``tp`` sums for the whole batch, ``[forward or backward, layer]``, in ``reductions`` calls.
        trained_tensors: How many gradients it has.
        tied_bytes: The bytes of earlier layers' weights that it uses, which a cut would have to copy.
    """

    time_share: Array
    weight_share: Array
    activation_share: Array
    reduced_bytes: Array
    reductions: Array
    trained_tensors: Array
    tied_bytes: Array


class Workload:
    """``problems`` has, for each kind of rank, the whole model on one such rank at each number of micro-batches."""

    def __init__(self, problems: Sequence[Mapping[int, solve.Problem]], traits: Traits, cluster: Cluster) -> None:
        self.problems, self.traits, self.cluster = problems, traits, cluster
        self.example = next(iter(problems[0].values()))
        self.table, self.weakest = cache(self._table), cache(self._weakest)

    @cached_property
    def entering_bytes(self) -> Array:
        """What would cross a cut before each layer."""
        change = np.zeros(len(self.example.sites) + 1)
        for value in self.example.values:
            if value.producer is not None and value.consumers:
                change[[value.producer + 1, max(value.consumers) + 1]] += value.size_bytes, -value.size_bytes
        return change.cumsum()

    @cached_property
    def cut_points(self) -> list[Array]:
        """For each layer, the nearest cut at or before it: among those where least crosses, and among all."""
        crossing, layers = self.entering_bytes, np.arange(len(self.entering_bytes))
        narrow = crossing <= np.quantile(crossing, 0.2) * 1.01
        return [np.maximum.accumulate(layers * narrow), layers]

    def _weakest(self, numbers: range) -> tuple[frozenset[int], int]:
        """The kinds among some ranks, and the least memory."""
        ranks = [self.cluster.ranks[number] for number in numbers]
        return frozenset(rank.kind for rank in ranks), min(rank.capacity_bytes for rank in ranks)

    def _table(self, kinds: frozenset[int], count: int, recompute: bool) -> Array:
        """The ranks of a stage wait for each other, so the slowest counts."""

        def column(cost: solve.Cost | None) -> tuple[float, ...]:
            assert cost is not None
            held = cost.recomputing if recompute else cost.memory
            # Work on the whole batch holds up only its own rank here.
            times = cost.forward_s + cost.serial_s / (2 * count), cost.backward_s + cost.serial_s / (2 * count)
            lasting = held.weights + held.cache, held.gradients, held.optimizer, held.update
            return *times, cost.host_s, *lasting, held.activations, held.transient

        return np.max([[column(unit.costs[0]) for unit in self.problems[kind][count].sites] for kind in kinds], 0).T


@dataclass(frozen=True, eq=False)
class Chain:
    """One way to run a workload, all but the cuts. ``bounds`` are where each stage begins, and the last one ends."""

    workload: Workload
    mesh: Mesh
    sharded: bool
    microbatches: int
    recompute: bool

    def balance(self, room: float = 1.0) -> list[int] | None:
        """Bounds with a short step, in ``room`` times the memory; None if none fit."""
        fitting = cache(lambda stage, start: self._fitting(stage, start, room))
        found = (self._balance(points, fitting) for points in self.workload.cut_points)
        return min(filter(None, found), key=self.rough_step_s, default=None)

    def _balance(self, points: Array, fitting: Callable[[int, int], int]) -> list[int] | None:
        """Bisect on the time of the longest stage."""
        layers = len(self.workload.example.sites)

        def cut(limit_s: float) -> list[int] | None:
            bounds = [0]
            for stage, done_s in enumerate(self._done_s):
                in_time = int(done_s.searchsorted(done_s[bounds[-1]] + limit_s, "right")) - 1
                end = min(in_time, fitting(stage, bounds[-1]), layers - (self.mesh.pp - 1 - stage))
                bounds.append(int(points[end]))
                if bounds[-1] <= bounds[-2]:
                    return None
            return bounds if bounds[-1] == layers else None

        low_s, high_s = 0.0, 2 * max(done_s[-1] for done_s in self._done_s)
        best = cut(high_s)
        while best and self.mesh.pp > 1 and high_s - low_s > 1e-3 * high_s + 1e-12:
            middle_s = (low_s + high_s) / 2
            if bounds := cut(middle_s):
                best, high_s = bounds, middle_s
            else:
                low_s = middle_s
        return best

    def rough_step_s(self, bounds: Sequence[int]) -> float:
        """Enough to rank hundreds of chains, before the best few are simulated."""
        work_s = [
            done_s[end] - done_s[start] for done_s, (start, end) in zip(self._done_s, pairwise(bounds), strict=True)
        ]
        crossing_bytes = self.workload.entering_bytes[list(bounds[1:-1])] / self.microbatches
        copies_s = [self._link(stage, stage + 1).time_s(size) for stage, size in enumerate(crossing_bytes)]
        paced_s = (self.microbatches - 1) * max([*work_s, *copies_s])
        return sum(work_s) + 2 * sum(copies_s) + paced_s + self.gradients_s(bounds)

    def gradients_s(self, bounds: Sequence[int]) -> float:
        """The collectives over ``dp`` and over shared weights, which come when the pipeline is empty."""
        mesh, traits, training = self.mesh, self.workload.traits, self.workload.example.training
        longest_s = 0.0
        for stage, (start, end) in enumerate(pairwise(bounds)):
            link = self.workload.cluster.link(mesh.ranks_of(stage)[0], mesh.ranks_of(stage)[-1], at_once=mesh.tp)
            weights, gradients = self._whole_weights(stage)[:2, start:end].sum(1)
            # fully_shard gathers the weights and scatters the gradients, each in one call: half an all-reduce each.
            size_bytes = (weights + gradients) / 2 if self.sharded else gradients
            calls = 1 if self.sharded else training * traits.trained_tensors[start:end].sum()
            longest_s = max(longest_s, all_reduce_s(link, mesh.dp, size_bytes, calls))
        tied_bytes = traits.tied_bytes.sum() * training * (mesh.pp > 1)
        return longest_s + (all_reduce_s(self._link(0, mesh.pp - 1), 2, tied_bytes) if tied_bytes else 0.0)

    def memory_share(self) -> float:
        """How full the ranks would be if the memory could be divided at will."""
        return float(self._tables[0][WEIGHTS : ACTIVATIONS + 1].sum() / max(sum(self._capacities_bytes), 1))

    def problem(self, bounds: Sequence[int]) -> solve.Problem:
        """For the solver, with one device standing for the ranks of each stage."""
        example, stages, gradients_s = self.workload.example, range(self.mesh.pp), self.gradients_s(bounds)

        def cost(layer: int, stage: int) -> solve.Cost | None:
            if not bounds[max(stage - _REACH, 0)] <= layer < bounds[min(stage + _REACH + 1, self.mesh.pp)]:
                return None
            column = self._tables[stage][:, layer]
            memory = Memory(*map(int, column[WEIGHTS:TRANSIENT])) + Memory(transient=int(column[TRANSIENT]))
            forward_s, backward_s = map(float, column[:HOST])
            return solve.Cost(forward_s, backward_s, float(gradients_s) * (layer == 0), 0.0, memory, memory)

        units = (replace(unit, costs=tuple(cost(at, each) for each in stages)) for at, unit in enumerate(example.sites))
        return solve.Problem(
            sites=tuple(units),
            values=example.values,
            devices=tuple(map(self._device, stages)),
            links=tuple(tuple(self._link(*sorted((a, b))) for b in stages) for a in stages),
            microbatches=self.microbatches,
            schedule=example.schedule,
        )

    def _device(self, stage: int) -> solve.Device:
        ranks = self.mesh.ranks_of(stage)
        name = f"ranks {ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
        return solve.Device(name, self._capacities_bytes[stage], self.workload.cluster.estimated)

    def _link(self, earlier: int, later: int) -> Link:
        ranks = self.mesh.ranks_of(earlier)
        return self.workload.cluster.link(ranks[0], self.mesh.ranks_of(later)[-1], at_once=len(ranks))

    @cached_property
    def _capacities_bytes(self) -> list[int]:
        return [self.workload.weakest(self.mesh.ranks_of(stage))[1] for stage in range(self.mesh.pp)]

    def _measured(self, stage: int) -> Array:
        kinds, _ = self.workload.weakest(self.mesh.ranks_of(stage))
        return self.workload.table(kinds, self.microbatches, self.recompute)

    def _whole_weights(self, stage: int) -> Array:
        """The rows from ``WEIGHTS`` to ``UPDATE``, before ``dp`` divides anything."""
        traits, rows = self.workload.traits, self._measured(stage)[WEIGHTS:ACTIVATIONS]
        copies = traits.tied_bytes * (stage > 0) * (rows.sum(1, keepdims=True) / max(rows[0].sum(), 1))
        return rows * self._left(traits.weight_share) + copies

    def _left(self, share: Array) -> Array:
        return 1 - share + share / self.mesh.tp

    @cached_property
    def _tables(self) -> list[Array]:
        return [self._table(stage) for stage in range(self.mesh.pp)]

    def _table(self, stage: int) -> Array:
        mesh, traits, count, table = self.mesh, self.workload.traits, self.microbatches, self._measured(stage).copy()
        table[:HOST] *= self._left(traits.time_share)
        # Each rank has a Python thread of its own, which is either hidden behind its device or sets the pace.
        table[:HOST] *= max(table[HOST].sum() / max(table[:HOST].sum(), 1e-12), 1.0)
        first = mesh.ranks_of(stage)[0]
        link = self.workload.cluster.link(first, first + mesh.tp - 1)
        table[:HOST] += all_reduce_s(link, mesh.tp, traits.reduced_bytes / count, traits.reductions)
        table[WEIGHTS:ACTIVATIONS] = whole = self._whole_weights(stage)
        if self.sharded:
            # During a step the stage's weights and gradients are whole, beside the shards that last.
            table[WEIGHTS:ACTIVATIONS] /= mesh.dp
            table[WEIGHTS:OPTIMIZER] += whole[:2]
            table[UPDATE] = np.maximum(table[UPDATE], whole[1])
        table[ACTIVATIONS] *= self._left(traits.activation_share) * min(mesh.pp - stage, count) / count
        return table

    @cached_property
    def _done_s(self) -> list[Array]:
        weights = (1 + self.recompute, self.workload.example.training)
        return [np.append(0.0, (weights @ table[:HOST]).cumsum()) for table in self._tables]

    def _fitting(self, stage: int, start: int, room: float) -> int:
        """The end of the longest stage from ``start`` that fits."""
        table = self._tables[stage][:, start:]
        running = table[ACTIVATIONS].cumsum() + np.maximum.accumulate(table[TRANSIENT])
        passing = np.maximum(running + self.workload.entering_bytes[start], table[UPDATE].cumsum())
        peak_bytes = table[WEIGHTS:UPDATE].sum(0).cumsum() + passing
        return start + int(peak_bytes.searchsorted(room * max(self._capacities_bytes[stage], 1), "right"))
