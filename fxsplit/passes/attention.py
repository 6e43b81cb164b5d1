"""Finds the attention in which no token sees a later one, so that a sequence can run in parts, first to last.

A part's queries need the keys and values of its own tokens and the earlier ones. Those are *carried* from part to part.
Attention is one fused op, or is written out: a product with the keys, masks, a softmax and a product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.program import Program, Size, arguments, descendants, info, op_name, origin
from fxsplit.passes.dimensions import label
from fxsplit.passes.elements import Data, element
from fxsplit.passes.samples import Carry, Division, Layout, divide

#: A key whose score is lowered this much more than another's gets a weight of exactly 0 from softmax.
HIDING_MARGIN = 5e3

_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_COPIES = {"to", "_to_copy", "contiguous", "clone", "alias", "view", "reshape", "_unsafe_view"}
_QUERY, _GAP = (sympy.Symbol(name, integer=True, nonnegative=True) for name in ("query", "gap"))


@dataclass(frozen=True)
class Mask:
    """A tensor that lowers scores. It is added to them, or is boolean and puts ``fill`` where it equals ``hides``."""

    node: Node
    hides: bool | None = None
    fill: float = -math.inf


@dataclass(frozen=True)
class Check:
    """Masks that are causal or not by their values, so each call must look. ``dtype`` is that of the scores."""

    masks: tuple[Mask, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Causal:
    """An op that reads only earlier tokens of some operands, as long as ``check`` passes.

    Attributes:
        queries: The operand that is divided like the result.
    """

    queries: Node
    division: Division
    check: Check | None

    @property
    def tokens(self) -> Size:
        return info(self.queries).shape[self.division.operands[self.queries].dim]

    @property
    def example(self) -> int:
        return info(self.queries).example[self.division.operands[self.queries].dim]


def find_causal(program: Program) -> dict[Node, Causal]:
    """The ops of the program's causal attention."""
    finder = _Finder(program)
    found: dict[Node, Causal] = {}
    for node in program.ops:
        if op_name(node) == "scaled_dot_product_attention":
            found.update(finder.fused(node))
        elif op_name(node) == "softmax" and _rank(node) >= 2 and arguments(node)["dim"] in (-1, _rank(node) - 1):
            found.update(finder.written_out(node))
    return found


class _Finder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._learned = descendants(program.graph, filter(program.is_parameter, program.graph.nodes))
        self._verdicts: dict[tuple[Mask, ...], bool | None] = {}

    def fused(self, node: Node) -> Iterator[tuple[Node, Causal]]:
        named, dim = arguments(node), _rank(node) - 2
        query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
        if any(_rank(each) != _rank(node) or info(each).shape[dim] != info(node).shape[dim] for each in (key, value)):
            return
        if _rank(query) != _rank(node) or named["is_causal"] == (mask is not None):
            return
        operands = dict.fromkeys([query, key, value], Layout(dim))
        masks: tuple[Mask, ...] = ()
        if mask is not None:
            if mask in operands or not _is_square(mask):
                return
            operands[mask] = Layout(_rank(mask) - 2)
            masks = (Mask(mask, False if info(mask).dtype == torch.bool else None),)
        if (verdict := self._is_causal(masks) if masks else True) is not False:
            carried = tuple(self._carry(node, each, dim) for each in dict.fromkeys([key, value]))
            check = None if verdict else Check(masks, info(query).dtype)
            yield node, Causal(query, Division(operands, Layout(dim), carried), check)

    def written_out(self, softmax: Node) -> Iterator[tuple[Node, Causal]]:
        """Both products read keys and values at full length, with zeros for the tokens that are yet to come."""
        last, weights = _without_sinks(softmax)
        scores = _path_to_product(last)
        masks = self._masks_on(scores) if scores else None
        if not scores or not masks or (verdict := self._is_causal(masks)) is False:
            return
        check = None if verdict else Check(masks, info(scores[-1]).dtype)
        for product, queries, other, dim in chain(_with_keys(scores[0]), *map(_with_values, weights)):
            labels = next(labels for each, labels in label(product) if each is queries)
            rows = labels.index(_rank(product) - 2) if product is scores[0] else _rank(queries) - 2
            division = divide(product, queries, Layout(rows))
            if division and other not in division.operands and info(other).shape[dim] == info(last).shape[-1]:
                operands = {**division.operands, other: Layout(dim)}
                carry = replace(self._carry(product, other, dim), padded=True)
                yield product, Causal(queries, Division(operands, division.result, (carry,)), check)

    def _masks_on(self, path: Sequence[Node]) -> tuple[Mask, ...] | None:
        """The masks that the ops of ``path`` apply. Before the first, scores may be scaled or capped."""
        masks: list[Mask] = []
        for scores, node in pairwise(path):
            others = [each for each in node.all_input_nodes if each is not scores]
            if mask := self._mask_of(node, scores):
                masks.append(mask)
            elif not _is_copy(node) and (masks or any(info(each).shape[-1:] not in ((), (1,)) for each in others)):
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
        fill = None if isinstance(fill, Node) and _rank(fill) else element(self._program, fill, ())
        return Mask(mask, hides, float(fill)) if fill is not None and fill.is_Number else None

    def _carry(self, node: Node, operand: Node, dim: int) -> Carry:
        # Backward would keep each part's own copy of the repeated heads, unless the op is recomputed.
        is_saved = self._program.training and origin(node).checkpoint is None
        return Carry(node, operand, dim, repeats=1 if is_saved else _head_repeats(operand))

    def _is_causal(self, masks: tuple[Mask, ...]) -> bool | None:
        """Whether the masks hide every later key. None means that it depends on the call's values."""
        if masks not in self._verdicts:
            self._verdicts[masks] = self._prove(masks)
        return self._verdicts[masks]

    def _prove(self, masks: Sequence[Mask]) -> bool | None:
        later = [self._lowering(mask, _QUERY + 1 + _GAP) for mask in masks]
        # A finite fill replaces what earlier masks did, and so may show a key that they hid.
        last_fill = max((at for at, mask in enumerate(masks) if mask.fill != -math.inf), default=0)
        if any(each == -sympy.oo for each in later[last_fill:]):
            return True
        # A finite mask hides nothing from a query for which it hides every key.
        margin = sympy.Add(*(self._lowering(mask, _QUERY) for mask in masks)) - sum(later)
        if margin.is_Number and not last_fill:
            return margin is not sympy.nan and bool(margin >= HIDING_MARGIN)
        for mask, each in zip(masks, later, strict=True):
            if each.is_Number and each is not sympy.nan and each <= -HIDING_MARGIN:
                return None
            # Values can make a mask causal only if it looks up both the query and the key, as padding does not.
            looked_up = {at for data in each.atoms(Data) for at in data.args}
            if looked_up >= {_QUERY, _QUERY + 1 + _GAP} and mask.node not in self._learned:
                return None
        return False

    def _lowering(self, mask: Mask, key: sympy.Expr) -> sympy.Expr:
        """What the mask adds to the score of ``key``."""
        leading = sympy.symbols(f"leading:{max(_rank(mask.node) - 2, 0)}", integer=True, nonnegative=True)
        value = element(self._program, mask.node, (*leading, _QUERY, key))
        if mask.hides is None or not value.is_Number:
            return value if mask.hides is None else sympy.Function("fill")(value)
        return sympy.sympify(mask.fill if bool(value) == mask.hides else 0)


