"""Calls ATen ops by way of torch's own Python functions, such as ``torch.add`` for ``torch.ops.aten.add.Tensor``.

Both reach the same kernel, but ``torch.ops`` takes a microsecond or two longer to read its arguments. A function is
used only after a trial has shown that it passes such arguments on to exactly that op.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from fxsplit._compat import torch_private as private
from fxsplit.capture.program import bind, info
from fxsplit.interrupts import signals_deferred

#: What a graph calls: a function, or the name of a method of the first argument.
Callee = Callable[..., Any] | str

_FOUND: dict[Hashable, Callee] = {}


def name_ops(graph: Graph) -> Graph:
    """A copy that calls the ATen ops themselves, for whoever reads or transforms it."""
    named = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        kind, target = ("call_function", node.meta["op"]) if "op" in node.meta else (node.op, node.target)
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = named.create_node(kind, target, args, kwargs, node.name)
    return named


def quickest(op: Any, arguments: tuple[Any, ...]) -> Callee:
    """What to call in place of ``op``. ``arguments`` are its args and kwargs, with the program's nodes for tensors."""
    if not isinstance(op, private.OpOverload) or op.namespace != "aten":
        return op
    if op is torch.ops.aten.contiguous.default:
        # The method calls no op if it has nothing to do, so a trial would not show much.
        return "contiguous"
    key = op, str(map_aggregate(arguments, _kind))
    # The user may have replaced the function since it was found.
    candidates = [*private.bindings_named(op.overloadpacket.__name__), op]
    if _FOUND.get(key) not in candidates:
        with signals_deferred(), private.without_any_mode(), private.without_autocast():
            samples = map_aggregate(arguments, _sample)
            _FOUND[key] = next((each for each in candidates[:-1] if _reaches(op, each, *samples)), op)
    return _FOUND[key]


def _kind(value: Any) -> Any:
    """The properties of an argument that decide torch's overload. It may take a one-element tensor for a number."""
    if isinstance(value, Node) and "tensor" in value.meta:
        tensor = info(value)
        return (tensor.dtype, tensor.requires_grad, len(tensor.shape)) if set(tensor.shape) <= {1} else torch.Tensor
    return (sympy.Expr, value.is_integer) if isinstance(value, sympy.Expr) else type(value)


def _sample(value: Any) -> Any:
    if isinstance(value, Node) and "tensor" in value.meta:
        tensor = info(value)
        return torch.empty(tensor.example, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    if isinstance(value, torch.device):
        return torch.device("meta")
    return (2 if value.is_integer else 2.0) if isinstance(value, sympy.Expr) else value


class _Reached(Exception):
    """Ends a trial at its first op, with that op and its arguments."""


class _Trial(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, args, kwargs or {})


def _reaches(op: Any, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    def passed_on(function: Callable[..., Any]) -> Any:
        try:
            with private.below_autograd(), _Trial():
                function(*args, **kwargs)
        except _Reached as reached:
            values = list(bind(*reached.args).values())
            return reached.args[0], map_aggregate(
                values, lambda each: id(each) if torch.is_tensor(each) else repr(each)
            )
        except Exception:
            return None

    wanted, function = passed_on(op), getattr(torch.Tensor, callee) if isinstance(callee, str) else callee
    return wanted is not None and wanted == passed_on(function)
