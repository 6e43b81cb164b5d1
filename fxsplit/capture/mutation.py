"""In-place ops. Most become out-of-place ones. Where another tensor sees the write, its readers stay with it."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxsplit._compat.torch_private import OpOverload, schema, without_autocast
from fxsplit.capture.audit.provenance import FallbackReason
from fxsplit.capture.ops import may_raise
from fxsplit.capture.program import alias_of, base_of, info, infos, origin, redirect, views_to_base, writes
from fxsplit.weights.sharing import overlapping

aten = torch.ops.aten


def functionalize(
    graph: Graph, tensors: Mapping[str, torch.Tensor], carried: Collection[Node], *, prune: bool
) -> list[FallbackReason]:
    """Rewrite each write that no other tensor can see, and with ``prune``, drop the nodes that nobody would miss.

    A residual stream updated with ``+=`` would otherwise glue a whole model into one stage. A write to one of
    the ``carried`` inputs goes to a copy, which takes its place in its cache.
    """
    reasons: list[FallbackReason] = []
    shared = overlapping(tensors.values())
    for base, (aliases, writers) in _written_memory(graph).items():
        if base not in carried:
            reasons += (reason for writer in writers for reason in _fallback_reasons(writer, base, tensors, shared))
        if (base.op == "call_function" or base in carried) and _are_unseen(writers, aliases):
            for writer in writers:
                _make_pure(graph, writer)
        elif base in carried or (base.all_input_nodes and "tensor" in base.meta):
            _use_copy(graph, base)
    if prune:
        graph.eliminate_dead_code(is_impure_node=_has_effect)
    return reasons


def write_groups(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """For each tensor that is written: the nodes that must run together, in order, and its later readers."""
    groups = []
    for aliases, (*_, last) in _written_memory(graph).values():
        ops = sorted({node for alias in aliases for node in (alias, *alias.users) if node.op == "call_function"})
        groups.append(([node for node in ops if node <= last], [node for node in ops if node > last]))
    return groups


def _written_memory(graph: Graph) -> dict[Node, tuple[list[Node], list[Node]]]:
    """By the node that allocated it: the nodes that share the memory, and those that write to it. Both are in order."""
    aliases, writers, bases = defaultdict(list), defaultdict(list), dict[Node | None, Node]()
    for node in graph.nodes:
        bases[node] = bases.get(alias_of(node), node)
        aliases[bases[node]].append(node)
        for target in writes(node):
            writers[bases[target]].append(node)
    return {base: (nodes, writers[base]) for base, nodes in aliases.items() if base in writers}


def _are_unseen(writers: Sequence[Node], aliases: Sequence[Node]) -> bool:
    """Whether each writer returns the tensor that it writes, and no older alias of that tensor is read after it."""
    last_read = aliases[0]
    for alias in aliases:
        if writes(alias) and last_read > alias:
            return False
        last_read = max([last_read, *alias.users])
    return all(writes(each) == (alias_of(each),) and "tensor" in each.meta for each in writers)


def _make_pure(graph: Graph, writer: Node) -> None:
    """Use the op's out-of-place variant. If none gives the same dtype, let the op write to a clone."""
    (target,) = writes(writer)
    assert isinstance(writer.target, OpOverload)
    pure = _pure_variant(writer.target)
    keeps_dtype, keeps_strides = _what_is_kept(pure, writer) if pure else (False, False)
    if pure and keeps_dtype:
        writer.target = pure
        writer.meta.update(writes=(), alias_of=target if pure.is_view else None)
        if not keeps_strides:
            _use_copy(graph, writer)
        return
    with graph.inserting_before(writer):
        fresh = graph.call_function(aten.clone.default, (target,))
    fresh.meta.update(tensor=info(target), origin=origin(writer))
    writer.replace_input_with(target, fresh)
    writer.meta.update(writes=(fresh,), alias_of=fresh)


