"""The order in which a call of a lowered program reads its weights, so that streamed ones can be loaded ahead."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from torch.fx import GraphModule, Node

from cost_models.actions import Action, Load, Slot
from fxsplit.capture.program import Program, alias_of, has_gradient, op_name
from fxsplit.lower.partition import Place
from fxsplit.passes.batching import Batching
from fxsplit.runtime.batch import Batch
from fxsplit.runtime.pipeline import Pipeline


def load_order(
    program: Program, places: Mapping[Node, Place], batching: Batching, lowered: GraphModule, batch: Batch
) -> tuple[list[str], list[str]]:
    """The names of the tensors that forward reads, and of those that backward does. Pipelines follow their schedule."""
    reads, pipelines = _Reads(program, places), (each for each in lowered.children() if isinstance(each, Pipeline))
    forward: list[int] = []
    backward: list[int] = []
    in_order = sorted(program.ops, key=lambda node: (batching.phase(node), places[node].stage))
    for phase, run in groupby(in_order, batching.phase):
        if phase % 2:
            pipeline = next(pipelines)
            loads = (Slot(load) for at, stage in enumerate(pipeline.wiring.stages) for load in reads.of(stage.ops, at))
            schedule = pipeline.schedule(batch).with_loads(loads)
            forward += _weights(schedule.forward_pass)
            backward[:0] = _weights(schedule.backward_pass)
        else:
            whole = list(reads.of(list(run)))
            forward += [load.weights for load in whole if not load.is_backward]
            backward[:0] = [load.weights for load in whole if load.is_backward]
    names = list(program.tensors)
    return [names[index] for index in forward], [names[index] for index in backward]


def _weights(actions: Sequence[Action]) -> list[int]:
    return [action.weights for action in actions if isinstance(action, Load)]


class _Reads:
    """Which ops read the program's tensors. A view or a cast of a streamed weight leaves the reading to its users."""

    def __init__(self, program: Program, places: Mapping[Node, Place]) -> None:
        self._places, self._homes = places, [tensor.device for tensor in program.tensors.values()]
        indices = {name: index for index, name in enumerate(program.tensors)}
        self._indices = {node: indices[str(node.target)] for node in program.graph.find_nodes(op="get_attr")}
        for node in program.ops:
            source = node.all_input_nodes[0] if op_name(node) in ("to", "_to_copy") else alias_of(node)
            if source in self._indices:
                self._indices[node] = self._indices[source]

    def of(self, ops: Sequence[Node], stage: int = 0) -> Iterator[Load]:
        """The loads for one run of ``ops``, and then those for its backward."""
        ops = [node for node in ops if node not in self._indices]
        yield from (Load(stage, 0, index) for node in ops for index in self._forward(node))
        for region, run in groupby(reversed(ops), lambda node: self._places[node].region):
            nodes = list(run)
            if region is not None and any(map(has_gradient, nodes)):
                yield from (Load(stage, 0, index, True) for node in reversed(nodes) for index in self._forward(node))
            yield from (Load(stage, 0, index, True) for node in nodes for index in self._backward(node))

    def _forward(self, node: Node) -> list[int]:
        """An op on another device than its weight's reads a copy."""
        indices = (self._indices[operand] for operand in node.all_input_nodes if operand in self._indices)
        return [index for index in indices if self._homes[index] == self._places[node].device.location]

    def _backward(self, node: Node) -> list[int]:
        """Backward needs a weight for the gradient of what it was multiplied with."""
        others = (operand for operand in node.all_input_nodes if operand not in self._indices)
        return self._forward(node) if has_gradient(node) and any(map(has_gradient, others)) else []
