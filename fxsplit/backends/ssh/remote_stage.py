"""A graph that runs on another machine, as one differentiable op that returns before its results exist."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fxsplit._compat import torch_private as private
from fxsplit.backends.ssh.commands import PortableGraph, dumps
from fxsplit.backends.ssh.stream import Handle, Stream, stream_at
from fxsplit.backends.ssh.tensor import Form, RemoteTensor, operand, will_write
from fxsplit.capture.program import describe, has_gradient, info
from fxsplit.errors import FxsplitError
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.partition import Place
from fxsplit.passes.placements import Carry
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.stage_graph import StageGraph


class RemoteStage:
    """Called like ``StageGraph.run``.

    Attributes:
        sources: For each output, the inputs that it depends on differentiably. Other inputs must get None for a
            gradient, and not zeros, or weight decay would act on them.
        leaving: For each output, whether another machine uses it. If so, it is sent back without waiting to be asked.
        returning: Likewise, the inputs whose gradients are sent back. That leaves out any that all micro-batches share,
            since their gradients are first added up on the host.
    """

    def __init__(self, stage: StageGraph, places: Mapping[Node, Place], stream: Stream) -> None:
        self.stage, self.stream = stage, stream
        if opaque := next((node for node in stage.nodes if isinstance(node.target, OpaqueLayer)), None):
            raise FxsplitError(f"{describe(opaque)} is quantized, and cannot run on {stream.address}. Pin it here.")

        def is_off_host(node: Node) -> bool:
            other = stream_at(places[node].device.location) if node in places else None
            return node.op != "get_attr" and (other is None or other.connection is not stream.connection)

        def is_leaving(node: Node) -> bool:
            # A pipeline's result is joined at its first user, and leaves from there in one piece.
            users = [user for user in node.users if user in places or not stage.shares] or node.users
            return any(map(is_off_host, users))

        self.sources = _gradient_sources(stage)
        self.leaving = [*map(is_leaving, stage.outputs), *(False for _ in stage.carried)]
        self.returning = {
            index
            for index, node in enumerate(stage.inputs)
            if is_off_host(node) and (node in stage.shares or not stage.shares)
        }

    @cached_property
    def shipped(self) -> Handle:
        return self.stream.enqueue("build", dumps(PortableGraph.of(self.stage.graph)))[0]

    def __call__(self, tensors: Sequence[torch.Tensor], batch: Batch, microbatch: int, seed: int) -> Any:
        stage = self.stage
        forms = [
            Form(tuple(batch.shape(node, stage.shares.get(node), microbatch)), info(node).dtype)
            for node in stage.outputs
        ]
        forms += [Form(_carried_shape(each, batch, microbatch), info(each.operand).dtype) for each in stage.carried]
        differentiable = [index for index, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        return _StageCall.apply(self, stage.numbers(batch, seed, microbatch), forms, differentiable, *tensors)


class _StageCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stage: RemoteStage,
        numbers: list[Any],
        forms: list[Form],
        differentiable: list[int],
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        stream = stage.stream
        operands, dtypes = [operand(each, stream) for each in inputs], [each.dtype for each in forms]
        for buffer in inputs[: stage.stage.buffer_count]:
            if isinstance(buffer, RemoteTensor):
                will_write(buffer)
        first_carried = len(stage.stage.outputs)
        tape, *handles = stream.enqueue(
            "forward",
            stage.shipped.ref,
            operands,
            numbers,
            differentiable,
            dtypes,
            first_carried,
            results=1 + len(forms),
        )
        stream.flush([handle for handle, leaves in zip(handles, stage.leaving, strict=True) if leaves])
        results = [RemoteTensor(handle, form) for handle, form in zip(handles, forms, strict=True)]
        # The host keeps the activations for as long as autograd keeps this node's tape.
        ctx.stage, ctx.tape, ctx.inputs = stage, tape, len(inputs)
        ctx.forms = {index: Form(tuple(inputs[index].shape), inputs[index].dtype) for index in differentiable}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(result for result, each in zip(results, stage.sources, strict=True) if each.isdisjoint(differentiable))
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
        reached = (each for each, given in zip(stage.sources, gradients, strict=True) if given is not None)
        found = {}
        if wanted := sorted(ctx.forms.keys() & frozenset().union(*reached)):
            operands = [None if each is None else operand(each, stream) for each in gradients]
            handles = stream.enqueue("backward", tape.ref, operands, wanted, retain_graph, results=len(wanted))
            found = {index: RemoteTensor(each, ctx.forms[index]) for index, each in zip(wanted, handles, strict=True)}
            del tape
            stream.flush([each.handle for index, each in found.items() if index in stage.returning])
        return None, None, None, None, *map(found.get, range(ctx.inputs))


def _carried_shape(carry: Carry, batch: Batch, microbatch: int) -> tuple[int, ...]:
    shape = batch.shape(carry.operand, carry.prefix, microbatch)
    if len(batch.rows) > 1:
        shape[1] //= carry.prefix.repeats
    return tuple(shape)


def _gradient_sources(stage: StageGraph) -> list[frozenset[int]]:
    sources = {node: frozenset([index]) for index, node in enumerate(stage.inputs)}
    earlier = {carry: index for index, carry in enumerate(stage.carried, len(stage.inputs))}
    for node in stage.nodes:
        own = [index for carry, index in earlier.items() if carry.node is node]
        reached = frozenset(own).union(*(sources[each] for each in node.all_input_nodes))
        sources[node] = reached if has_gradient(node) else frozenset()
    return [*(sources[node] for node in stage.outputs), *(sources[each.operand] | {at} for each, at in earlier.items())]
