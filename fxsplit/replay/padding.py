"""Rewrites a decoding step so that its shapes stay the same from token to token.

Keys and values lie in buffers with room to spare, and the ``cat`` that appends to them becomes a write in place. So
every tensor that is computed from them is padded too: its first entries are right, and the others mean nothing. Most
ops keep those apart. A softmax, a product or an attention over them is told to ignore the padding, and any other op
that would read it rules the rewrite out. A step without a cache is padded in the same way, from its tokens on.

Masks, positions and biases depend on the length but not on the cache. They need no rules, because they stay as they
are: this *prologue* runs at its true sizes before each step.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsplit.capture.program import (
    Program,
    Size,
    TensorInfo,
    alias_of,
    arguments,
    base_of,
    copy_node,
    descendants,
    describe,
    info,
    infos,
    op_name,
    redirect,
    writes,
)
from fxsplit.lower.builder import is_known_to_draw
from fxsplit.lower.partition import Place
from fxsplit.passes.dimensions import label
from fxsplit.passes.division import RESHAPES

aten = torch.ops.aten

#: The dimension along which a cache's tensors grow.
TOKENS = -2
#: Where in their buffers the sliding windows begin.
WINDOW_START = sympy.Symbol("window_start", integer=True)
_COPIES = {"clone", "contiguous", "to", "_to_copy", "repeat_interleave", *RESHAPES}


class NotReplayableError(Exception):
    """A replay of the step could not be shown to do what the step does."""


class Cached(NamedTuple):
    """One tensor of the cache: as it comes in, with the step's tokens, and as the cache keeps it."""

    given: Node
    whole: Node
    kept: Node

    @property
    def slides(self) -> bool:
        """Whether it is a full window, which drops a token for each that it gains."""
        return self.whole is not self.given and not symbols_in(info(self.given).shape[TOKENS])


def symbols_in(*values: Any) -> set[sympy.Symbol]:
    found: set[sympy.Symbol] = set()
    map_aggregate(values, lambda each: found.update(each.free_symbols if isinstance(each, sympy.Basic) else ()))
    return found


