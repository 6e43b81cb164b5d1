"""A dynamic programme along the graph's numbering, which keeps only the most promising states.

For each place where a stage can end, it keeps ``width`` partial assignments. It extends those that end
earlier by one more stage, in every place, and ranks them by what the objective expects of each.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph, StageSpans
from fxsplit.solve.ilp.objective import FULL, Objective, Outlook

#: A further stage must gain this share of the value. It stands for costs that no measurement shows.
STAGE_PRICE = 2e-4
#: Among equal values, this weight on the spread of what the devices hold prefers the even assignment.
EVENNESS = 1e-4
MOST_STAGES = 64


class Start(NamedTuple):
    assignment: Assignment
    value: float


@dataclass
class _Partials:
    """Assignments of the first ``end`` sites, along the last axis. ``tied`` is each tie's device, or -1."""

    end: Array
    parent: Array
    place: Array
    stages: Array
    visited: Array
    tied: Array
    sums: Array
    largest: Array
    state: list[Array]

    def arrays(self) -> list[Array]:
        return [*(getattr(self, field.name) for field in fields(self)[:-1]), *self.state]

    def take(self, which: Array) -> _Partials:
        taken = [array.take(which, axis=-1) for array in self.arrays()]
        fixed = len(taken) - len(self.state)
        return _Partials(*taken[:fixed], taken[fixed:])  # type: ignore[call-arg]


def sweep(graph: Graph, objective: Objective, width: int, revisit: bool, cutoff: float = np.inf) -> list[Start]:
    """The best assignment found for each number of stages, best first, down to a value of ``cutoff``.

    Without ``revisit``, a device gets a second stage only for a tie or a pin.
    """
    return _Sweep(graph, objective, width, revisit, cutoff).run()


