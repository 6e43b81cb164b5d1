"""In-place ops. Most become out-of-place ones. The rest keep together the nodes that must see their writes."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxsplit._compat.torch_private import OpOverload, schema, without_autocast
from fxsplit.capture.audit.origins import FallbackReason
from fxsplit.capture.ops import may_raise
from fxsplit.capture.program import alias_of, base_of, info, infos, origin, views_to_base, writes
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
    position = {node: index for index, node in enumerate(graph.nodes)}
    for base, family in _families(graph).items():
        is_own = base.op == "call_function" or base in carried
        for writer in family.writers if base not in carried else ():
            reasons += filter(None, [_fallback_reason(writer, base, tensors, shared)])
        reads = (max((position.get(user, -1) for user in alias.users), default=-1) for alias in family.aliases)
        last_reads = list(accumulate(reads, max, initial=-1))
        writers = [node for node in family.writers if not _is_private(node, family, position, last_reads)]
        if is_own and not writers:
            for writer in family.writers:
                _make_pure(graph, writer)
        elif base in carried or (is_own and base.all_input_nodes and "tensor" in base.meta):
            _write_to_copy(graph, base)
    if prune:
        graph.eliminate_dead_code(is_impure_node=_has_effect)
    return reasons


def write_groups(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """For each tensor that is written: the nodes that must run together, in order, and its later readers."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    groups = []
    for family in _families(graph).values():
        last = max(map(position.__getitem__, family.writers))
        touching = sorted(
            {*family.aliases, *(user for alias in family.aliases for user in alias.users)}, key=position.__getitem__
        )
        ops = [node for node in touching if node.op == "call_function"]
        groups.append(
            ([node for node in ops if position[node] <= last], [node for node in ops if position[node] > last])
        )
    return groups


@dataclasses.dataclass
class _Family:
    """The nodes that share one block of memory, and those that write to it."""

    aliases: list[Node] = dataclasses.field(default_factory=list)
    writers: list[Node] = dataclasses.field(default_factory=list)


def _families(graph: Graph) -> dict[Node, _Family]:
    families: dict[Node, _Family] = defaultdict(_Family)
    bases: dict[Node, Node] = {}
    for node in graph.nodes:
        parent = alias_of(node)
        bases[node] = node if parent is None else bases[parent]
        families[bases[node]].aliases.append(node)
        for target in writes(node):
            families[bases[target]].writers.append(node)
    return {base: family for base, family in families.items() if family.writers}


def _is_private(writer: Node, family: _Family, position: Mapping[Node, int], last_reads: Sequence[int]) -> bool:
    """Whether only the writer's own result is used from here on.

    The first n aliases in the family are read until position ``last_reads[n]``.
    """
    if writes(writer) != (alias_of(writer),) or "tensor" not in writer.meta:
        return False
    earlier = bisect.bisect_left(family.aliases, position[writer], key=position.__getitem__)
    return last_reads[earlier] <= position[writer]


def _make_pure(graph: Graph, writer: Node) -> None:
    (target,) = writes(writer)
    assert isinstance(writer.target, OpOverload)
    pure = _pure_variant(writer.target)
    changes_metadata = torch.Tag.inplace_view in writer.target.tags
    if pure is not None and _result_dtype(pure, writer) == info(writer).dtype:
        writer.target = pure
        writer.meta.update(writes=(), alias_of=target if changes_metadata else None)
        return
    with graph.inserting_before(writer):
        fresh = graph.call_function(aten.clone.default, (target,))
    fresh.meta.update(tensor=info(target), origin=origin(writer))
    writer.replace_input_with(target, fresh)
    writer.meta.update(writes=(fresh,), alias_of=fresh)


def _result_dtype(op: OpOverload, node: Node) -> torch.dtype:
    """What ``op`` gives for the node's operands. In place, even a comparison keeps the dtype of its target."""
    if torch.Tag.pointwise not in op.tags:
        return functools.reduce(torch.promote_types, (info(operand).dtype for operand in node.all_input_nodes))

    def sample(value: Any) -> Any:
        if isinstance(value, Node):
            return torch.ones([1] * len(info(value).shape), dtype=info(value).dtype, device="cpu")
        return 1 if isinstance(value, sympy.Basic) else value

    with without_autocast():
        return op(*map_aggregate(node.args, sample), **map_aggregate(node.kwargs, sample)).dtype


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


def _write_to_copy(graph: Graph, base: Node) -> None:
    """Redirect all uses to a copy, so that the layer that made the tensor need not run with its writers."""
    if base.op == "placeholder":
        first = min(base.users)
        place, where = graph.inserting_before(first), origin(first)
    else:
        place, where = graph.inserting_after(base), dataclasses.replace(origin(base), calls=origin(base).calls[:-1])
    with place:
        fresh = graph.call_function(copy_in_order, (base, info(base).order))
    fresh.meta.update(tensor=info(base), origin=where)
    for user in [user for user in base.users if user is not fresh]:
        user.replace_input_with(base, fresh)
        user.meta["writes"] = tuple(fresh if each is base else each for each in writes(user))
        if alias_of(user) is base:
            user.meta["alias_of"] = fresh


def _fallback_reason(
    writer: Node, base: Node, tensors: Mapping[str, torch.Tensor], shared: Collection[torch.Tensor]
) -> FallbackReason | None:
    where = origin(writer)
    # A write through `.data` also changes what earlier ops saved for backward.
    views = (view for target in writes(writer) for view in views_to_base(target))
    if base.op == "call_function" and any(view.meta.get("is_data") for view in views):
        return FallbackReason("changes an activation through .data", where.source, where.calls)
    if base.meta.get("is_borrowed"):
        return FallbackReason("changes a NumPy array through a tensor", where.source, where.calls)
    if base.op == "placeholder":
        return FallbackReason(f"changes its input {base.target} in place", where.source, where.calls[:1])
    if base.op == "get_attr" and isinstance(tensors[str(base.target)], torch.nn.Parameter):
        return FallbackReason(f"changes the parameter {base.target} in place", where.source, where.calls)
    if base.op == "get_attr" and tensors[str(base.target)] in shared:
        return FallbackReason(
            f"changes {base.target}, which shares its memory with another tensor", where.source, where.calls
        )
    if base.op == "get_attr" and where.checkpoint is not None:
        return FallbackReason(f"changes {base.target} inside a checkpoint", where.source, where.calls[:1])
    if base.op == "get_attr" and alias_of(writer) is not None and info(writer).requires_grad:
        return FallbackReason(f"gives {base.target} a gradient history", where.source, where.calls)
    return None


def _has_effect(node: Node) -> bool:
    """An op may be called only to check its operands, as an assertion or a ``cholesky`` is."""
    if node.op != "call_function":
        return node.op != "get_attr"
    is_check = not infos(node) or (isinstance(node.target, OpOverload) and may_raise(node.target))
    return is_check or any(
        base_of(target).op != "call_function" or alias_of(target) is not None or len(target.users) > 1
        for target in writes(node)
    )