class PaddedStep:
    """The rewritten copy of a program. Raises ``NotReplayableError`` if there is none.

    Attributes:
        leaves: What the graph returns.
        cached: The cache's tensors that get buffers.
        written: Those that the step writes in place, as in a static or a recurrent cache. A replay writes to copies.
        padded: The symbols for lengths. Outside the prologue, each stands for the most that its buffers hold.
        frozen: The other symbols that occur there, such as the batch's size. A recording has one value for each.
    """

    def __init__(self, program: Program, places: Mapping[Node, Place]) -> None:
        self.graph, copies = torch.fx.Graph(), dict[Node, Node]()
        for node in program.graph.nodes:
            copy_node(self.graph, node, copies)
        self.places = {copies[node]: dataclasses.replace(place, region=None) for node, place in places.items()}
        self.program = dataclasses.replace(program, graph=self.graph)
        self._skip_whole_slices()
        self.leaves: Any = self.program.output.args[0]
        self.written = [self.program.inputs[index] for index in program.written]
        self.cached = list(filter(None, map(self._as_cached, self.program.inputs)))

        sources = self._find_sources()
        later = descendants(self.graph, [*sources, *self.written]) - {self.program.output}
        self.padded = symbols_in(*sources.values())
        self.frozen = symbols_in([each.shape for node in later for each in infos(node)]) - self.padded
        self._check_effects()
        self.prologue = self._find_prologue(later)
        #: The tensors whose padding is known to be zeros.
        self._zeroed = {each.given for each in self.cached}
        self._made: dict[Any, Node] = {}
        for each in self.cached:
            if each.kept is not each.whole:
                del self.places[each.kept]
        appends = {each.whole: each for each in self.cached}
        for node in self.program.ops:
            if node in appends:
                self._append(appends[node])
            elif node in later and node in self.places:
                self._pad(node)

    def padded_dims(self, node: Node) -> list[int]:
        shape = infos(node)[0].shape if infos(node) else ()
        return [dim for dim, size in enumerate(shape) if not isinstance(size, int) and size.free_symbols & self.padded]

    # ---- what the step is made of ----------------------------------------------------------------

    def _skip_whole_slices(self) -> None:
        """Indexing leaves out a ``:`` over a fixed size, but not one over a symbolic size."""
        for node in self.graph.find_nodes(op="call_function", target=aten.slice.Tensor):
            if _is_tail(node) and arguments(node)["start"] in (None, 0) and self.program.output not in node.users:
                redirect(node, node.all_input_nodes[0])
                self.graph.erase_node(node)
                del self.places[node]

    def _as_cached(self, given: Node) -> Cached | None:
        """Recognize an input that the cache keeps as it is, or extends, or extends and then cuts at the front."""
        kept, readers = self.leaves[self.program.results.own_leaves :], [*given.users.keys() - {self.program.output}]
        if len(info(given).shape) < 3 or not readers or given in self.written or not info(given).is_row_major:
            return None
        if any(given is each for each in kept):
            return Cached(given, given, given)
        whole = readers[0]
        if len(given.users) > 1 or not _is_along_tokens(whole, aten.cat.default):
            return None
        first, *new = arguments(whole)["tensors"]
        if first is not given or len(new) != 1 or info(new[0]).dtype != info(given).dtype:
            return None
        slices = (each for each in whole.users if _is_along_tokens(each, aten.slice.Tensor) and len(each.users) == 1)
        found = [each for each in (whole, *filter(_is_tail, slices)) if any(each is leaf for leaf in kept)]
        cached = Cached(given, whole, found[0]) if len(found) == 1 else None
        # A graph for one fixed length serves only one step.
        return None if cached and cached.slides and info(cached.kept).shape != info(given).shape else cached

    def _find_sources(self) -> dict[Node, Size]:
        """The inputs from which padding spreads, each with its length."""
        if self.written or any(each.whole is not each.given for each in self.cached):
            return {each.given: info(each.given).shape[TOKENS] for each in self.cached}
        # The tokens are what an embedding looks up first.
        lookups = self.graph.find_nodes(op="call_function", target=aten.embedding.default)
        tokens = next((base_of(arguments(each)["indices"]) for each in lookups), None)
        if self.program.results.kinds or tokens not in self.program.inputs or not symbols_in(info(tokens).shape[1:2]):
            raise NotReplayableError("it has neither a cache nor tokens that grow")
        return {tokens: info(tokens).shape[1]}

    def _check_effects(self) -> None:
        """A replay begins before the guards have been checked, so it must leave no trace if it is not wanted."""
        for node in self.program.ops:
            bases = list(map(base_of, writes(node)))
            is_seen = any(self.padded_dims(at) or (at.op != "call_function" and at not in self.written) for at in bases)
            if is_seen or is_known_to_draw(node) or any(each.is_on_cpu for each in infos(node)):
                raise NotReplayableError(f"{describe(node)} writes in place, draws random numbers or uses the CPU")
        # Results are copied out one by one.
        results = self.program.output.all_input_nodes
        bases = [base_of(each) for each in results if each.op != "placeholder" or each in self.written]
        if len(set(bases)) < len(bases) or any(at.op != "call_function" and at not in self.written for at in bases):
            raise NotReplayableError("its results share memory")

    def _find_prologue(self, later: set[Node]) -> set[Node]:
        """The ops that depend on a changing size but not on the cache, and those that they need."""
        prologue: set[Node] = set()
        for node in reversed(self.program.ops):
            shapes = [each.shape for at in (node, *node.all_input_nodes) for each in infos(at)]
            changing = symbols_in(node.args, node.kwargs, shapes) - self.frozen
            if node in later:
                sizes = symbols_in(node.args, node.kwargs) - self.frozen
                if changing - self.padded or (sizes and op_name(node) not in {"expand", "slice", *RESHAPES}):
                    raise NotReplayableError(f"{describe(node)} takes a number that changes")
            elif changing or not prologue.isdisjoint(node.users):
                prologue |= {node, *(user for user in node.users if user.target is operator.getitem)}
        return prologue

    # ---- the rules -------------------------------------------------------------------------------

    def _append(self, cached: Cached) -> None:
        node, (given, new) = cached.whole, arguments(cached.whole)["tensors"]
        old, total = info(given).shape[TOKENS], info(node).shape[TOKENS]
        first, end = (WINDOW_START, WINDOW_START + total) if cached.slides else (old, total)
        node.target, node.kwargs = slide if cached.slides else append, {}
        node.args = given, self._positions(node, first, end), new
        self._zeroed.add(node)

    def _pad(self, node: Node) -> None:
        """Make the first entries of the node's result right, given that those of its operands are."""
        name, operands = op_name(node), [each for each in node.all_input_nodes if self.padded_dims(each)]
        if node.target is operator.getitem or not (operands or self.padded_dims(node)):
            return
        shape, named = infos(node)[0].shape if infos(node) else (), arguments(node)
        # Each padded size must be a length plus a fixed number, so that it is largest when the buffers are full.
        if any(
            all(symbols_in(shape[at] - each) & self.padded for each in self.padded) for at in self.padded_dims(node)
        ):
            raise NotReplayableError(f"{describe(node)} merges the tokens with another dimension")
        dim: Any = named["dim"] % len(shape) if name in ("softmax", "cat", "slice") else None
        is_along = dim is not None and any(dim in self.padded_dims(each) for each in operands)
        if is_along and name == "softmax":
            node.replace_input_with(operands[0], self._filled(node, operands[0], dim, -math.inf))
        elif is_along and name == "cat" and len(named["tensors"]) == 2 and operands == named["tensors"][:1]:
            positions = self._positions(node, info(operands[0]).shape[dim], shape[dim])
            node.target, node.args, node.kwargs = join, (*named["tensors"], dim, positions), {}
        elif is_along and name == "slice" and named["start"] in (None, 0) and named["step"] == 1:
            node.target, node.args, node.kwargs = aten.narrow.default, (operands[0], dim, 0, shape[dim]), {}
        elif is_along and name == "slice" and _is_tail(node) and dim not in self.padded_dims(node):
            end = info(operands[0]).shape[dim]
            node.target, node.kwargs = aten.index_select.default, {}
            node.args = operands[0], dim, self._positions(node, end - shape[dim], end)
        elif name == "scaled_dot_product_attention":
            self._attend(node, named)
        else:
            self._keep_apart(node, operands)

    def _keep_apart(self, node: Node, operands: list[Node]) -> None:
        """Check that each padded dimension is passed on, or is summed over, with zeros in its padding."""
        shape, passed_on = infos(node)[0].shape if infos(node) else (), set()
        labelled = (
            [(operands[0], _reshaped(operands[0], node))] if operands and op_name(node) in RESHAPES else label(node)
        )
        if not {operand for operand, _ in labelled}.issuperset(operands):
            raise NotReplayableError(f"{describe(node)} reads the padding")
        for operand, labels in labelled:
            filled = operand
            for dim in self.padded_dims(operand):
                if isinstance(at := labels[dim], str):
                    filled = filled if operand in self._zeroed else self._filled(node, filled, dim, 0)
                elif at is not None and shape[at] == info(operand).shape[dim]:
                    passed_on.add(at)
                else:
                    raise NotReplayableError(f"{describe(node)} reads the padding")
            node.replace_input_with(operand, filled)
        if passed_on != set(self.padded_dims(node)):
            if op_name(node) != "expand":
                raise NotReplayableError(f"{describe(node)} makes a length of its own")
        elif self._zeroed.issuperset(node.all_input_nodes) and (alias_of(node) or op_name(node) in _COPIES):
            self._zeroed.add(node)

    def _attend(self, node: Node, named: dict[str, Any]) -> None:
        query, key, mask = named["query"], named["key"], named["attn_mask"]
        shape, length = info(node).shape, info(key).shape[TOKENS]
        dim = len(shape) + TOKENS
        is_square = info(query).shape[TOKENS] == length
        if any(self.padded_dims(each) not in ([], [dim]) for each in (query, key, named["value"])):
            raise NotReplayableError(f"{describe(node)} reads the padding")
        if not self.padded_dims(key):
            return
        named |= {at: self._filled(node, named[at], dim, 0) for at in ("key", "value") if named[at] not in self._zeroed}
        if named["is_causal"] and not is_square:
            raise NotReplayableError(f"{describe(node)} reads the padding")
        if not named["is_causal"]:
            padding = self._padding(node, length)
            named["attn_mask"] = self._once(node, hide_keys, (mask, padding), info(mask or padding))
        if named["enable_gqa"] and mask is None and len(shape) == 4 and shape[TOKENS] == 1:
            # CUDA's fused kernels take either a mask or grouped heads. So a group's heads become rows of queries.
            grouped = [shape[0], info(key).shape[1], -1, info(query).shape[-1]]
            named["query"] = self._once(node, torch.reshape, (query, tuple(grouped)), info(query))
            named["enable_gqa"] = False
            with self.graph.inserting_after(node):
                ungrouped = self.graph.call_function(torch.reshape)
            ungrouped.meta, self.places[ungrouped] = {"tensor": info(node)}, self.places[node]
            node.replace_all_uses_with(ungrouped)
            ungrouped.args = node, shape
        node.args, node.kwargs = (), named

    # ---- new nodes -------------------------------------------------------------------------------

    def _filled(self, user: Node, operand: Node, dim: int, value: float) -> Node:
        shape = info(operand).shape
        padding = self._padding(user, shape[dim])
        return self._once(user, fill_padding, (operand, padding, len(shape) - 1 - dim, value), info(operand))

    def _padding(self, user: Node, length: Size) -> Node:
        """A vector that is true beyond ``length``."""
        last = self._positions(user, length - 1, length)
        return self._once(user, padding_after, (last, length), _vector(length, torch.bool))

    def _positions(self, user: Node, first: Size, end: Size) -> Node:
        device = self.places[user].device.location
        node = self._once(user, positions, (first, end, device), _vector(end - first, torch.long))
        self.prologue.add(node)
        return node

    def _once(self, user: Node, function: Callable[..., Tensor], args: tuple[Any, ...], result: TensorInfo) -> Node:
        """A node before ``user``, which the later ops of its stage share."""
        if (key := (self.places[user].stage, function, args)) not in self._made:
            with self.graph.inserting_before(user):
                self._made[key] = node = self.graph.call_function(function, args)
            node.meta["tensor"], self.places[node] = result, self.places[user]
        return self._made[key]


