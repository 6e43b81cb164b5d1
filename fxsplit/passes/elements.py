"""One element of a tensor, as a formula in its index. This is how a mask that the graph builds is proved causal.

The mask ``arange(n)[None, :] <= arange(n)[:, None]`` has the element ``j <= i`` at ``(i, j)``. At ``(i, i + 1 + d)``
that is 0, for every ``n``, ``i`` and ``d``. True and False are 1 and 0. What is not known is an undefined function of
whatever it may depend on, so a formula is never wrong, only unhelpful. A tensor that anything writes to is not known.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxsplit.capture.program import Program, arguments, base_of, info, op_name, written_bases
from fxsplit.passes.dimensions import label
from fxsplit.passes.division import RESHAPES

Index = tuple[sympy.Expr, ...]

_COPIES = {"alias", "detach", "clone", "contiguous", "expand", "broadcast_to", "to", "_to_copy"}
_PERMUTATIONS = {"permute", "transpose", "t", "mT"}
#: The types that hold every position exactly.
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)
_MAX_DEPTH = 100


class Data(sympy.Function):
    """An element that only a call can tell: ``Data(tensor, *index)``."""


class _Undecided(sympy.Function):
    """A function of its arguments alone: ``_Undecided(op, *operands)``."""


class Elements:
    """The formulas for one program's tensors."""

    def __init__(self, program: Program) -> None:
        self._program, self._written = program, written_bases(program.graph)
        self._known: dict[tuple[Node, Index], sympy.Expr] = {}

    def at(self, node: Any, index: Index, depth: int = 0) -> sympy.Expr:
        """The element at ``index``, to which the node's shape is broadcast."""
        if not isinstance(node, Node):
            return sympy.sympify(int(node) if isinstance(node, bool) else node)
        shape = info(node).shape
        own = index[len(index) - len(shape) :]
        own = tuple(sympy.S.Zero if size == 1 else at for size, at in zip(shape, own, strict=True))
        if (node, own) not in self._known:
            # Nor is an op on a written tensor known: two equal ops may read it before and after the write.
            is_constant = self._written.isdisjoint(map(base_of, (node, *node.all_input_nodes)))
            value = self._evaluate(node, own, depth + 1) if is_constant and depth < _MAX_DEPTH else None
            value = Data(sympy.Symbol(node.name), *own) if value is None else value
            self._known[node, own] = _stored(value, node)
        return self._known[node, own]

    def _evaluate(self, node: Node, index: Index, depth: int) -> sympy.Expr | None:
        name, named = op_name(node), arguments(node)

        def operand(argument: str, at: Index = index) -> sympy.Expr:
            return self.at(named[argument], at, depth)

        if node.op == "get_attr" and node.target in self._program.constants and not index:
            return self.at(self._program.tensors[str(node.target)].item(), index, depth)
        if name.removesuffix("_like") in ("zeros", "ones", "full", "scalar_tensor"):
            return self.at(named.get("fill_value", named.get("s", name.startswith("ones"))), index, depth)
        if name == "arange":
            return named.get("start", 0) + named.get("step", 1) * index[0]
        if name in _COPIES:
            return operand("self")
        if (source := _source_index(node, index)) is not None:
            return operand("self", source)
        if name in ("tril", "triu"):
            offset = index[-1] - index[-2] - named["diagonal"]
            return _choose(_at_least_zero(-offset if name == "tril" else offset), operand("self"), sympy.S.Zero)
        if name == "where" and "other" in named:
            return _choose(operand("condition"), operand("self"), operand("other"))
        if name == "masked_fill":
            return _choose(operand("mask"), operand("value"), operand("self"))
        if name == "index" and _picks_elements(named["self"], named["indices"]):
            return Data(sympy.Symbol(node.name), *(self.at(each, index, depth) for each in named["indices"]))
        if name in _FORMULAS and named.get("alpha", 1) == 1:
            operands = [operand(argument) for argument in ("self", "other") if argument in named]
            if not name.startswith(("bitwise", "__")) or info(node).dtype == torch.bool:
                return _FORMULAS[name](*operands)
        return None


def _picks_elements(tensor: Node, indices: Sequence[Node | None]) -> bool:
    are_numbers = all(each is not None and info(each).dtype != torch.bool for each in indices)
    return are_numbers and len(indices) == len(info(tensor).shape)


def _source_index(node: Node, index: Index) -> Index | None:
    """Where an element of a view is in the tensor that it views."""
    name, named = op_name(node), arguments(node)
    if name not in (*_PERMUTATIONS, *RESHAPES, "slice") or node.target is torch.ops.aten.view.dtype:
        return None
    before, after = info(named["self"]).shape, info(node).shape
    if name in _PERMUTATIONS:
        return tuple(index[dim] for dim in label(node)[0][1] if isinstance(dim, int))
    if name == "slice":
        dim, start = named["dim"] % len(index), sympy.sympify(named["start"] or 0)
        moved = (*index[:dim], start + named["step"] * index[dim], *index[dim + 1 :])
        return moved if start.is_nonnegative else None
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    remaining = (at for size, at in zip(after, index, strict=True) if size != 1)
    return tuple(sympy.S.Zero if size == 1 else next(remaining) for size in before)


def _stored(value: sympy.Expr, node: Node) -> sympy.Expr:
    """``value``, once it is rounded to the node's dtype."""
    dtype = info(node).dtype
    if dtype == torch.bool:
        return _is_nonzero(value)
    if value.is_Number and value is not sympy.nan and not dtype.is_complex:
        return sympy.sympify(torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item())
    return value if value.is_integer and dtype in _EXACT else _Undecided(sympy.Symbol(node.name), value)


def _decide(name: str, holds: bool | None, value: sympy.Expr) -> sympy.Expr:
    return _Undecided(sympy.Symbol(name), value) if holds is None else sympy.Integer(int(holds))


def _is_nonzero(value: sympy.Expr) -> sympy.Expr:
    return _decide("!= 0", None if value.is_zero is None else not value.is_zero, value)


def _at_least_zero(value: sympy.Expr) -> sympy.Expr:
    return _decide(">= 0", value.is_extended_nonnegative, value)


def _above_zero(value: sympy.Expr) -> sympy.Expr:
    return _decide("> 0", value.is_extended_positive, value)


def _choose(condition: sympy.Expr, chosen: sympy.Expr, other: sympy.Expr) -> sympy.Expr:
    if condition.is_Number:
        return other if condition.is_zero else chosen
    return _Undecided(sympy.Symbol("where"), condition, chosen, other)


def _both(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    return _is_nonzero(a) * _is_nonzero(b)


def _neither(*values: sympy.Expr) -> sympy.Expr:
    return sympy.Mul(*(1 - _is_nonzero(value) for value in values))


_FORMULAS: dict[str, Callable[..., sympy.Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": sympy.Abs,
    "ge": lambda a, b: _at_least_zero(a - b),
    "le": lambda a, b: _at_least_zero(b - a),
    "gt": lambda a, b: _above_zero(a - b),
    "lt": lambda a, b: _above_zero(b - a),
    "ne": lambda a, b: _is_nonzero(a - b),
    "eq": lambda a, b: _neither(a - b),
    **dict.fromkeys(["__and__", "bitwise_and", "logical_and"], _both),
    **dict.fromkeys(["__or__", "bitwise_or", "logical_or"], lambda a, b: 1 - _neither(a, b)),
    **dict.fromkeys(["bitwise_not", "logical_not"], _neither),
}
