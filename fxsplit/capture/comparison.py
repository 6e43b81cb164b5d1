"""Whether two traces of one model did the same."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import sympy
import torch
from torch.fx.node import Node, map_aggregate

from fxsplit.capture.audit.guards import same
from fxsplit.capture.effects import values_of
from fxsplit.capture.program import Program, alias_of, describe, info, op_name, origin
from fxsplit.capture.tracing import Capture


def first_difference(first: Capture, second: Capture) -> str | None:
    """What the second of two traces with the same symbols did otherwise, as the end of a sentence."""
    if second.program.fallback_reasons:
        return str(second.program.fallback_reasons[0])
    for before, now in zip_longest(first.program.graph.nodes, second.program.graph.nodes):
        if before is None or now is None or _call_of(before) != _call_of(now):
            return f"differs at {describe(now or before)}"
    for name, tensor in second.program.tensors.items():
        other = first.program.tensors[name]
        if not (_are_equal(tensor, other) if name in second.program.constants else tensor is other):
            return f"reads other values as {name}"
    if first.program.results != second.program.results:
        return "returns another structure"
    return None if same(_effects_of(first), _effects_of(second)) else "writes other values"


def does_the_same(symbolic: Program, other: Program) -> bool:
    """Whether the ops and their constants are equal, apart from reshapes, which a fixed size can make needless."""
    if symbolic.fallback_reasons:
        return False
    ours, theirs = _work(symbolic), _work(other)
    return len(ours) == len(theirs) and all(
        isinstance(a, Node | sympy.Basic) or repr(a) == repr(b) for a, b in zip(ours, theirs, strict=True)
    )


def _call_of(node: Node) -> tuple[Any, ...]:
    # As text, a NaN equals itself, and an operand is its name.
    return node.target, repr((node.args, node.kwargs)), origin(node).autocast, origin(node).checkpoint


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _effects_of(capture: Capture) -> tuple[Any, ...]:
    if (effects := capture.effects) is None:
        return ()
    # Any sizes will do for comparing formulas.
    return values_of(effects.writes, dict.fromkeys(capture.program.symbols, 1009)), len(effects.warnings)


def _work(program: Program) -> list[Any]:
    work: list[Any] = []
    for node in program.ops:
        is_part = op_name(node) in ("slice", "select", "narrow")
        selects = is_part and info(node).example != info(node.all_input_nodes[0]).example
        if selects or (alias_of(node) is None and op_name(node) not in ("reshape", "flatten", "contiguous")):
            map_aggregate((op_name(node), node.args, node.kwargs), work.append)
    map_aggregate(program.output.args, work.append)
    return work
