"""Graph rewrites for calls that fill a KV cache.

A static cache is written in place, so the tensors that the caller holds must get the writes.

A training call builds a cache by default, and almost nobody reads it. Returning it would cost a copy of every key and
value, which recomputation could not free. So the graph leaves it out, and it is computed when it is first read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsplit.capture.program import (
    Program,
    alias_of,
    base_of,
    copied,
    info,
    op_name,
    operands_of,
    writes,
    written_bases,
)

aten = torch.ops.aten
#: Ops whose result is laid out in the same way whatever the strides of the keys and values.
_PRODUCTS = {"scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "linear"}
_READS_STRIDES = {"view", "_unsafe_view", "view_as", "as_strided"}


def return_written_inputs(graph: Graph, cached: Sequence[Node], *, training: bool) -> tuple[int, ...]:
    """Add the final value of each ``cached`` input that is written to the results, and return those inputs' indices."""
    writers = [node for node in graph.nodes if writes(node)]
    written = written_bases(graph).intersection(cached)
    inputs = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in written}
    output = graph.output_node()
    leaves: Any = output.args[0]
    for node in inputs:
        final = node
        for writer in writers:
            final = writer if alias_of(writer) is final else final
        # Returning the input itself keeps its writes in place. That would tie earlier readers to the writer's device,
        # and a recomputed layer would write twice, so in those cases the graph writes to a copy.
        result = node if writes(min(node.users)) and not training else final
        leaves = (*(result if leaf is final else leaf for leaf in leaves), result)
    output.args = (leaves,)
    return tuple(inputs.values())


def optimize_caches(program: Program, *, may_defer: bool) -> Program:
    """Remove the copies that a functionalized ``program`` makes for its caches, where nobody needs them."""
    leaves: Any = program.output.args[0]
    for index, result in zip(reversed(program.written), reversed(leaves), strict=False):
        if not program.training and op_name(result) == "copy_in_order" and result.args[0] is program.inputs[index]:
            result.target, result.args = aten.alias.default, result.args[:1]
    written = written_bases(program.graph)
    unused: list[Node] = []
    with_cache = None
    # The cache is computed by running the call again, which must not change a buffer twice.
    if may_defer and program.training and program.results.kinds and all(at.op == "call_function" for at in written):
        with_cache, own = dataclasses.replace(copied(program), cache_bytes={}), program.results.own_leaves
        unused += [leaf for leaf in leaves[own:] if isinstance(leaf, Node)]
        gaps: list[Any] = [... if isinstance(leaf, Node) else leaf for leaf in leaves[own:]]
        program.output.args = ((*leaves[:own], *gaps),)
        _erase_unused(program.graph, unused)
    for node in program.graph.find_nodes(op="call_function", target=aten.cat.default):
        # A dynamic cache begins by concatenating its keys to nothing.
        part, *others = node.all_input_nodes
        is_copy = not others and len(operands_of(node)) == 1 and info(part).dtype == info(node).dtype
        if is_copy and written.isdisjoint((node, base_of(part))) and _ignores_strides(node):
            for user in node.replace_all_uses_with(part):
                user.meta["alias_of"] = part if alias_of(user) is node else alias_of(user)
            unused.append(node)
    if not unused:
        return program
    _erase_unused(program.graph, unused)
    left = set(program.graph.nodes)
    tensors = {str(node.target): program.tensors[str(node.target)] for node in program.graph.find_nodes(op="get_attr")}
    cache_bytes = {node: size for node, size in program.cache_bytes.items() if node in left and not with_cache}
    return dataclasses.replace(program, tensors=tensors, cache_bytes=cache_bytes, with_cache=with_cache)


def _ignores_strides(node: Node, depth: int = 8) -> bool:
    """Whether ``node`` only leads to matrix products, by ops that work on any layout."""
    return all(
        op_name(user) in _PRODUCTS
        or (
            depth > 0
            and user.op != "output"
            and op_name(user) not in _READS_STRIDES
            and _ignores_strides(user, depth - 1)
        )
        for user in node.users
    )


def _erase_unused(graph: Graph, nodes: Sequence[Node]) -> None:
    """Erase those of ``nodes`` that have no users, and then likewise their operands."""
    candidates = set(nodes)
    for node in reversed(list(graph.nodes)):
        is_seen = node.users or any(len(target.users) > 1 or alias_of(target) for target in writes(node))
        if node in candidates and node.op != "placeholder" and not is_seen:
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)
