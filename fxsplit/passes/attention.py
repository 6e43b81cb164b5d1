"""Finds the attention in which no token sees a later one, so that a sequence can run in parts, first to last.

A part's queries need the keys and values of its own tokens and the earlier ones. Those are *carried* from part to part.
Attention is one fused op, or is written out: a product with the keys, masks, a softmax and a product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.mutation import write_groups
from fxsplit.capture.program import Program, Size, arguments, descendants, info, op_name, origin, rank_of
from fxsplit.passes.dimensions import addend
from fxsplit.passes.division import RESHAPES, divide, divide_result
from fxsplit.passes.elements import Data, Elements
from fxsplit.passes.placements import PARTIAL, Carry, Division, Prefix, Share

_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_COPIES = {"to", "_to_copy", "contiguous", "clone", "alias", *RESHAPES}
#: Ops that scale or cap scores. Zeros stand in for later keys, and these keep their scores and gradients finite.
_SCALINGS = {"mul", "div", "neg", "add", "sub", "tanh", "sigmoid", "clamp", "clamp_min", "clamp_max", "relu"}
_QUERY, _GAP = (sympy.Symbol(name, integer=True, nonnegative=True) for name in ("query", "gap"))

#: A matrix product, with its divisions by queries and by keys.
_Product = tuple[Node, Division | None, Division | None]


@dataclass(frozen=True)
class Mask:
    """A tensor that lowers scores. It is added to them, or is boolean and puts ``fill`` where it equals ``hides``."""

    node: Node
    hides: bool | None = None
    fill: float = -math.inf


@dataclass(frozen=True)
class Check:
    """Masks whose values decide whether they are causal, so each call checks them. ``dtype`` is that of the scores."""

    masks: tuple[Mask, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Causal:
    """An op that reads only earlier tokens of some operands, as long as ``check`` passes."""

    division: Division
    check: Check | None

    @property
    def tokens(self) -> tuple[Size, int]:
        """The length of the sequence: as a formula, and in the traced call."""
        keys, dim = info(self.division.carried[0].operand), self.division.carried[0].prefix.dim
        return keys.shape[dim], keys.example[dim]


def hiding_margin(scores: torch.dtype, masks: Iterable[torch.dtype]) -> float:
    """How much more than another key a mask must lower one to hide it, given the dtypes of the scores and masks.

    A score that made up for this much would be about to overflow, or so large that rounding it changes its softmax
    weight several times over. In float32 that is 8e7: ``-1e9`` hides a key, and ``-1e4`` may not.
    """
    largest = min(torch.finfo(each).max for each in (scores, *masks) if each.is_floating_point)
    return min(largest / 2, 10 / torch.finfo(torch.promote_types(scores, torch.float32)).eps)


def find_causal(program: Program) -> dict[Node, Causal]:
    """The ops of the program's causal attention."""
    finder = _Finder(program)
    found: dict[Node, Causal] = {}
    for node in program.ops:
        if op_name(node) == "scaled_dot_product_attention":
            found.update(finder.fused(node))
        elif op_name(node) == "softmax" and rank_of(node) >= 2 and arguments(node)["dim"] in (-1, rank_of(node) - 1):
            found.update(finder.written_out(node))
    return found


