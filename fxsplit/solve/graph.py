"""What the search works on: a DAG, and a stage cost given as rows of numbers.

A *place* is a way to run a stage: a device, with or without recomputation. A stage's cost is a vector.
Each row sums what its sites cost in that place and what the flows that enter and leave it cost. An
objective gives the rows their meaning, so the same search serves time, memory and other stage costs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
from numpy import ndarray as Array


class Flow(NamedTuple):
    """A tensor. ``source`` is None if it comes from outside. Unlike an edge, it may point backwards."""

    source: int | None
    targets: tuple[int, ...]


class Assignment(NamedTuple):
    """Each stage's place, each site's stage, and the weights that are streamed."""

    places: tuple[int, ...]
    stage_of: Array
    streamed: tuple[int, ...] = ()

    def of_sites(self, block_of: Array) -> Assignment:
        """This assignment of blocks, as one of the sites that were merged into them."""
        return self._replace(stage_of=self.stage_of[block_of])


class Streams(NamedTuple):
    """The weights that may stay on the host. Each is numbered as its site was before any merging.

    Attributes:
        site: ``[weight]``: the site that holds it.
        added: ``[weight, row, place]``: what streaming it adds to its stage. Memory that it frees is negative.
        overlapping: The rows in which a site pays only the larger of its own cost and of what its weights add.
        size: ``[weight, place]``: its share of the device, for each weight that the device's buffer holds.
        beside: Likewise, for what the device needs besides while it uses the weight.
        on_host: ``[weight]``: its share of the host.
        workers: ``[device]``: the share of the host that all of a device's memory is. It is 0 but for CPU workers.
    """

    site: Array
    added: Array
    overlapping: list[int]
    size: Array
    beside: Array
    on_host: Array
    workers: Array


class StageSpans(NamedTuple):
    """Stages in every place: ``cost[stage, row, place]``, ``largest`` likewise, ``allowed[stage, place]``."""

    cost: Array
    largest: Array
    allowed: Array


@dataclass(frozen=True, eq=False)
class Graph:
    """Sites are numbered in a topological order.

    Attributes:
        edges: No edge may lead to an earlier stage.
        ties: Disjoint groups of sites that share a weight, and so must share a device.
        device_of: The device of each place. The first places are the devices themselves, in order.
        kinds: For each device, the first that can stand in for it. The search tries those in one order only.
        allowed: ``[site, place]``.
        own: ``[site, row, place]``: what a site adds to its stage.
        largest: ``[site, row, place]``, for the leading rows, which are summed over a device's stages.
            Only a device's largest entry counts.
        entering: ``[flow, row, place]``: paid by each stage that uses a flow from elsewhere.
        leaving: Likewise, paid once by the stage that makes a flow used elsewhere.
        in_order: Whether device k must run stage k and no other.
    """

    edges: nx.DiGraph[int]
    flows: Sequence[Flow]
    ties: Sequence[Sequence[int]]
    device_of: Array
    kinds: Sequence[int]
    allowed: Array
    own: Array
    largest: Array
    entering: Array
    leaving: Array
    in_order: bool = False
    streams: Streams | None = None

    def __len__(self) -> int:
        return len(self.own)

    @cached_property
    def cheapest(self) -> Array:
        """``[site, row, device]``: a site's least cost over the places of a device."""
        places = range(len(self.kinds))
        return np.stack([self.own[..., self.device_of == device].min(-1) for device in places], -1)

    def merged(self, block_of: Array) -> Graph:
        """Merge sites into blocks, which must be numbered from 0 in a topological order."""
        order = np.argsort(block_of, kind="stable")
        starts = np.flatnonzero(np.diff(block_of[order], prepend=-1))
        block = block_of.tolist()
        crossing: dict[Flow, list[int]] = defaultdict(list)
        for index, flow in enumerate(self.flows):
            source = None if flow.source is None else block[flow.source]
            if targets := {block[target] for target in flow.targets} - {source}:
                crossing[Flow(source, tuple(sorted(targets)))].append(index)
        return replace(
            self,
            edges=dag(len(starts), ((block[a], block[b]) for a, b in self.edges.edges)),
            flows=list(crossing),
            ties=disjoint([block[site] for site in tie] for tie in self.ties),
            allowed=np.logical_and.reduceat(self.allowed[order], starts),
            own=np.add.reduceat(self.own[order], starts),
            largest=np.maximum.reduceat(self.largest[order], starts),
            entering=_sums(self.entering, crossing.values()),
            leaving=_sums(self.leaving, crossing.values()),
            streams=self.streams and self.streams._replace(site=block_of[self.streams.site]),
        )

    def streaming(self, share: float) -> Graph:
        """With ``share`` of every weight streamed, and nothing left to choose. No sites may have been merged."""
        if self.streams is None or not share:
            return self
        added, rows = share * self.streams.added, self.streams.overlapping
        own = self.own + added
        own[:, rows] = np.maximum(self.own[:, rows], added[:, rows])
        return replace(self, own=own, largest=self.largest + share * self.streams.size[:, None], streams=None)

    def spans(self) -> Iterator[StageSpans]:
        """For end = 1, 2, ...: the stages that hold sites start to end - 1, for each start."""
        terms = self._interval_terms()
        cost, largest = np.zeros_like(self.own), np.zeros_like(self.largest)
        allowed = np.ones_like(self.allowed)
        for last in range(len(self)):
            for first, term in terms[last].items():
                cost[: first + 1] += term
            end = last + 1
            np.maximum(largest[:end], self.largest[last], out=largest[:end])
            allowed[:end] &= self.allowed[last]
            yield StageSpans(cost[:end], largest[:end], allowed[:end])

    def _interval_terms(self) -> list[dict[int, Array]]:
        """``terms[last][first]`` is paid by every stage that holds all sites from first to last.

        A stage holds some of a flow's ends if it holds one more of them than of their neighbouring pairs.
        """
        terms = [defaultdict(float, {site: own}) for site, own in enumerate(self.own)]
        for flow, entering, leaving in zip(self.flows, self.entering, self.leaving, strict=True):
            ends = sorted(flow.targets if flow.source is None else {flow.source, *flow.targets})
            paid = [(end, end, leaving if end == flow.source else entering) for end in ends]
            paid += [(first, last, -entering) for first, last in pairwise(ends)]
            if flow.source is not None:
                paid.append((ends[0], ends[-1], -leaving))
            for first, last, term in paid:
                terms[last][first] = terms[last][first] + term
        return terms  # type: ignore[return-value]

    def costs(self, assignment: Assignment) -> tuple[Array, Array]:
        """``[stage, row]`` for every row, and ``[row, device]`` for those that are summed over a device."""
        places, stage_of = np.array(assignment.places), assignment.stage_of
        sites, place_of, stage = np.arange(len(self)), places[stage_of], stage_of.tolist()
        by_stage = np.zeros((len(places), self.own.shape[1]))
        np.add.at(by_stage, stage_of, self.own[sites, :, place_of])
        for index, flow in enumerate(self.flows):
            source = None if flow.source is None else stage[flow.source]
            users = {stage[target] for target in flow.targets} - {source}
            for user in users:
                by_stage[user] += self.entering[index, :, places[user]]
            if users and source is not None:
                by_stage[source] += self.leaving[index, :, places[source]]
        by_device = np.zeros((len(self.kinds), self.largest.shape[1]))
        np.maximum.at(by_device, self.device_of[place_of], self.largest[sites, :, place_of])
        np.add.at(by_device, self.device_of[places], by_stage[:, : by_device.shape[1]])
        return by_stage, by_device.T


def dag(count: int, edges: Iterable[tuple[int, int]]) -> nx.DiGraph[int]:
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(count))
    graph.add_edges_from(edge for edge in edges if edge[0] != edge[1])
    return graph


def disjoint(groups: Iterable[Iterable[int]]) -> list[list[int]]:
    """Join groups that overlap, and drop those of one member."""
    joined: nx.Graph[int] = nx.Graph(pair for group in groups for pair in pairwise(group))
    return sorted(sorted(group) for group in nx.connected_components(joined) if len(group) > 1)


def _sums(rows: Array, groups: Iterable[list[int]]) -> Array:
    return np.array([rows[group].sum(0) for group in groups]).reshape(-1, *rows.shape[1:])
