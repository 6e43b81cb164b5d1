"""Nodes that cannot be separated, and the order among them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
from torch.fx import Node

from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import Program
from fxsplit.passes.chunks import ChunkLoop, find_chunk_loops
from fxsplit.passes.experts import ExpertLayer, find_experts


@dataclass(frozen=True, eq=False)
class Block:
    """Nodes that run together, in the model's order, once the nodes in ``after`` have run.

    ``composite`` is set if they keep samples apart together, although one by one they do not.
    """

    nodes: tuple[Node, ...]
    after: tuple[Node, ...]
    composite: ExpertLayer | ChunkLoop | None


def find_blocks(program: Program, together: Iterable[Sequence[Node]] = ()) -> list[Block]:
    """The program's ops in blocks, in topological order.

    A block holds each group in ``together``, a composite, an op with its results, or the nodes that share a
    written tensor. Since a block runs without a pause, it also holds whatever lies on a path between its nodes.
    """
    ops = program.ops
    position = {node: index for index, node in enumerate(ops)}
    order: nx.DiGraph[Node] = nx.DiGraph()
    order.add_nodes_from(ops)
    order.add_edges_from((operand, node) for node in ops for operand in node.all_input_nodes if operand in position)
    found: list[ExpertLayer | ChunkLoop] = [*find_experts(program), *find_chunk_loops(program)]
    composites = {each.nodes: each for each in found}
    groups = [
        *together,
        *composites,
        *((node.all_input_nodes[0], node) for node in ops if node.target is operator.getitem),
    ]
    for group, later_readers in write_groups(program.graph):
        groups.append(group)
        order.add_edges_from((group[-1], reader) for reader in later_readers)
    for first, second in (pair for group in groups for pair in pairwise(group)):
        order.add_edges_from([(first, second), (second, first)])

    condensed = nx.condensation(order)
    members = {at: tuple(sorted(condensed.nodes[at]["members"], key=position.__getitem__)) for at in condensed}
    return [
        Block(members[at], tuple(members[each][0] for each in condensed.predecessors(at)), composites.get(members[at]))
        for at in nx.lexicographical_topological_sort(condensed, key=lambda at: position[members[at][0]])
    ]
