"""Forward and backward interleaved (1F1B), for a program that ends in a loss.

Backward can start before the last forward only if the loss's gradient for each sample is known in
advance. It is when the loss is linear in the pipeline's results: a sum of per-sample losses, with a
divisor that depends only on inputs and targets. The gradient is then the same at any value, even zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxsplit.capture.program import Program, arguments, descendants, info, infos, op_name, writes
from fxsplit.lower.builder import boundary
from fxsplit.lower.emit import Emitter, Target, sources_of
from fxsplit.passes.batching import Batching
from fxsplit.runtime.context import Context
from fxsplit.runtime.pipeline import Pipeline

_LINEAR = {
    "sum",
    "mean",
    "add",
    "sub",
    "rsub",
    "neg",
    "to",
    "clone",
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
}


@dataclass(frozen=True)
class Interleaved:
    """``head`` makes the inputs of the pipeline and of ``tail``, which turns the pipeline's results into the loss."""

    head: GraphModule
    pipeline: Pipeline
    tail: GraphModule

    def __call__(self, context: Context, *tensors: torch.Tensor) -> torch.Tensor:
        inputs, others = self.head.forward(context, *tensors)
        results: list[torch.Tensor] = []
        self.tail.forward(context, *self.pipeline.deferred(results, *inputs), *others)[0].backward()
        with torch.no_grad():
            return self.tail.forward(context, *results, *others)[0]


def emit_interleaved(program: Program, target: Target, batching: Batching) -> Interleaved | None:
    """None if the loss cannot be divided exactly."""
    before, pipelined, after = ([node for node in program.ops if batching.phase(node) == phase] for phase in range(3))
    if len(before) + len(pipelined) + len(after) < len(program.ops) or not is_linear(program, pipelined, after):
        return None
    graph = Graph()
    head = Emitter(program, target, batching, graph, graph.placeholder("context"))
    head.add_placeholders(sources_of(program))
    head.add_phases(before)
    results, inputs = head.add_pipeline("pipeline", sorted(pipelined, key=lambda node: target.places[node].rank))
    others = [node for node in boundary(after)[0] if node not in results]

    graph = Graph()
    tail = Emitter(program, target, batching, graph, graph.placeholder("context"))
    tail.locations = head.locations
    tail.add_placeholders([*results, *others])
    tail.add_phases(after)
    pipeline = head.builder.attributes.pop("pipeline")
    passed_on = tuple(head.builder.copies[node] for node in others)
    return Interleaved(head.builder.finish((inputs, passed_on)), pipeline, tail.builder.finish(tail.results()))


def is_linear(program: Program, pipelined: Sequence[Node], tail: Sequence[Node]) -> bool:
    unknown = descendants(program.graph, pipelined)
    losses = program.output.all_input_nodes
    if len(losses) != 1 or losses[0] not in tail or not info(losses[0]).requires_grad:
        return False
    differentiable = (node for node in tail if any(each.requires_grad for each in infos(node)))
    reaches_pipeline = any(info(node).requires_grad for node in boundary(pipelined)[1])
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
