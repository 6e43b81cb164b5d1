"""Whether a loss is linear in a pipeline's results, so that forward and backward can be interleaved (1F1B).

Backward can start before the last forward only if the loss's gradient for each sample is known in advance. It is
when the loss is a sum of per-sample losses, with a divisor that depends only on inputs and targets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxsplit.capture.program import Program, arguments, descendants, has_gradient, info, op_name, writes
from fxsplit.passes.batching import Batching
from fxsplit.passes.division import RESHAPES

_LINEAR = {"sum", "mean", "add", "sub", "rsub", "neg", "to", "clone", *RESHAPES}


def can_interleave(program: Program, batching: Batching) -> bool:
    """Whether the program has one pipelined phase, and makes its loss linearly from that phase's results."""
    before, pipelined, tail = ([node for node in program.ops if batching.phase(node) == phase] for phase in range(3))
    is_one_phase = len(before) + len(pipelined) + len(tail) == len(program.ops)
    # The backward of a sequence's first part needs that of its last.
    return is_one_phase and not batching.is_along_tokens and is_linear(program, pipelined, tail)


def is_linear(program: Program, pipelined: Sequence[Node], tail: Sequence[Node]) -> bool:
    """Whether the ops ``tail`` make one loss, which is linear in the results of the ops ``pipelined``."""
    unknown = descendants(program.graph, pipelined)
    losses = program.output.all_input_nodes
    if program.results.stores or len(losses) != 1 or losses[0] not in tail or not info(losses[0]).requires_grad:
        return False
    differentiable = (node for node in tail if has_gradient(node))
    inside = set(pipelined)
    reaches_pipeline = any(info(node).requires_grad for node in pipelined if not inside.issuperset(node.users))
    return (
        reaches_pipeline and not any(map(writes, tail)) and all(_is_linear_op(node, unknown) for node in differentiable)
    )


def _is_linear_op(node: Node, unknown: set[Node]) -> bool:
    def is_constant(operand: Any) -> bool:
        return not isinstance(operand, Node) or not (operand in unknown or info(operand).requires_grad)

    named = arguments(node)
    if op_name(node) == "mul":
        return is_constant(named["self"]) or is_constant(named["other"])
    if op_name(node) == "div":
        return is_constant(named["other"]) and named.get("rounding_mode") is None
    return op_name(node) in _LINEAR