def _vector(length: Size, dtype: torch.dtype) -> TensorInfo:
    return TensorInfo((sympy.sympify(length),), (2,), (1,), dtype, False)


def _is_along_tokens(node: Node, op: Any) -> bool:
    return node.target is op and arguments(node)["dim"] in (TOKENS, len(info(node).shape) + TOKENS)


def _is_tail(node: Node) -> bool:
    """Whether a slice goes on to the end."""
    return arguments(node)["step"] == 1 and arguments(node)["end"] in (None, torch.iinfo(torch.long).max)


def _reshaped(operand: Node, node: Node) -> list[int | None]:
    """For each dimension, the one of the result that has the same elements."""
    old, new = info(operand).shape, info(node).shape
    found = {(math.prod(new[:dim]), size): dim for dim, size in enumerate(new)}
    return [found.get((math.prod(old[:dim]), size)) for dim, size in enumerate(old)]


# ---- what the new nodes call ---------------------------------------------------------------------


def positions(first: int, end: int, device: torch.device) -> Tensor:
    return torch.arange(first, end, device=device)


def padding_after(last: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=last.device) > last


def append(buffer: Tensor, at: Tensor, new: Tensor) -> Tensor:
    return buffer.index_copy_(TOKENS, at, new)


def slide(buffer: Tensor, window: Tensor, new: Tensor) -> Tensor:
    return append(buffer, window[-new.shape[TOKENS] :], new).index_select(TOKENS, window)


def join(padded: Tensor, tail: Tensor, dim: int, at: Tensor) -> Tensor:
    joined = torch.cat([padded, tail], dim)
    return joined.index_copy_(dim, at, tail.to(joined.dtype))


def fill_padding(tensor: Tensor, padding: Tensor, later_dims: int, value: float) -> Tensor:
    return tensor.masked_fill(padding.view(-1, *[1] * later_dims), value)


def hide_keys(mask: Tensor | None, padding: Tensor) -> Tensor:
    if mask is None:
        return ~padding[None]
    return mask.masked_fill(padding, False if mask.dtype == torch.bool else -math.inf)