def _what_is_kept(pure: OpOverload, writer: Node) -> tuple[bool, bool]:
    """Whether ``pure`` gives the dtype of the writer's target, and whether it is sure to give its order of strides.

    In place, every op keeps both. Out of place, a comparison gives booleans, and ``masked_fill`` a contiguous tensor.
    """
    dtype = functools.reduce(torch.promote_types, (info(operand).dtype for operand in writer.all_input_nodes))
    # Small tensors of ones show it, unless the op takes indices, draws random numbers or is a view.
    is_unary = len(writer.all_input_nodes) == 1 and torch.Tag.nondeterministic_seeded not in pure.tags
    if torch.Tag.pointwise not in pure.tags and (info(writer).is_row_major or pure.is_view or not is_unary):
        return dtype == info(writer).dtype, info(writer).is_row_major or pure.is_view

    def sample(value: Any) -> Any:
        if not isinstance(value, Node):
            return 1 if isinstance(value, sympy.Basic) else value
        shape = [min(size, 2) for size in info(value).example]
        return torch.empty_permuted(shape, info(value).order, dtype=info(value).dtype, device="cpu").fill_(1)

    with without_autocast():
        got, want = pure(*map_aggregate(writer.args, sample), **map_aggregate(writer.kwargs, sample)), sample(writer)
    return got.dtype == want.dtype, got.permute(info(writer).order).is_contiguous()


def _pure_variant(op: OpOverload) -> OpOverload | None:
    name = op.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if op.namespace == "aten" and name.endswith("_") else None
    # Overloads' names do not match: `pow_.Scalar` is `pow.Tensor_Scalar`, and `pow.Scalar` has a number for its base.
    variants = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    pure = next((each for each in variants if _parameters(each) == _parameters(op)), None)
    # The variants that torch generates for its own compiler, copy among them, may have no derivative.
    return None if pure is None or pure is aten.copy.default or torch.Tag.generated in pure.tags else pure


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema(op).arguments]


def copy_in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A copy laid out as the traced tensor was, so that exactly the same reshapes of it are views."""
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _use_copy(graph: Graph, node: Node) -> None:
    """Give the node's users a copy of it, with the traced strides. The layer that made it need not run with them."""
    if node.op == "placeholder":
        first = min(node.users)
        place, where = graph.inserting_before(first), origin(first)
    else:
        place, where = graph.inserting_after(node), dataclasses.replace(origin(node), calls=origin(node).calls[:-1])
    with place:
        fresh = graph.call_function(copy_in_order)
    redirect(node, fresh)
    fresh.args = node, info(node).order
    fresh.meta.update(tensor=info(node), origin=where, elementwise=True)


def _fallback_reasons(
    writer: Node, base: Node, tensors: Mapping[str, torch.Tensor], shared: Collection[torch.Tensor]
) -> Iterator[FallbackReason]:
    """Why a graph cannot make this write to ``base``, if it cannot."""
    source, calls, name = origin(writer).source, origin(writer).calls, str(base.target)
    if base.op == "placeholder":
        yield FallbackReason(f"changes its input {name} in place", source, calls[:1])
    elif base.op == "call_function":
        # A write through `.data` also changes what earlier ops saved for backward.
        if any(view.meta.get("is_data") for target in writes(writer) for view in views_to_base(target)):
            yield FallbackReason("changes an activation through .data", source, calls)
        elif base.meta.get("is_borrowed"):
            yield FallbackReason("changes a NumPy array through a tensor", source, calls)
    elif isinstance(tensors[name], torch.nn.Parameter):
        yield FallbackReason(f"changes the parameter {name} in place", source, calls)
    elif tensors[name] in shared:
        yield FallbackReason(f"changes {name}, which shares its memory with another tensor", source, calls)
    elif origin(writer).checkpoint is not None:
        yield FallbackReason(f"changes {name} inside a checkpoint", source, calls[:1])
    elif alias_of(writer) is not None and info(writer).requires_grad:
        yield FallbackReason(f"gives {name} a gradient history", source, calls)


def _has_effect(node: Node) -> bool:
    """An op may be called only to check its operands, as an assertion or a ``cholesky`` is."""
    if node.op != "call_function":
        return node.op != "get_attr"
    is_check = not infos(node) or (isinstance(node.target, OpOverload) and may_raise(node.target))
    return is_check or any(
        base_of(target).op != "call_function" or alias_of(target) is not None or len(target.users) > 1
        for target in writes(node)
    )
