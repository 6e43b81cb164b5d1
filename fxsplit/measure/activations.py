"""The memory that each node keeps for backward, and needs while it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from torch.fx import Node

from fxsplit.capture.batching import Batching
from fxsplit.capture.program import Program, base_of, info, infos
from fxsplit.measure.footprint import Footprint


@dataclass(frozen=True)
class Activations:
    """Bytes by node, for the whole batch. A pipelined node needs ``divided`` for one micro-batch at a time."""

    kept: Counter[Node]
    divided: Counter[Node]
    undivided: Counter[Node]

    def transient_bytes(self, node: Node, microbatches: int) -> int:
        return self.divided[node] // microbatches + self.undivided[node]


def account(
    program: Program,
    batching: Batching,
    footprints: Mapping[Node, Footprint],
    region_of: Callable[[Node], Hashable | None],
) -> Activations:
    """Nodes in a region keep only the region's inputs, and rebuild the rest all at once in backward."""
    kept: Counter[Node] = Counter()
    rebuilt: Counter[Hashable] = Counter()
    counted: set[tuple[Node, Hashable]] = set()

    def keep(tensor: Node, node: Node, region: Hashable | None) -> None:
        # Views count once, by the memory that they share.
        base = base_of(tensor)
        if base.op != "call_function" or (base, None) in counted or (base, region) in counted:
            return
        counted.add((base, region))
        if region is None:
            kept[node] += _bytes(base)
        else:
            rebuilt[region] += _bytes(base)

    for node, work in footprints.items() if program.training else ():
        region = region_of(node)
        if region is None:
            kept[node] += work.saved_bytes
        else:
            rebuilt[region] += work.saved_bytes
            for operand in node.all_input_nodes:
                if operand.op == "call_function" and region_of(operand) != region:
                    keep(operand, node, None)
        for tensor in [*(node.all_input_nodes[index] for index in work.saved_operands), *([node] * work.saves_result)]:
            keep(tensor, node, region)

    divided, undivided = Counter[Node](), Counter[Node]()
    for node, (live_divided, live_whole) in _live_bytes(program, batching).items():
        weight_gradients = _weight_gradient_bytes(program, batching, node)
        own = max(footprints.get(node, Footprint()).scratch_bytes - weight_gradients, 0) + rebuilt[region_of(node)]
        divided[node] = live_divided + (own if batching.is_main(node) else 0)
        undivided[node] = live_whole + weight_gradients + (0 if batching.is_main(node) else own)
    return Activations(kept, divided, undivided)


def _bytes(node: Node) -> int:
    return sum(each.size_bytes for each in infos(node))


def _weight_gradient_bytes(program: Program, batching: Batching, node: Node) -> int:
    """A weight's gradient is as large for one micro-batch as for all."""
    division = batching.divisions.get(node)
    shared = [each for each in node.all_input_nodes if division and each not in division.operands]
    return sum(_bytes(each) for each in shared if program.training and info(each).requires_grad)


def _live_bytes(program: Program, batching: Batching) -> dict[Node, tuple[int, int]]:
    """What later nodes still need when a node starts; in backward, its gradients take that place."""
    ops = program.ops
    last_use = {base_of(operand): node for node in (*ops, program.output) for operand in node.all_input_nodes}
    freed: dict[Node, list[Node]] = {}
    for base in ops:
        if base_of(base) is base and "tensor" in base.meta:
            freed.setdefault(last_use.get(base, base), []).append(base)

    live, totals = {}, {True: 0, False: 0}

    def is_divided(base: Node) -> bool:
        return batching.is_main(base) and all(map(batching.is_main, base.users))

    for node in ops:
        live[node] = totals[True], totals[False]
        if base_of(node) is node and "tensor" in node.meta:
            totals[is_divided(node)] += _bytes(node)
        for base in freed.get(node, ()):
            totals[is_divided(base)] -= _bytes(base)
    return live
