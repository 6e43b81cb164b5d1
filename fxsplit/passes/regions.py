"""Which nodes are recomputed together in backward, instead of keeping their activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from torch.fx import Node

from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import Program, infos, origin
from fxsplit.passes.sites import Site


def recompute_regions(program: Program, sites: Sequence[Site]) -> dict[Node, int]:
    """The regions of a stage that recomputes: the model's own checkpoints, and runs of ``sites`` between them."""
    if not program.training:
        return {}
    # Running a write again would apply it twice, unless it is to a buffer that nothing else reads.
    groups = write_groups(program.graph)
    unrepeatable = {node for group, readers in groups if len(group) > 1 or readers for node in group}
    added = {node: -1 - run for node, run in _runs(sites).items() if node not in unrepeatable}
    return added | checkpoint_regions(program)


def checkpoint_regions(program: Program) -> dict[Node, int]:
    """The regions that the model itself checkpoints."""
    regions = ((node, origin(node).checkpoint) for node in program.ops)
    return {node: region for node, region in regions if region is not None and program.training}


def _runs(sites: Sequence[Site]) -> dict[Node, int]:
    """Runs of sites to recompute as one. About √n of them need the least memory; each ends where little is live."""
    index_of = {node: index for index, site in enumerate(sites) for node in site.nodes}
    change = [0] * (len(sites) + 1)
    for node, index in index_of.items():
        size_bytes = sum(each.size_bytes for each in infos(node))
        change[index + 1] += size_bytes
        change[max((index_of.get(user, index) for user in node.users), default=index) + 1] -= size_bytes
    live = list(accumulate(change))
    length = max(2, round(math.sqrt(len(sites))))
    windows = (range(start, min(start + length, len(sites))) for start in range(length // 2, len(sites) - 1, length))
    cuts = [min(window, key=live.__getitem__) for window in windows]
    return {node: sum(cut <= index for cut in cuts) for node, index in index_of.items()}
