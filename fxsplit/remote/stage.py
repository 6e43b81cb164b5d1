"""A graph that runs on another machine, as one differentiable op that returns before its results exist."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import GraphModule, Node

from fxsplit import torch_private as private
from fxsplit.capture.program import Size, describe, info, infos
from fxsplit.capture.sizes import source_of
from fxsplit.errors import FxsplitError
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.partition import Place
from fxsplit.passes.samples import Division
from fxsplit.remote.commands import PortableGraph, dumps
from fxsplit.remote.stream import Handle, Stream
from fxsplit.remote.tensor import Form, RemoteTensor, draw_seed, operand
from fxsplit.runtime.context import Context


@dataclass(frozen=True)
class _Output:
    """
    Attributes:
        shape: Formulas for the whole batch, which micro-batches divide along ``dim``.
        sources: The inputs that its gradient reaches. Any other's must stay None, or weight decay would act on it.
        leaves: Whether it is wanted off the host, and so worth sending without being asked.
    """

    shape: tuple[str, ...]
    dim: int | None
    dtype: torch.dtype
    sources: frozenset[int]
    leaves: bool


class RemoteStage(nn.Module):
    """Called like ``graph``, which runs ``nodes`` on ``inputs`` and returns ``outputs``."""

    def __init__(
        self,
        graph: GraphModule,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        places: Mapping[Node, Place],
        divisions: Mapping[Node, Division],
    ) -> None:
        super().__init__()
        stream = places[nodes[0]].device.remote
        assert stream is not None
        self.graph, self.stream = graph, stream
        if opaque := next((node for node in nodes if isinstance(node.target, OpaqueLayer)), None):
            raise FxsplitError(f"{describe(opaque)} is quantized, and cannot run on {stream.address}. Pin it here.")

        def is_off_host(node: Node) -> bool:
            other = places[node].device.remote if node in places else None
            return node.op != "get_attr" and (other is None or other.connection is not stream.connection)

        def leaves(node: Node) -> bool:
            # A pipeline's result is put together at its first user, and leaves from there in one piece.
            users = [user for user in node.users if user in places or not divisions] or node.users
            return any(map(is_off_host, users))

        sources = _gradient_sources(nodes, inputs)
        self.outputs = [
            _Output(
                shape=tuple(map(_formula, info(node).shape)),
                dim=divisions[node].result.dim if divisions else None,
                dtype=info(node).dtype,
                sources=sources[node],
                leaves=leaves(node),
            )
            for node in outputs
        ]
        layouts = {each: layout for node in nodes if divisions for each, layout in divisions[node].operands.items()}
        divided = [(index, layouts[node].dim) for index, node in enumerate(inputs) if node in layouts]
        #: An input, its divided dimension and the whole size of that, which tell a micro-batch's share of the batch.
        self._ruler = next(((index, dim, _formula(info(inputs[index]).shape[dim])) for index, dim in divided), None)
        #: The inputs whose gradients are wanted off the host. Those of a shared input are first added up there.
        self.returning = {
            index for index, node in enumerate(inputs) if is_off_host(node) and (node in layouts or not divisions)
        }
        graphs = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
        self._draws = any(node.target == "draw" for each in graphs for node in each.nodes)

    @cached_property
    def shipped(self) -> Handle:
        return self.stream.enqueue("build", dumps(PortableGraph.of(self.graph)))[0]

    def forward(self, context: Context, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        seed = None if not self._draws else draw_seed() if context.seed is None else context.seed
        differentiable = [index for index, each in enumerate(inputs) if each.requires_grad and torch.is_grad_enabled()]
        return _Call.apply(self, Context(context.sizes, seed=seed), differentiable, *inputs)

    def form_of(self, output: _Output, context: Context, inputs: Sequence[torch.Tensor]) -> Form:
        shape = [context.size(formula) for formula in output.shape]
        if output.dim is not None and self._ruler is not None:
            index, dim, whole = self._ruler
            shape[output.dim] = shape[output.dim] * inputs[index].shape[dim] // context.size(whole)
        return Form(tuple(shape), output.dtype)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: RemoteStage, context: Context, differentiable: list[int], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        stream, outputs = stage.stream, stage.outputs
        operands, dtypes = [operand(each, stream) for each in inputs], [each.dtype for each in outputs]
        tape, *handles = stream.enqueue(
            "forward", stage.shipped.ref, context, operands, differentiable, dtypes, results=1 + len(outputs)
        )
        stream.flush([handle for handle, each in zip(handles, outputs, strict=True) if each.leaves])
        results = [
            RemoteTensor(handle, stage.form_of(each, context, inputs))
            for handle, each in zip(handles, outputs, strict=True)
        ]
        # The host keeps the activations for as long as autograd keeps this node's tape.
        ctx.stage, ctx.tape, ctx.inputs = stage, tape, len(inputs)
        ctx.forms = {index: Form(tuple(inputs[index].shape), inputs[index].dtype) for index in differentiable}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(result for result, each in zip(results, outputs, strict=True) if each.sources.isdisjoint(differentiable))
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        stage, tape, retain_graph = ctx.stage, ctx.tape, private.backward_retains_graph()
        stream: Stream = stage.stream
        if torch.is_grad_enabled():
            raise FxsplitError(
                f"create_graph=True cannot pass through {stream.address}. "
                "Pin the layers that are differentiated twice to a device of this machine."
            )
        if tape is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )
        ctx.tape = tape if retain_graph else None
        reached = (each.sources for each, given in zip(stage.outputs, gradients, strict=True) if given is not None)
        found = {}
        if wanted := sorted(ctx.forms.keys() & frozenset().union(*reached)):
            operands = [None if each is None else operand(each, stream) for each in gradients]
            handles = stream.enqueue("backward", tape.ref, operands, wanted, retain_graph, results=len(wanted))
            found = {index: RemoteTensor(each, ctx.forms[index]) for index, each in zip(wanted, handles, strict=True)}
            del tape
            stream.flush([each.handle for index, each in found.items() if index in stage.returning])
        return None, None, None, *map(found.get, range(ctx.inputs))


def _gradient_sources(nodes: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, frozenset[int]]:
    sources = {node: frozenset([index]) for index, node in enumerate(inputs)}
    for node in nodes:
        differentiable = any(each.requires_grad for each in infos(node))
        sources[node] = frozenset().union(*(sources[each] for each in node.all_input_nodes if differentiable))
    return sources


def _formula(size: Size) -> str:
    return source_of(sympy.sympify(size))
