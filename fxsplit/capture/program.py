"""What capture produces: an FX graph of ATen ops, with what is known about each node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from fxsplit._compat.torch_private import OpOverload, schema
from fxsplit.capture.audit.provenance import Call, FallbackReason, Origin
from fxsplit.capture.packing import Packing
from fxsplit.capture.sizes import example_of

#: A size, or a formula for it in the sizes of the inputs.
Size: TypeAlias = int | sympy.Expr
_NOWHERE = Origin()


@dataclass(frozen=True)
class TensorInfo:
    """A node's tensor. ``example`` and ``stride`` are those of the traced call.

    ``is_on_cpu`` marks a result that the model itself sends to the CPU. A symbolic program has
    ``stride_formulas`` too.
    """

    shape: tuple[Size, ...]
    example: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_on_cpu: bool = False
    stride_formulas: tuple[Size, ...] = field(default=(), compare=False)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.example) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The dimensions in the order of their strides, outermost first."""
        return sorted(range(len(self.stride)), key=lambda dim: -self.stride[dim])

    @property
    def is_row_major(self) -> bool:
        return list(self.significant_strides) == sorted(self.significant_strides, reverse=True)

    @property
    def significant_strides(self) -> tuple[int, ...]:
        """The strides of the dimensions that have more than one element."""
        return tuple(stride for stride, size in zip(self.stride, self.example, strict=True) if size > 1)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.example)}"


@dataclass(frozen=True)
class Program:
    """One call of a module, as a graph.

    Placeholders are the tensors among the arguments. ``get_attr`` nodes name entries of ``tensors``.
    Nodes write in place only where another tensor must see the write.

    Attributes:
        tensors: The real parameters, buffers and other tensors that the graph reads, by name.
        constants: The names among them that the call made from Python numbers.
        symbols: For each symbolic size, the placeholder and the dimension that give it.
        results: How the output node's values make up the call's result, and what its caches then hold.
        device_type: The kind of device that the call was traced for.
        cache_bytes: What the call leaves in a cache, by the node that made it.
        fallback_reasons: If there are any, the graph serves for planning only.
        error: What ended the trace early, if anything did.
        rejected: Whether ``error`` would be raised on real tensors too.
        written: The indices of a cache's inputs that the call writes to. Their final values are the last results.
        with_cache: If the tensors of the returned cache are left out of the results, the program that has them.
    """

    graph: Graph
    tensors: Mapping[str, torch.Tensor]
    constants: frozenset[str]
    symbols: Mapping[str, tuple[int, int]]
    results: Packing
    calls: tuple[Call, ...]
    device_type: str
    training: bool
    cache_bytes: Mapping[Node, int]
    fallback_reasons: tuple[FallbackReason, ...] = ()
    error: Exception | None = None
    rejected: bool = False
    written: tuple[int, ...] = ()
    with_cache: Program | None = None

    @property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def output(self) -> Node:
        return self.graph.output_node()

    @property
    def returned(self) -> tuple[Any, ...]:
        """The output node's values that go to the caller. The rest are caches', and stay where they are made."""
        leaves: Any = self.output.args[0]
        return leaves[: self.results.own_leaves]

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    def is_parameter(self, node: Node) -> bool:
        return node.op == "get_attr" and isinstance(self.tensors[str(node.target)], torch.nn.Parameter)


def describe_tensor(tensor: torch.Tensor) -> TensorInfo:
    shape: Any = tuple(tensor.shape)
    formulas: Any = tensor.stride() if tensor.layout == torch.strided else (0,) * tensor.dim()
    example, stride = tuple(map(example_of, shape)), tuple(map(example_of, formulas))
    is_fixed = all(type(size) is int for size in formulas)
    return TensorInfo(shape, example, stride, tensor.dtype, tensor.requires_grad, False, () if is_fixed else formulas)


def map_values(graph: Graph, of_argument: Callable[[Any], Any], of_tensor: Callable[[TensorInfo], TensorInfo]) -> None:
    """Rewrite the nodes' arguments and tensors. What is left alone must be returned as the same object."""
    mapped: dict[int, tuple[TensorInfo, TensorInfo]] = {}

    def tensor(old: TensorInfo) -> TensorInfo:
        return (mapped.get(id(old)) or mapped.setdefault(id(old), (old, of_tensor(old))))[1]

    for node in graph.nodes:
        leaves: list[Any] = []
        map_aggregate((node.args, node.kwargs), leaves.append)
        if any(of_argument(leaf) is not leaf for leaf in leaves):
            node.args, node.kwargs = map_aggregate(node.args, of_argument), map_aggregate(node.kwargs, of_argument)
        if "tensor" in node.meta:
            node.meta["tensor"] = tensor(info(node))
        if "tensors" in node.meta:
            node.meta["tensors"] = tuple(map(tensor, node.meta["tensors"]))


