"""Answers a condition that the model computes from Python numbers alone, such as ``(torch.tensor(std) == 0).any()``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsplit._compat import torch_private as private
from fxsplit.capture.audit.guards import SYMBOLIC
from fxsplit.capture.program import base_of, op_name, written_bases

#: Ops that do not round, and so give the same values on every device.
_EXACT = frozenset("clone to _to_copy view reshape unsqueeze eq ne lt le gt ge any all isnan isfinite".split())


def truth_of(condition: Node, constants: Mapping[str, torch.Tensor]) -> bool | None:
    """None unless ``condition`` follows from ``constants`` by exact ops, on tensors that nothing has written to."""
    written = written_bases(condition.graph)

    def value(arg: Any) -> Any:
        if isinstance(arg, SYMBOLIC):
            raise LookupError(arg)
        if not isinstance(arg, Node):
            return torch.device("cpu") if isinstance(arg, torch.device) else arg
        if arg.op == "get_attr":
            return constants[str(arg.target)].cpu()
        if not isinstance(op := arg.target, private.OpOverload) or op_name(arg) not in _EXACT:
            raise LookupError(arg)
        if base_of(arg) in written or arg.meta.get("is_borrowed"):
            raise LookupError(arg)
        args, kwargs = map_aggregate((arg.args, arg.kwargs), value)
        return op(*args, **kwargs)

    try:
        with private.without_any_mode():
            return bool(value(condition))
    except LookupError:
        return None
