"""Spreads a graph so that the busiest device is as light as it can be.

The sweep cuts only along one topological order, so it runs along several.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice

import networkx as nx
import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.busiest import Busiest
from fxsplit.solve.graph import Graph, Layout
from fxsplit.solve.search import TIE, Deadline, Search

WIDTH, BLOCKS = 32, 500
#: The least gain for which another numbering, or a move of the ILP, is kept.
GAIN = 1e-4


def balance(
    graph: Graph, objective: Busiest, deadline: Deadline, numberings: int = 1, revisit: bool = False
) -> tuple[Layout | None, float]:
    """The best layout found, if any is within the limits, and its gap.

    With ``revisit``, a device may take several stages even where no tie or pin needs that.
    """
    search = Search(graph, objective, deadline, BLOCKS)
    best, value = _start(search)
    if best is not None:
        best, bound = search.settle(best, revisit=len(set(best.places)) < len(best.places))
        value = search.value(best)
        if numberings == 1 or value <= bound * (1 + TIE):
            return best, search.gap(best, bound)
    for number_of in islice(_numberings(graph), numberings - 1):
        if best is not None and deadline.passed():
            break
        renumbered = Search(graph.merged(number_of), objective, deadline, BLOCKS)
        for start in renumbered.starts(WIDTH, revisit, cutoff=value * 1.03)[:1]:
            layout = renumbered.refine(start.layout, free=180, gain=GAIN)
            if (lower := renumbered.value(layout)) < value * (1 - GAIN):
                best, value = layout._replace(stage_of=layout.stage_of[number_of]), lower
    return best, 1.0 if best is None else search.gap(best, objective.bound(graph, len(best.places)))


def _start(search: Search) -> tuple[Layout | None, float]:
    """The devices in their given order, unless another order is clearly better."""
    starts = search.starts(WIDTH, revisit=False, in_given_order=True)[:1]
    if any(search.graph.kinds) or not starts:
        starts += search.starts(WIDTH, revisit=False, cutoff=starts[0].value * (1 - TIE) if starts else np.inf)[:1]
    return starts[-1] if starts else (None, np.inf)


def _numberings(graph: Graph) -> Iterator[Array]:
    """Depth-first orders: a branch stays together, and a side input comes just before its first user."""
    shuffle, depth = random.Random(0).shuffle, [0] * len(graph)
    for node in graph.edges:
        depth[node] = max((depth[earlier] + 1 for earlier in graph.edges.pred[node]), default=0)
    backwards = graph.edges.reverse()
    backwards.add_edges_from((-1, node) for node in graph.edges if not graph.edges.succ[node])
    while True:
        luck = list(range(len(graph)))
        shuffle(luck)
        finished = nx.dfs_postorder_nodes(
            backwards, -1, sort_neighbors=lambda nodes: sorted(nodes, key=luck.__getitem__)
        )
        yield np.argsort(list(finished)[:-1])