def info(node: Node) -> TensorInfo:
    """The tensor of a node that has exactly one."""
    return node.meta["tensor"]


def infos(node: Node) -> tuple[TensorInfo, ...]:
    """All the tensors of a node, which may return several or none."""
    return (info(node),) if "tensor" in node.meta else node.meta.get("tensors", ())


def bytes_of(node: Node) -> int:
    """The size of all the node's tensors together."""
    return sum(each.size_bytes for each in infos(node))


def has_gradient(node: Node) -> bool:
    return any(each.requires_grad for each in infos(node))


def rank_of(node: Node) -> int:
    """The number of dimensions of the node's first tensor."""
    return len(infos(node)[0].shape)


def origin(node: Node) -> Origin:
    return node.meta.get("origin", _NOWHERE)


def alias_of(node: Node) -> Node | None:
    """The operand whose memory the node's result shares."""
    return node.meta.get("alias_of")


def copied(program: Program) -> Program:
    """The same program with a graph of its own, which a pass may rewrite."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in program.graph.nodes:
        copy_node(graph, node, copies)
    cache_bytes = {copies[node]: size for node, size in program.cache_bytes.items() if node in copies}
    return replace(program, graph=graph, cache_bytes=cache_bytes)


def copy_node(graph: Graph, node: Node, copies: dict[Node, Node]) -> Node:
    """Add a copy of ``node`` to ``graph`` and to ``copies``, which holds those of the nodes that it refers to."""
    args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
    copies[node] = new = add_node(graph, node.op, node.target, args, kwargs, node.name)
    new.meta.update(node.meta)
    if (base := alias_of(node)) is not None:
        new.meta["alias_of"] = copies[base]
    if written := writes(node):
        new.meta["writes"] = tuple(copies[each] for each in written)
    return new


def add_node(graph: Graph, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Node:
    """Like ``graph.create_node``, which spends half of its time on searching the arguments for symbolic sizes."""
    node = graph.create_node(op, target, name=name)
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    return node


def redirect(old: Node, new: Node) -> None:
    """Make the users of ``old`` read, view and write ``new`` instead."""
    for user in old.replace_all_uses_with(new):
        user.meta["writes"] = tuple(new if each is old else each for each in writes(user))
        if alias_of(user) is old:
            user.meta["alias_of"] = new


def base_of(node: Node) -> Node:
    """The node that allocated the memory of this node's result."""
    while (parent := alias_of(node)) is not None:
        node = parent
    return node


def views_to_base(node: Node | None) -> Iterator[Node]:
    """The node, the one that it is a view of, and so on."""
    while node is not None:
        yield node
        node = alias_of(node)


def writes(node: Node) -> tuple[Node, ...]:
    """The operands that the node changes."""
    return node.meta.get("writes", ())


def written_bases(graph: Graph) -> set[Node]:
    """The nodes whose memory is written in place, directly or through any view."""
    return {base_of(target) for node in graph.nodes for target in writes(node)}


def operands_of(node: Node) -> list[Node]:
    """Unlike ``all_input_nodes``, this repeats a node that is passed twice."""
    passed: list[Node] = []
    map_arg((node.args, node.kwargs), passed.append)
    return passed


def descendants(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """``sources``, and the nodes that depend on them."""
    found = set(sources)
    for node in graph.nodes:
        if any(operand in found for operand in node.all_input_nodes):
            found.add(node)
    return found


def op_name(node: Node) -> str:
    """Such as ``"add"`` for ``aten.add.Tensor``. Ops from other libraries keep their namespace."""
    if isinstance(node.target, OpOverload):
        return _name_of(node.target)
    return getattr(node.target, "__name__", type(node.target).__name__)


@functools.cache
def _name_of(op: OpOverload) -> str:
    return schema(op).name.removeprefix("aten::")


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    named = _defaults(op).copy()
    named.update(zip(_defaults(op), args, strict=False), **kwargs)
    return named


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in schema(op).arguments}


def arguments(node: Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs) if isinstance(node.target, OpOverload) else {}


def describe(node: Node) -> str:
    """The op, its module and the user's line, for messages."""
    where = origin(node)
    module = f" in {where.calls[-1].path}" if where.calls else ""
    return f"{op_name(node)}{module}" + (f" ({where.source})" if where.source else "")
