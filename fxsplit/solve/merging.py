"""Groups of sites that a step of the search keeps together, so that it has fewer cuts to choose among."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph


def equal_blocks(graph: Graph, most: int) -> Array:
    """Each site's block: runs of consecutive sites of about equal cost, parted where little flows and at pins."""
    if len(graph) <= most:
        return np.arange(len(graph))
    size = _relative(graph.own) + 0.2 / len(graph)
    flowing = np.zeros(len(graph) + 1)
    for flow, cost in zip(graph.flows, _relative(graph.entering), strict=True):
        if flow.source is not None:
            flowing[min(flow.source, *flow.targets) + 1] += cost
            flowing[max(flow.source, *flow.targets) + 1] -= cost
    bucket = ((size.cumsum() - size) / size.sum() * most).astype(int)
    order = np.lexsort((flowing.cumsum()[:-1].round(12), bucket))
    begins = np.zeros(len(graph), bool)
    begins[order[np.unique(bucket[order], return_index=True)[1]]] = True
    begins[1:] |= (graph.allowed[1:] != graph.allowed[:-1]).any(1)
    begins[0] = False
    return begins.cumsum()


def around_the_cuts(assignment: Assignment, position: Array, reach: int, stride: int) -> tuple[Array, Array]:
    """Blocks of ``stride`` sites within ``reach`` blocks of a cut, and one block for each stretch between them.

    Returns each site's block, and the ``stage_windows`` of the blocks.
    """
    order = np.lexsort((position, assignment.stage_of))
    cuts = np.flatnonzero(np.diff(assignment.stage_of[order])) + 1
    near = (cuts[:, None] + stride * np.arange(-reach, reach + 1)).ravel()
    begins = np.unique(np.append(near[(near > 0) & (near < len(order))], 0))
    block_of = np.empty_like(order)
    block_of[order] = np.searchsorted(begins, np.arange(len(order)), side="right") - 1
    return block_of, stage_windows(cuts, begins, reach * stride)


def stage_windows(cuts: Array, positions: Array, reach: int) -> Array:
    """``[position, 2]``: the first and last stage that it would be in if the cuts moved by up to ``reach``."""
    return np.stack([np.searchsorted(cuts + side * reach, positions, side="right") for side in (1, -1)], 1)


def within_stages(graph: Graph, assignment: Assignment, stages: range, most: int) -> tuple[Array, Array]:
    """About ``most`` blocks inside ``stages``, and one for each other stage.

    Returns each site's block, and the stage that each block is in now.
    """
    inside = np.isin(assignment.stage_of, stages)
    finer = equal_blocks(graph, most * len(graph) // np.count_nonzero(inside))
    keys, block_of = np.unique(assignment.stage_of * len(graph) + finer * inside, return_inverse=True)
    return block_of, keys // len(graph)


def _relative(costs: Array) -> Array:
    """Each entry's share of the total, averaged over rows and places."""
    return (costs / np.maximum(costs.sum(0), 1e-30)).mean((1, 2))
