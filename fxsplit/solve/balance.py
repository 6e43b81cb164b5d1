"""Spreads a graph so that its busiest device is as light as it can be.

The sweep cuts along one topological order, and the ILP frees the nodes that lie near a cut in that
order. On a graph with wide branches, both therefore run along several orders.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import networkx as nx
import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.busiest import Busiest
from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.search import TIE, Deadline, Search

WIDTH = 16
#: The sweep sees every cut of a graph up to this size, and blocks of a larger one.
UNMERGED = 500
#: In other orders: how many nodes the ILP frees, and the least gain that is worth a move.
FREE, GAIN = 180, 1e-4
#: The ILP seldom gains this much, so a start that is further behind is not worth its time.
REACH = 0.03


def balance(
    graph: Graph, objective: Busiest, deadline: Deadline, orders: int = 0, revisit: bool = False
) -> tuple[Assignment | None, float]:
    """The best assignment found, if any is within the limits, and its gap.

    ``orders`` is how many more topological orders to try. With ``revisit``, a device may take several
    stages even where no tie or pin needs that.
    """
    search = Search(graph, objective, deadline, UNMERGED if len(graph) <= UNMERGED else Search.blocks)
    best = _start(search)
    if orders:
        others = [replace(search, number_of=each) for each in islice(_depth_first_orders(graph), orders)]
        best = _along_other_orders(others, best, search.value(best) if best else np.inf, revisit)
    if best is None:
        return None, 1.0
    best, bound = search.settle(best, search.revisits(best))
    return best, search.gap(best, bound)


def _start(search: Search) -> Assignment | None:
    """The devices in their given order, unless another order is clearly better."""
    starts = search.starts(WIDTH // 4, revisit=False, in_given_order=True)[:1]
    if any(search.graph.kinds) or not starts:
        starts += search.starts(2 * WIDTH, revisit=False, cutoff=starts[0].value * (1 - TIE) if starts else np.inf)[:1]
    return starts[-1].assignment if starts else None


def _along_other_orders(
    searches: list[Search], best: Assignment | None, value: float, revisit: bool
) -> Assignment | None:
    """Refine each order's own start, then the best of them in every order."""
    tried: list[float] = []
    # Sweeps that revisit cost the most, so there are two. They come first because a good value prunes the rest.
    rounds = [(search, True) for search in searches[: 2 * revisit]] + [(search, False) for search in searches]
    for search, again in rounds:
        if best is not None and search.deadline.passed():
            break
        for start in search.starts(WIDTH, again, cutoff=value * (1 + REACH))[:1]:
            if not np.isclose(start.value, tried).any():
                tried.append(start.value)
                assignment = search.refine(search.zoom(start.assignment), FREE // (1 + 2 * again), GAIN)
                if (lower := search.value(assignment)) < value * (1 - GAIN):
                    best, value = assignment, lower
    if best is not None and len(tried) > 1 and not searches[0].revisits(best):
        for search in searches:
            best = search.refine(best, FREE, GAIN)
    return best


def _depth_first_orders(graph: Graph) -> Iterator[Array]:
    """Each node's number in orders where a branch stays together, and a side input comes just before its user."""
    backwards, shuffle = graph.edges.reverse(), random.Random(0).shuffle
    backwards.add_edges_from((-1, node) for node in graph.edges if not graph.edges.succ[node])
    luck = list(range(len(graph)))
    while True:
        shuffle(luck)
        order = nx.dfs_postorder_nodes(backwards, -1, sort_neighbors=lambda nodes: sorted(nodes, key=luck.__getitem__))
        yield np.argsort(list(order)[:-1])