class _Finder:
    def __init__(self, program: Program) -> None:
        self._program, self._elements = program, Elements(program)
        self._near_writes = {node for group, _ in write_groups(program.graph) for node in group}
        self._learned = descendants(program.graph, filter(program.is_parameter, program.graph.nodes))
        self._verdicts: dict[Check, bool | None] = {}

    def fused(self, node: Node) -> Iterator[tuple[Node, Causal]]:
        named, dim = arguments(node), rank_of(node) - 2
        query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
        lengths = {(rank_of(each), info(each).shape[-2]) for each in (query, key, value, node)}
        if len(lengths) > 1 or named["is_causal"] == (mask is not None):
            return
        operands = dict.fromkeys([query, key, value], Share(dim))
        masks: tuple[Mask, ...] = ()
        if mask is not None:
            if mask in operands or not _is_square(mask):
                return
            operands[mask] = Share(rank_of(mask) - 2)
            masks = (Mask(mask, False if info(mask).dtype == torch.bool else None),)
        check = Check(masks, info(query).dtype)
        if (verdict := self._is_causal(check) if masks else True) is not False:
            carried = tuple(self._carry(node, each, dim, padded=False) for each in dict.fromkeys([key, value]))
            yield node, Causal(Division(operands, Share(dim), carried), None if verdict else check)

    def written_out(self, softmax: Node) -> Iterator[tuple[Node, Causal]]:
        """The two products around ``softmax``. They read keys and values at full length, padded with zeros."""
        last, weights = _without_sinks(softmax)
        scores = _path_to_product(last)
        masks = self._masks_on(scores) if scores else None
        if not scores or not masks or not self._near_writes.isdisjoint([*scores, softmax]):
            return
        check = Check(masks, info(last).dtype)
        if (verdict := self._is_causal(check)) is False:
            return
        by_query, by_key = (divide_result(scores[0], Share(rank_of(scores[0]) - back)) for back in (2, 1))
        products = [(scores[0], by_query, by_key)]
        for product, by_query, by_key in chain(products, *map(self._with_values, weights)):
            if not by_query or not by_key or not isinstance(by_query.result, Share):
                continue
            read = [each for each in by_key.shares if each not in by_query.operands and each is not addend(product)]
            if len(read) == 1:
                share = by_key.shares[read[0]]
                carry = self._carry(product, read[0], share.dim, padded=True)
                division = Division({**by_query.operands, read[0]: share}, by_query.result, (carry,))
                yield product, Causal(division, None if verdict else check)

    def _with_values(self, weights: Node) -> Iterator[_Product]:
        """The products of softmax's ``weights`` with values. Dropout and copies keep a weight of 0."""
        # The gradient of a returned weight depends on its key's value, even if the key is hidden.
        if weights in self._near_writes or (info(weights).requires_grad and self._program.output in weights.users):
            return
        for user in weights.users:
            if op_name(user) == "dropout" or ("tensor" in user.meta and _is_copy(user)):
                yield from self._with_values(user)
            elif op_name(user) in _PRODUCTS:
                by_query, by_key = (divide(user, weights, Share(rank_of(weights) - back)) for back in (2, 1))
                yield user, by_query, by_key if by_key and by_key.result == PARTIAL else None

    def _masks_on(self, path: Sequence[Node]) -> tuple[Mask, ...] | None:
        """The masks that the ops of ``path`` apply. Before the first, scores may be scaled or capped."""
        masks: list[Mask] = []
        for scores, node in pairwise(path):
            is_by_row = all(info(each).shape[-1:] in ((), (1,)) for each in node.all_input_nodes if each is not scores)
            is_scaling = is_by_row and op_name(node) in _SCALINGS and (node.args[0] is scores or op_name(node) == "mul")
            if mask := self._mask_of(node, scores):
                masks.append(mask)
            elif not _is_copy(node) and (masks or not is_scaling):
                return None
        return tuple(masks)

    def _mask_of(self, node: Node, scores: Node) -> Mask | None:
        name, named = op_name(node), arguments(node)
        if name == "add" and named["alpha"] == 1 and len(node.all_input_nodes) == 2:
            return Mask(next(each for each in node.all_input_nodes if each is not scores))
        if name == "masked_fill" and named["self"] is scores:
            mask, hides, fill = named["mask"], True, named["value"]
        elif name == "where" and (named["self"] is scores) != (hides := named["other"] is scores):
            mask, fill = named["condition"], named["self" if hides else "other"]
        else:
            return None
        fill = None if isinstance(fill, Node) and rank_of(fill) else self._elements.at(fill, ())
        return Mask(mask, hides, float(fill)) if fill is not None and fill.is_Number else None

    def _carry(self, node: Node, operand: Node, dim: int, *, padded: bool) -> Carry:
        # Repeated heads are carried once, unless backward would then save a repeated copy for each part.
        is_saved = self._program.training and origin(node).checkpoint is None
        return Carry(node, operand, Prefix(dim, padded, 1 if is_saved else _head_repeats(operand)))

    def _is_causal(self, check: Check) -> bool | None:
        """Whether the masks hide every later key. None means that it depends on the call's values."""
        if check not in self._verdicts:
            margin = hiding_margin(check.dtype, (info(mask.node).dtype for mask in check.masks))
            self._verdicts[check] = self._prove(check.masks, margin)
        return self._verdicts[check]

    def _prove(self, masks: Sequence[Mask], enough: float) -> bool | None:
        later = [self._lowering(mask, _QUERY + 1 + _GAP) for mask in masks]
        # A finite fill replaces what earlier masks did, and so may show a key that they hid.
        last_fill = max((at for at, mask in enumerate(masks) if mask.fill != -math.inf), default=0)
        if any(each == -sympy.oo for each in later[last_fill:]):
            return True
        # Softmax ignores what is added to a whole row, so later keys must be lowered more than the query's own.
        margin = sympy.Add(*(self._lowering(mask, _QUERY) for mask in masks)) - sum(later)
        if margin.is_Number and not last_fill:
            return margin is not sympy.nan and bool(margin >= enough)
        for mask, each in zip(masks, later, strict=True):
            if each.is_Number and each is not sympy.nan and each <= -enough:
                return None
            # Only a mask whose values depend on both query and key can turn out causal. A padding mask cannot.
            looked_up = {at for data in each.atoms(Data) for at in data.args}
            if looked_up >= {_QUERY, _QUERY + 1 + _GAP} and mask.fill <= -enough and mask.node not in self._learned:
                return None
        return False

    def _lowering(self, mask: Mask, key: sympy.Expr) -> sympy.Expr:
        """What the mask adds to the score of ``key``."""
        leading = sympy.symbols(f"leading:{max(rank_of(mask.node) - 2, 0)}", integer=True, nonnegative=True)
        value = self._elements.at(mask.node, (*leading, _QUERY, key))
        if mask.hides is None or not value.is_Number:
            return value if mask.hides is None else sympy.Function("fill")(value)
        return sympy.sympify(mask.fill if bool(value) == mask.hides else 0)


