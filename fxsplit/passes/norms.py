"""Finds root-mean-square norms that are written out as five to seven ops. torch has one op for them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxsplit.capture.program import arguments, info, origin

aten = torch.ops.aten


class RmsNorm(NamedTuple):
    """The ops of ``x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)``, in order. The first reads ``x``."""

    nodes: tuple[Node, ...]
    eps: float


def find_rms_norms(graph: Graph) -> list[RmsNorm]:
    """Those whose intermediate results nothing else reads."""
    found = map(_norm_around, graph.find_nodes(op="call_function", target=aten.rsqrt.default))
    return [norm for norm in found if norm and len({origin(node).checkpoint for node in norm.nodes}) == 1]


def _norm_around(root: Node) -> RmsNorm | None:
    shifted = _operand_of(root, aten.rsqrt.default)
    mean = _operand_of(shifted, aten.add.Tensor)
    square = _operand_of(mean, aten.mean.dim)
    x = _operand_of(square, aten.pow.Tensor_Scalar)
    if x is None or shifted is None or mean is None or square is None:
        return None
    (product,), rank, eps = root.users, len(info(x).shape), shifted.args[1]
    if (
        isinstance(eps, int | float)
        and product.target is aten.mul.Tensor
        and set(product.args) == {x, root}
        and square.args[1] == 2
        and list(arguments(mean)["dim"] or ()) in ([-1], [rank - 1])
        and len(info(mean).shape) == rank > 0
        and arguments(shifted)["alpha"] == 1
        and info(x).dtype == info(mean).dtype in (torch.float32, torch.float64)
        # The one op gives a contiguous result.
        and info(x).is_row_major
    ):
        return RmsNorm(_with_casts(x, (square, mean, shifted, root, product)), float(eps))
    return None


def _with_casts(x: Node, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The one op computes half precision in float32 by itself, so it takes in the casts there and back."""
    narrow = _operand_of(x, aten.to.dtype, users=2)
    if narrow is None or info(narrow).dtype not in (torch.float16, torch.bfloat16) or info(x).dtype != torch.float32:
        return nodes
    users = list(nodes[-1].users)
    is_cast_back = len(users) == 1 and users[0].target is aten.to.dtype and info(users[0]).dtype == info(narrow).dtype
    return (x, *nodes, *users) if is_cast_back and info(users[0]).is_row_major else nodes


def _operand_of(node: Node | None, op: Any, users: int = 1) -> Node | None:
    """The first operand of ``node``, if that is a call of ``op`` and has so many users."""
    if node is None or node.target is not op or len(node.users) != users:
        return None
    return node.args[0] if isinstance(node.args[0], Node) else None
