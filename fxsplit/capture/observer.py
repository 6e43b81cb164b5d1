"""Records the ops of a real call, to estimate the costs of a model whose trace stops early.

An object detector, for example, picks boxes by their scores, so a trace on guessed values soon raises an error. The
program that is recorded here is used for planning and is never run.
"""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsplit._compat import torch_private as private
from fxsplit.capture import ops
from fxsplit.capture.audit.owners import callers, model_frame
from fxsplit.capture.audit.provenance import Call, Origin
from fxsplit.capture.graph_builder import GraphBuilder
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.mutation import functionalize
from fxsplit.capture.packing import Packing
from fxsplit.capture.program import Program, TensorInfo, alias_of, info, infos
from fxsplit.capture.tracing import named_tensors
from fxsplit.interrupts import with_cleanup
from fxsplit.trees import tensors_in

T = TypeVar("T")
aten = torch.ops.aten

_MODULE_CALL = getattr(nn.Module, private.CALL).__code__


class Observer(GraphBuilder):
    """Builds the graph of one eager call, as if it were on one device. It keeps none of the call's tensors alive.

    Args:
        stopped: The call's trace, which gives the reason why it runs eagerly.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would not run under this mode, which ops such as ``flex_attention`` need it to."""
        return True

    def __init__(self, model: nn.Module, inputs: Inputs, stopped: Program) -> None:
        super().__init__()
        self._stopped, self._is_training = stopped, torch.is_grad_enabled()
        self._paths = {module: path for path, module in model.named_modules() if path}
        self._weights = {_place(tensor): (name, tensor) for name, tensor in named_tensors(model) if _is_plain(tensor)}
        #: By a tensor's place in memory, and whether it requires a gradient. A new tensor there replaces the old one.
        self._nodes: dict[Hashable, dict[bool, Node]] = {}
        self._calls: list[Call] = []
        self._running: dict[FrameType, Call] = {}
        self._times_called: Counter[str] = Counter()
        self._checkpoints: dict[Any, int | None] = {private.saved_tensor_hooks(): None}
        self._base: FrameType | None = None
        #: Whether the running op's results will need a gradient. Below autograd they do not show it yet.
        self._has_gradient = False
        self._error: Exception | None = None
        for name, tensor in zip(inputs.names(), inputs.tensors, strict=True):
            if _is_plain(tensor):
                self._bind(tensor, self.graph.placeholder(name))

    def run(self, action: Callable[[], T]) -> T:
        depth = private.dispatch_mode_depth()

        def observed() -> T:
            self._base = sys._getframe()
            private.push_dispatch_mode(self)
            return action()

        def leave() -> None:
            while private.dispatch_mode_depth() > depth:
                private.pop_dispatch_mode()
            self._base, self._running, self._checkpoints = None, {}, {}

        return with_cleanup(observed, leave)

    def program(self, result: Any) -> Program:
        """The program of the call that returned ``result``. An error that the recording met is raised here."""
        if self._error is not None:
            raise self._error
        returned = tuple(self._node(tensor) for tensor in tensors_in(result) if _is_plain(tensor))
        self.graph.output(returned)
        functionalize(self.graph, self.tensors, (), prune=False)
        ops_run = (node for node in self.graph.nodes if node.args)
        # No part of this program is known to have a graph, so the reason is about every call in it.
        reason = dataclasses.replace(self._stopped.fallback_reasons[0], calls=tuple(self._calls), is_transient=False)
        return Program(
            graph=self.graph,
            tensors=self.tensors,
            constants=frozenset(),
            symbols={},
            results=Packing(own_leaves=len(returned)),
            calls=tuple(self._calls),
            device_type=self._stopped.device_type,
            training=self._is_training and any(each.requires_grad for node in ops_run for each in infos(node)),
            cache_bytes={},
            fallback_reasons=(reason,),
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = ops.tensors_of(result)
        is_known = isinstance(func, private.OpOverload) and self._error is None
        if is_known and results and all(map(_is_plain, (*results, *ops.tensors_of((args, kwargs))))):
            try:
                self._record(func, args, kwargs or {}, result)
            except Exception as error:
                self._error = error
        return result

    def _record(self, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        needs_gradient = any(each.requires_grad for each in ops.tensors_of((args, kwargs)))
        operands: Any = map_aggregate((tuple(args), kwargs), self._argument)
        self._has_gradient = needs_gradient and torch.is_grad_enabled() and op is not aten.detach.default
        if op is aten._to_copy.default and result.device != args[0].device and result.dtype == args[0].dtype:
            self._nodes[_place(result)] = {self._has_gradient: operands[0][0]}
        else:
            shared = ops.sharing_memory(ops.tensors_of((args, kwargs)), result)
            self._add_op(op, (tuple(args), kwargs), operands, result, shared)
        self._has_gradient = False

    def _argument(self, value: Any) -> Any:
        """Timing an op must not draw from the user's generator, nor may the graph hold a storage."""
        if isinstance(value, Tensor):
            return self._node(value)
        return None if isinstance(value, torch.Generator | torch.UntypedStorage) else value

    def _node(self, tensor: Tensor) -> Node:
        place = _place(tensor)
        if place not in self._nodes:
            name, held = self._weights.get(place) or (f"_tensor{len(self.tensors)}", torch.empty(0, device="meta"))
            self.tensors[name] = held
            node = self.graph.create_node("get_attr", name)
            node.meta["tensor"] = dataclasses.replace(self._describe(tensor), requires_grad=held.requires_grad)
            self._remember(tensor, node)
        if tensor.requires_grad and True not in self._nodes[place]:
            # A custom function's result gets its history after its ops have run.
            self._bind(tensor, self._nodes[place][False])
        known = self._nodes[place]
        return known.get(tensor.requires_grad) or known[True]

    def _describe(self, tensor: Tensor) -> TensorInfo:
        will_need = self._has_gradient and (tensor.is_floating_point() or tensor.is_complex())
        return dataclasses.replace(super()._describe(tensor), requires_grad=tensor.requires_grad or will_need)

    def _remember(self, tensor: Tensor, node: Node) -> None:
        is_new = alias_of(node) is None and node not in self._nodes.get(_place(tensor), {}).values()
        known = self._nodes[_place(tensor)] = {} if is_new else self._nodes.get(_place(tensor), {})
        known[info(node).requires_grad] = node

    def _origin(self) -> Origin:
        """The modules that are running are read off the stack, so that nothing has to be patched."""
        position, running = len(self.graph.nodes), {}
        frames = [frame for frame in callers(sys._getframe(), self._base) if frame.f_code is _MODULE_CALL]
        for frame in reversed(frames):
            if frame in self._running:
                running[frame] = self._running[frame]
            elif path := self._paths.get(module := frame.f_locals["self"]):
                earlier = self._times_called[path]
                self._times_called[path] += 1
                running[frame] = Call(
                    f"{path}@{earlier}" if earlier else path, weakref.ref(module), position, self._line(frame)
                )
                self._calls.append(running[frame])
        self._running = running
        checkpoint = self._checkpoints.setdefault(private.saved_tensor_hooks(), position)
        return Origin(position, tuple(running.values()), self._line(sys._getframe()), checkpoint)

    def _line(self, inner: FrameType) -> str:
        frame = model_frame(inner, self._base)
        return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def is_observing() -> bool:
    return isinstance(private.innermost_dispatch_mode(), Observer)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _place(tensor: Tensor) -> Hashable:
    return private.storage_id(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
