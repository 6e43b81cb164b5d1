"""Which nodes are recomputed together in backward, instead of keeping their activations."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch.fx import Node

from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import (
    Program,
    base_of,
    bytes_of,
    descendants,
    has_gradient,
    info,
    op_name,
    origin,
    writes,
)
from fxsplit.integrations import OpaqueLayer
from fxsplit.passes.sites import Site


def recompute_regions(program: Program, sites: Sequence[Site]) -> dict[Node, int]:
    """The regions of a stage that recomputes: the model's own checkpoints, and runs of ``sites`` between them."""
    if not program.training:
        return {}
    # Running a write again would apply it twice, unless it is to a buffer that nothing else reads.
    groups = write_groups(program.graph)
    unrepeatable = {node for group, readers in groups if len(group) > 1 or readers for node in group}
    unrepeatable |= _frozen_layers(program)
    added = {node: -1 - run for node, run in _runs(sites).items() if node not in unrepeatable}
    return added | checkpoint_regions(program)


def checkpoint_regions(program: Program) -> dict[Node, int]:
    """The regions that the model itself checkpoints."""
    regions = ((node, origin(node).checkpoint) for node in program.ops)
    return {node: region for node, region in regions if region is not None and program.training}


def snapshots(program: Program, node: Node, regions: Mapping[Node, int]) -> frozenset[Node]:
    """The operands that a recomputed node reads from a copy, because they may change before backward runs it again.

    Those are the model's state, such as a moving average or spectral norm's vectors, and a vector that it adds or
    multiplies by. The weights of layers are too large to copy, and so are integer matrices, which are packed weights.
    The model's own checkpoints make no copies, as in the unsplit model.
    """
    if regions.get(node, 0) >= 0 or isinstance(node.target, OpaqueLayer):
        return frozenset()
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())

    def is_state(operand: Node) -> bool:
        base = base_of(operand)
        if base.op != "get_attr" or base.target in program.constants or "tensor" not in operand.meta:
            return False
        is_matrix = sum(size > 1 for size in info(base).example) > 1
        if info(base).requires_grad:
            return is_pointwise and not is_matrix
        return not is_matrix or (info(base).dtype.is_floating_point and not program.is_parameter(base))

    from_outside = (each for each in node.all_input_nodes if regions.get(each) != regions[node])
    return frozenset(filter(is_state, from_outside)).difference(writes(node))


def added_buffers(program: Program, nodes: Sequence[Node]) -> set[Node]:
    """The vectors of state that ``nodes`` add, which may change before ``create_graph=True`` runs a pipeline again."""
    sums = (node for node in nodes if op_name(node) in ("add", "sub") and has_gradient(node))
    operands = (each for node in sums for each in node.all_input_nodes if base_of(each).op == "get_attr")
    buffers = (each for each in operands if not program.is_parameter(base_of(each)))
    return {each for each in buffers if sum(size > 1 for size in info(each).example) <= 1}


def _frozen_layers(program: Program) -> set[Node]:
    """The layers that no gradient passes. They save nothing, and a teacher's weights may change before backward."""
    from_inputs, frozen = descendants(program.graph, program.inputs), set()
    for node in program.ops:
        is_layer = any(each in frozen or program.is_parameter(base_of(each)) for each in node.all_input_nodes)
        if is_layer and node in from_inputs and not has_gradient(node):
            frozen.add(node)
    return frozen


def _runs(sites: Sequence[Site]) -> dict[Node, int]:
    """Runs of sites to recompute as one. About √n of them need the least memory; each ends where little is live."""
    index_of = {node: index for index, site in enumerate(sites) for node in site.nodes}
    change = [0] * (len(sites) + 1)
    for node, index in index_of.items():
        size_bytes = bytes_of(node)
        change[index + 1] += size_bytes
        change[max((index_of.get(user, index) for user in node.users), default=index) + 1] -= size_bytes
    live = list(accumulate(change))
    length = max(2, round(math.sqrt(len(sites))))
    windows = (range(start, min(start + length, len(sites))) for start in range(length // 2, len(sites) - 1, length))
    cuts = [min(window, key=live.__getitem__) for window in windows]
    return {node: sum(cut <= index for cut in cuts) for node, index in index_of.items()}
