"""Divides a program's ops among the ranks of a pipeline. A rank runs up to three parts:

prelude   what follows from the weights alone or the inputs alone: once a step, on each rank that needs it
body      the rest, one micro-batch at a time, from rank to rank
tail      what mixes the samples at the end, such as a loss's mean: once a step, on the last rank
"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from fxsplit.capture.program import Program, base_of, describe, infos, writes
from fxsplit.passes.batching import Batching
from fxsplit.passes.blocks import find_blocks


class Dependencies:
    """The order among a program's ops.

    Attributes:
        before: For each op, the nodes that must run before it or together with it.
        staged: The ops that follow from both weights and inputs. Each runs in one stage, and any rank repeats the rest.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.before: dict[Node, set[Node]] = {}
        from_weights, from_inputs = set(filter(program.is_parameter, program.graph.nodes)), set(program.inputs)
        for block in find_blocks(program):
            before = {*block.nodes, *block.after, *(each for node in block.nodes for each in node.all_input_nodes)}
            self.before |= dict.fromkeys(block.nodes, before)
            for reached in (from_weights, from_inputs):
                reached.update(() if reached.isdisjoint(before) else block.nodes)
        self.staged = from_weights & from_inputs

    def runnable(self, batching: Batching) -> tuple[Batching, str | None]:
        """``batching``, or else none and the op that mixes samples before the tail. torch cannot pause for that."""
        undivided = (node for node in self.before if node in self.staged and batching.phase(node) == 0)
        node = batching.mixing or next(undivided, None)
        return (Batching(), describe(node)) if node and batching.example > 1 else (batching, None)


class Staging:
    """A program's ops by stage. With an empty ``batching``, the tail is part of the body."""

    def __init__(self, dependencies: Dependencies, batching: Batching, stage_of: Mapping[Node, int], last: int) -> None:
        self._dependencies, self._stage_of, self._last = dependencies, stage_of, last
        staged = [node for node in dependencies.program.ops if node in dependencies.staged]
        #: The stage of each op in any rank's body.
        self.bodies = {node: stage_of[node] for node in staged if not batching.divisions or batching.phase(node) == 1}
        self.tail = [node for node in staged if node not in self.bodies]

    def body(self, stage: int) -> list[Node]:
        return [node for node, own in self.bodies.items() if own == stage]

    def leaving(self, stage: int) -> list[Node]:
        """What a stage sends to the next, for it or for a later one. The last stage's goes to the tail."""
        made = (node for node, own in self.bodies.items() if own <= stage)
        return [node for node in made if any(self.bodies.get(user, stage + 1) > stage for user in node.users)]

    def prelude(self, stage: int) -> set[Node]:
        """The ops of a stage's prelude, and all the inputs and tensors that the stage reads."""
        before, output = self._dependencies.before, self._dependencies.program.output
        pending = [node for node, own in self._stage_of.items() if own == stage and _has_effect(node)]
        pending += (each for node in self.body(stage) for each in before[node])
        if stage == self._last:
            pending += (*output.all_input_nodes, *(each for node in self.tail for each in before[node]))
        found = set()
        while pending:
            if (node := pending.pop()) not in found and node not in self._dependencies.staged:
                found.add(node)
                pending += before.get(node, ())
        return found

    def tensors(self, stage: int) -> set[str]:
        return {str(node.target) for node in self.prelude(stage) if node.op == "get_attr"}


def _has_effect(node: Node) -> bool:
    return not infos(node) or any(base_of(target).op == "get_attr" for target in writes(node))