def _rank(node: Node) -> int:
    return len(info(node).shape)


def _is_square(node: Any) -> bool:
    shape = info(node).shape if isinstance(node, Node) and "tensor" in node.meta else ()
    return len(shape) >= 2 and shape[-1] == shape[-2] != 1


def _is_copy(node: Node) -> bool:
    """Whether each score stays in its row and column, and keeps its value."""
    return (
        op_name(node) in _COPIES
        and node.target is not torch.ops.aten.view.dtype
        and info(node).dtype.is_floating_point
        and info(node).shape[-2:] == info(node.all_input_nodes[0]).shape[-2:]
    )


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags or op_name(node) in ("where", "masked_fill")


def _without_sinks(softmax: Node) -> tuple[Node, list[Node]]:
    """The keys' scores, and their weights. *Sinks* are more scores after those, which only take weight away."""
    (scores,) = softmax.all_input_nodes
    if op_name(scores) != "cat" or arguments(scores)["dim"] not in (-1, _rank(scores) - 1):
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
    operands = node.all_input_nodes if _is_copy(node) or _is_elementwise(node) else ()
    paths = [path for path in map(_path_to_product, operands) if path]
    return [*paths[0], node] if len(paths) == 1 else None


def _with_keys(product: Node) -> Iterator[tuple[Node, Node, Node, int]]:
    """The product, its queries, its keys, and the keys' dimension of tokens."""
    labelled, rank = label(product), _rank(product)
    queries = [each for each, labels in labelled if rank - 2 in labels and None in labels]
    keys = [(each, labels.index(rank - 1)) for each, labels in labelled if rank - 1 in labels and None in labels]
    if len(queries) == len(keys) == 1:
        yield product, queries[0], *keys[0]


def _with_values(weights: Node) -> Iterator[tuple[Node, Node, Node, int]]:
    """The products of softmax's ``weights`` with values, likewise. Dropout and copies keep a weight of 0."""
    for user in weights.users:
        if op_name(user) == "dropout" or ("tensor" in user.meta and _is_copy(user)):
            yield from _with_values(user)
        elif op_name(user) in _PRODUCTS and len(labelled := dict(label(user))) == 2:
            summed = labelled.pop(weights)
            ((values, labels),) = labelled.items()
            if summed.count(None) == labels.count(None) == 1 and summed[-1] is None and _sums_one_letter(user):
                yield user, weights, values, labels.index(None)


def _sums_one_letter(product: Node) -> bool:
    terms, _, result = arguments(product).get("equation", "k->").partition("->")
    return len({letter for letter in terms if letter.isalpha()} - set(result)) == 1


def _head_repeats(node: Node) -> int:
    """How many neighbouring heads are copies of one, as in grouped-query attention."""
    named = arguments(node)
    if op_name(node) == "transpose" and {named["dim0"] % _rank(node), named["dim1"] % _rank(node)} == {2, 3}:
        return _head_repeats(named["self"])
    if _rank(node) != 4:
        return 1
    if op_name(node) == "repeat_interleave" and isinstance(named.get("repeats"), int) and named["dim"] in (1, -3):
        return named["repeats"]
    if op_name(node) in ("reshape", "view") and op_name(expanded := named["self"]) == "expand" and _rank(expanded) == 5:
        rows, heads, repeats, *rest = info(expanded).shape
        is_merged = info(node).shape == (rows, heads * repeats, *rest) and isinstance(repeats, int)
        return repeats if is_merged and info(expanded).stride[2] == 0 else 1
    return 1