def _is_square(node: Node) -> bool:
    return "tensor" in node.meta and rank_of(node) >= 2 and info(node).shape[-1] == info(node).shape[-2] != 1


def _is_copy(node: Node) -> bool:
    """Whether each score stays in its row and column, and keeps its value."""
    return (
        op_name(node) in _COPIES
        and node.target is not torch.ops.aten.view.dtype
        and info(node).dtype.is_floating_point
        and info(node).shape[-2:] == info(node.all_input_nodes[0]).shape[-2:]
    )


def _without_sinks(softmax: Node) -> tuple[Node, list[Node]]:
    """The keys' scores and weights, without *attention sinks*: extra columns that only pass through softmax."""
    (scores,) = softmax.all_input_nodes
    if op_name(scores) != "cat" or arguments(scores)["dim"] not in (-1, rank_of(scores) - 1):
        return scores, [softmax]
    keys, *sinks = arguments(scores)["tensors"]
    if keys in sinks or len(scores.users) > 1:
        return scores, [softmax]
    slices = (user for user in softmax.users if op_name(user) == "slice" and info(user).shape == info(keys).shape)
    return keys, [each for each in slices if not arguments(each)["start"] and arguments(each)["step"] == 1]


def _path_to_product(node: Node) -> list[Node] | None:
    """The ops from the product of queries and keys up to ``node``, if nothing else reads the scores on their way."""
    if not _is_square(node) or len(node.users) != 1:
        return None
    if op_name(node) in _PRODUCTS:
        return [node]
    operands = node.all_input_nodes if _is_copy(node) or op_name(node) in (*_SCALINGS, "where", "masked_fill") else ()
    paths = [path for path in map(_path_to_product, operands) if path]
    return [*paths[0], node] if len(paths) == 1 else None


def _head_repeats(node: Node) -> int:
    """How many neighbouring heads are copies of one, as in grouped-query attention."""
    named = arguments(node)
    if op_name(node) == "transpose" and {named["dim0"] % rank_of(node), named["dim1"] % rank_of(node)} == {2, 3}:
        return _head_repeats(named["self"])
    if rank_of(node) != 4:
        return 1
    if op_name(node) == "repeat_interleave" and isinstance(named.get("repeats"), int) and named["dim"] in (1, -3):
        return named["repeats"]
    if (
        op_name(node) in ("reshape", "view")
        and op_name(expanded := named["self"]) == "expand"
        and rank_of(expanded) == 5
    ):
        rows, heads, repeats, *rest = info(expanded).shape
        is_merged = info(node).shape == (rows, heads * repeats, *rest) and isinstance(repeats, int)
        return repeats if is_merged and info(expanded).stride[2] == 0 else 1
    return 1
