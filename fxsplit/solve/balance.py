"""The search for the placement whose busiest device is as light as it can be.

The sweep cuts along one topological order, and the integer programme frees the sites that lie near a cut in that
order. On a large graph, which may have wide branches, both therefore run along several orders.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import networkx as nx
import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.deadline import Deadline
from fxsplit.solve.decide import Decider, decide
from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.ilp.objective import TIE, Objective
from fxsplit.solve.warm_start.search import REACH, Search

WIDTH = 16
#: The sweep sees every cut of a graph up to this size, and blocks of a larger one.
UNMERGED = 500
#: How many other orders are tried, from how many sites on.
ORDERS, LARGE = 2, 100
#: In other orders: how many sites the integer programme frees, the least gain that is worth a move, and its branches.
FREE, GAIN, BRANCHES = 180, 1e-4, 400


def balance(
    graph: Graph, objective: Objective, deadline: Deadline, score: Callable[[Assignment], float] | None = None
) -> tuple[Assignment | None, float]:
    """The best assignment found, if any is within the limits, and its gap.

    A device takes several stages only where a tie or a pin needs that. If the objective only estimates a ``score``,
    that has the last word among the sweeps' starts and the integer programme's answers.
    """
    search = Search(graph, objective, deadline, UNMERGED if len(graph) <= UNMERGED else Search.blocks)
    best = _start(search)
    starts = [best] if best else []
    # In a mesh, the stages stay runs of consecutive sites.
    if len(graph) >= LARGE and not graph.in_order:
        others = [replace(search, number_of=each) for each in islice(_depth_first_orders(graph), ORDERS)]
        best = _along(others, best, starts)
    if best is None:
        return None, 1.0
    answers, bound = decide(search, search.zoom(best), interleave=False)
    best = min(reversed([*starts, *answers]), key=score or search.value)
    return best, search.gap(best, bound)


def _start(search: Search) -> Assignment | None:
    """The devices in their given order, unless another order is clearly better."""
    starts = search.starts(WIDTH // 4, revisit=False, in_given_order=True)[:1]
    if any(search.graph.kinds) or not starts:
        starts += search.starts(2 * WIDTH, revisit=False, cutoff=starts[0].value * (1 - TIE) if starts else np.inf)[:1]
    return starts[-1].assignment if starts else None


def _along(searches: list[Search], best: Assignment | None, starts: list[Assignment]) -> Assignment | None:
    """Move the cuts of each order's own start, which joins ``starts``, and then those of the best in every order."""
    value = searches[0].value(best) if best else np.inf
    tried: list[float] = []
    for search in searches:
        if best is not None and search.deadline.ends_sweeps():
            break
        for start in search.starts(WIDTH, revisit=False, cutoff=value * (1 + REACH))[:1]:
            if not np.isclose(start.value, tried).any():
                tried.append(start.value)
                starts.append(search.zoom(start.assignment))
                moved = _with_cuts_moved(search, starts[-1])
                if (lower := search.value(moved)) < value * (1 - GAIN):
                    best, value = moved, lower
    if best is not None and len(tried) > 1:
        for search in searches:
            best = _with_cuts_moved(search, best)
    return best


def _with_cuts_moved(search: Search, assignment: Assignment) -> Assignment:
    decider = Decider(search, assignment)
    decider.solve_cuts(FREE, GAIN, BRANCHES)
    return decider.best


def _depth_first_orders(graph: Graph) -> Iterator[Array]:
    """Each site's number in orders where a branch stays together, and a side input comes just before its user."""
    backwards, shuffle = graph.edges.reverse(), random.Random(0).shuffle
    backwards.add_edges_from((-1, site) for site in graph.edges if not graph.edges.succ[site])
    luck = list(range(len(graph)))
    while True:
        shuffle(luck)
        order = nx.dfs_postorder_nodes(backwards, -1, sort_neighbors=lambda sites: sorted(sites, key=luck.__getitem__))
        yield np.argsort(list(order)[:-1])
