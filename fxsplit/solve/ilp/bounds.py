"""Lower bounds on work that hold for every way to cut a graph, not only along its numbering.

Weigh each device's time by its speed. However the sites are placed, the weighted times add up to at
least ``least_work``. Any positive speeds give a valid bound, and true ones give a tight one.
"""

from __future__ import annotations

import networkx as nx
import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Graph


def speeds(time: Array) -> Array:
    """Whole graphs per unit of time, from ``time[site, device]``."""
    return 1 / np.maximum(time.sum(0), 1e-12)


def least_work(graph: Graph, work: Array, stages: int) -> float:
    """The least sum of ``work[site, device]`` that an assignment of at most ``stages`` stages can have.

    A segment with no cut in it is on one device, the same as its neighbours. In a segment with a cut,
    each site is granted its best device.
    """
    work = np.where(graph.allowed[:, : work.shape[1]], work, np.inf)
    best = work.min(1)
    if stages >= len(graph):
        return float(best.sum())
    segment_of = _segments(graph)
    placed = segment_of >= 0
    whole = np.zeros((segment_of.max() + 1, work.shape[1]))
    np.add.at(whole, segment_of[placed], work[placed])
    least = np.zeros((stages, work.shape[1]))  # by the number of cuts allowed so far, and the present device
    for uncut, cut in zip(whole, np.bincount(segment_of[placed], best[placed]), strict=True):
        after_cut = least[:-1].min(1, keepdims=True) + cut
        least += uncut
        np.minimum(least[1:], after_cut, out=least[1:])
    return float(least.min() + best[~placed].sum())


def _segments(graph: Graph) -> Array:
    """Divide the graph at sites of its longest path, where no side branch runs past them.

    A site on a path between two others is in their stage if they share one. Sites that lie on no such
    path get -1.
    """
    spine = {site: position for position, site in enumerate(nx.dag_longest_path(graph.edges))}
    after, before = [-1] * len(graph), [len(spine)] * len(graph)
    for site in range(len(graph)):
        after[site] = spine.get(site, max((after[other] for other in graph.edges.pred[site]), default=-1))
    for site in reversed(range(len(graph))):
        before[site] = spine.get(site, min((before[other] for other in graph.edges.succ[site]), default=len(spine)))
    first, last = np.array(after), np.array(before)
    between = (first >= 0) & (last < len(spine))
    passed = np.zeros(len(spine) + 1, int)
    branch = between & (first < last)
    np.add.at(passed, first[branch] + 1, 1)
    np.add.at(passed, last[branch], -1)
    ends_a_segment = np.cumsum(passed) == 0
    return np.where(between, (np.cumsum(ends_a_segment) - ends_a_segment)[last], -1)