class _Sweep:
    def __init__(self, graph: Graph, objective: Objective, width: int, revisit: bool, cutoff: float) -> None:
        self.graph, self.objective, self.width, self.revisit, self.cutoff = graph, objective, width, revisit, cutoff
        self.devices, self.held_rows = len(graph.kinds), graph.largest.shape[1]
        self.rest = graph.cheapest[::-1].cumsum(0)[::-1]
        size = graph.cheapest.mean(2) @ (1 / np.maximum(self.rest[0].mean(1), 1e-30)) + 1e-9
        allowed = (size[:, None] * graph.allowed[:, : self.devices])[::-1].cumsum(0)[::-1]
        self.allowed_share = allowed / size[::-1].cumsum()[::-1, None]
        self.tie_ends = np.array([tie[-1] for tie in graph.ties], int)
        self.tie_of = {site: index for index, tie in enumerate(graph.ties) for site in tie}
        self.tie_seen = np.full(len(graph.ties), -1)
        # Equal devices are tried in one order only: each may be used once the one before it has been.
        earlier = [[d for d in range(device) if graph.kinds[d] == kind] for device, kind in enumerate(graph.kinds)]
        self.waits_for = np.array([twins[-1] if twins else -1 for twins in earlier])
        empty = _Partials(
            *np.zeros((4, 1), int),  # type: ignore[call-arg]
            np.zeros((self.devices, 1), bool),
            np.full((len(graph.ties), 1), -1),
            *np.zeros((2, self.held_rows, self.devices, 1)),
            objective.start(self.devices),
        )
        self.pool, self.count = empty.take(np.zeros(1 + len(graph) * width, int)), 1

    def run(self) -> list[Start]:
        for end, span in enumerate(self.graph.spans(), 1):
            if end - 1 in self.tie_of:
                self.tie_seen[self.tie_of[end - 1]] = end - 1
            grown = self._extend(span, end)
            value, rank = self._rank(grown, end)
            if end < len(self.graph):
                self._keep(grown.take(self._promising(grown, rank, np.count_nonzero(value <= self.cutoff))))
        order = np.argsort(rank, kind="stable")
        _, best = np.unique(grown.stages[order], return_index=True)
        return [
            Start(self._assignment(grown, at), value[at]) for at in order[np.sort(best)] if value[at] <= self.cutoff
        ]

    def _extend(self, span: StageSpans, end: int) -> _Partials:
        """Every kept assignment with one more stage that ends at ``end``, in each place where it can be."""
        limits, device_of = self.objective.limits, self.graph.device_of
        usable = span.allowed & (self.objective.floor(span.cost) <= self.cutoff)
        if limits:
            usable &= (span.cost[:, :limits] + span.largest[:, :limits] <= FULL).all(1)
        parent, place = np.nonzero(usable[self.pool.end[: self.count]])
        touched = self.tie_seen[:, None] >= self.pool.end[parent]
        if self.graph.in_order:
            device, left = device_of[place], self.devices - 1 - device_of[place]
            permitted = (device == self.pool.stages[parent]) & (left <= len(self.graph) - end)
            permitted &= (left > 0) | (end == len(self.graph))
        else:
            permitted = self._permitted(span, parent, place, touched)
        parent, place, touched = parent[permitted], place[permitted], touched[:, permitted]

        grown, each, device = self.pool.take(parent), np.arange(len(parent)), device_of[place]
        cost = span.cost[grown.end, :, place].T
        self.objective.advance(grown.state, cost, np.where(parent, device_of[grown.place], device), device)
        if self.held_rows:
            grown.sums[:, device, each] += cost[: self.held_rows]
            largest = span.largest[grown.end, :, place].T
            grown.largest[:, device, each] = np.maximum(grown.largest[:, device, each], largest)
        grown.visited[device, each] = True
        grown.tied = np.where(touched, device, grown.tied)
        grown.end[:], grown.parent, grown.place = end, parent, place
        grown.stages += 1
        if limits:
            return grown.take(np.flatnonzero(((grown.sums + grown.largest)[:limits] <= FULL).all((0, 1))))
        return grown

    def _permitted(self, span: StageSpans, parent: Array, place: Array, touched: Array) -> Array:
        pool, device = self.pool, self.graph.device_of[place]
        twin, returning = self.waits_for[device], pool.visited[device, parent]
        tied = np.where(touched, pool.tied[:, parent], -1)
        permitted = (twin < 0) | pool.visited[twin, parent]
        permitted &= ((tied < 0) | (tied == device)).all(0) & ((place != pool.place[parent]) | (parent == 0))
        forced = (tied >= 0).any(0)
        if not span.allowed.all():
            allowed, staying = span.allowed[pool.end[parent], : self.devices].T, pool.place[parent]
            elsewhere = (allowed & ~pool.visited[:, parent]).any(0) | span.allowed[pool.end[parent], staying]
            forced |= ~elsewhere
        return permitted & (~returning | forced | (self.revisit & (pool.stages[parent] < MOST_STAGES)))

    def _rank(self, grown: _Partials, end: int) -> tuple[Array, Array]:
        """What each assignment may reach, and the same with ties broken."""
        held = grown.sums + grown.largest
        outlook = Outlook(held)
        if end < len(self.graph):
            outlook = Outlook(held, self.rest[end], self._shares(grown, held, end), self.revisit)
        value = self.objective.estimate(grown.state, outlook)
        if self.held_rows > self.objective.limits:
            return value, value + EVENNESS * np.linalg.norm(held[self.objective.limits :].max(0), axis=0)
        # Even memory leaves the most room for larger calls.
        fullest = held.max((0, 1), initial=0.0)
        return value, value * (1 + STAGE_PRICE * grown.stages + EVENNESS * fullest)

    def _shares(self, grown: _Partials, held: Array, end: int) -> Array:
        """``[device, assignment]``: how much of the remaining sites each device may take."""
        share = self.allowed_share[end, :, None]
        if not self.revisit:
            awaited = grown.tied[self.tie_ends >= end, None] == np.arange(self.devices)[:, None]
            unused = share * (~grown.visited | awaited.any(0))
            share = np.where((unused.sum(0) < 1) & (share.min() < 1), share, unused)
        for row in range(self.objective.limits):
            share = np.minimum(share, (FULL - held[row]) / np.maximum(self.rest[end, row, :, None], 1e-30))
        return share

    def _promising(self, grown: _Partials, rank: Array, hopeful: int) -> Array:
        """Groups similar assignments, and takes each group's best, then its second best, so that they stay varied."""
        order = np.argsort(rank, kind="stable")[:hopeful]
        if self.revisit:
            order = order[: 4 * self.width]
            family = (self.pool.end[grown.parent] * len(self.graph.device_of) + grown.place)[order]
        else:
            family = np.exp2(np.arange(self.devices)) @ grown.visited[:, order]
        by_family = np.argsort(family, kind="stable")
        turn = np.empty(len(order), int)
        turn[by_family] = np.arange(len(order)) - np.searchsorted(family[by_family], family[by_family])
        return order[np.argsort(turn, kind="stable")[: self.width]]

    def _keep(self, kept: _Partials) -> None:
        for pool, array in zip(self.pool.arrays(), kept.arrays(), strict=True):
            pool[..., self.count : self.count + len(kept.end)] = array
        self.count += len(kept.end)

    def _assignment(self, whole: _Partials, index: int) -> Assignment:
        places, ends, parent = [int(whole.place[index])], [len(self.graph)], whole.parent[index]
        while parent:
            places.insert(0, int(self.pool.place[parent]))
            ends.insert(0, self.pool.end[parent])
            parent = self.pool.parent[parent]
        return Assignment(tuple(places), np.searchsorted(ends, np.arange(len(self.graph)), side="right"))
