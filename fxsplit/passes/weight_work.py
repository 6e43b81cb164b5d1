"""Finds the casts and gradients of weights that a pipeline computes itself, so that it can choose when."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from fxsplit.capture.program import Program, alias_of, arguments, info, origin
from fxsplit.passes.placements import Division

aten = torch.ops.aten

_LAYERS = (aten.linear.default, aten.embedding.default)


def is_weight_cast(program: Program, node: Node, divisions: Mapping[Node, Division]) -> bool:
    """Whether the node casts a parameter for one pipelined op, as autocast does. That op's stage can do so itself."""
    if node.target is not aten.to.dtype or alias_of(node) is not None or len(node.users) != 1:
        return False
    (user,), (operand,) = node.users, node.all_input_nodes
    is_shared = user in divisions and node not in divisions and node not in divisions[user].operands
    is_plain = len(node.args) == 2 and not node.kwargs and info(node).dtype.is_floating_point
    return is_shared and is_plain and program.is_parameter(operand) and info(operand).dtype.is_floating_point


def trained_weight(node: Node, divisions: Mapping[Node, Division]) -> Node | None:
    """The weight of a pipelined linear layer or embedding, if its gradient can be computed apart from autograd.

    Computing it later keeps the layer's input alive, which would defeat a checkpoint, so layers in one do not count.
    """
    if (
        node.target not in _LAYERS
        or node not in divisions
        or origin(node).checkpoint is not None
        or origin(node).autocast
    ):
        return None
    named = arguments(node)
    weight, bias = named["weight"], named.get("bias")
    is_plain = len(info(weight).shape) == 2 and (bias is None or info(bias).shape == info(weight).shape[:1])
    is_trained = info(node).requires_grad and info(weight).requires_grad and info(weight).dtype.is_floating_point
    return weight if is_plain and is_trained and weight not in divisions[node].operands else None
