"""The memory that each node keeps for backward, and needs while it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

from torch.fx import Node

from fxsplit.capture.program import Program, base_of, info, infos
from fxsplit.measure.footprint import Footprint
from fxsplit.measure.lifetimes import last_holders
from fxsplit.passes.batching import Batching


@dataclass(frozen=True)
class Activations:
    """Bytes by node, for the whole batch. A pipelined node needs ``divided`` for one micro-batch at a time.

    Attributes:
        carried: What the parts of a sequence pass on besides, until the last has run.
    """

    kept: Counter[Node]
    divided: Counter[Node]
    undivided: Counter[Node]
    carried: Counter[Node]

    def transient_bytes(self, node: Node, share: float) -> int:
        """``share`` is the largest micro-batch's part of the batch."""
        return int(self.divided[node] * share) + self.undivided[node]


def account(
    program: Program,
    batching: Batching,
    footprints: Mapping[Node, Footprint],
    regions: Mapping[Node, int],
    in_python: Collection[Node],
) -> Activations:
    """Nodes in a region keep only the region's inputs, and rebuild the rest all at once in backward.

    ``in_python`` are the nodes that the model's own code runs, and no graph.
    """
    kept: Counter[Node] = Counter()
    rebuilt: Counter[int | None] = Counter()
    # What its region still holds when a node runs backward. That of later nodes has been freed by then.
    rebuilt_until: dict[Node, int] = {}
    counted: set[tuple[Node, int | None]] = set()

    def keep(tensor: Node, node: Node, region: int | None) -> None:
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
        region = regions.get(node)
        if region is None:
            kept[node] += work.saved_bytes
        else:
            rebuilt[region] += work.saved_bytes
            for operand in node.all_input_nodes:
                if operand.op == "call_function" and regions.get(operand) != region:
                    keep(operand, node, None)
        for tensor in [*(node.all_input_nodes[index] for index in work.saved_operands), *([node] * work.saves_result)]:
            keep(tensor, node, region)
        rebuilt_until[node] = rebuilt[region]

    # In forward, what is kept or cached has been counted. In backward, each live tensor has a gradient instead.
    counted |= {(base_of(node), None) for node in program.cache_bytes if not program.training}
    ahead = _live_bytes(program, batching, in_python, lambda base: (base, None) not in counted)
    behind = _live_bytes(program, batching, (), lambda base: program.training and info(base).requires_grad)
    divided, undivided = Counter[Node](), Counter[Node]()
    for index, node in enumerate(program.ops):
        work = footprints.get(node, Footprint())
        shared = _weight_gradient_bytes(program, batching, node)
        forward = work.forward_bytes - (_bytes(node) if (node, None) in counted else 0)
        backward = work.backward_bytes - shared
        if node in regions:
            backward = max(backward, work.forward_bytes) + rebuilt_until.get(node, 0)
        (part_ahead, whole_ahead), (part_behind, whole_behind) = ahead[index], behind[index + 1]
        if batching.is_main(node):
            divided[node] = max(part_ahead + forward, part_behind + backward)
            undivided[node] = max(whole_ahead, whole_behind + shared)
        else:
            undivided[node] = max(part_ahead + whole_ahead + forward, part_behind + whole_behind + backward + shared)
    carried = Counter[Node]()
    for node, causal in batching.causal.items():
        for carry in causal.division.carried:
            has_gradient = program.training and info(carry.operand).requires_grad
            # Keys that backward needs anyway are kept in their carried form instead.
            carried[node] += carry.size_bytes * (has_gradient + (not program.training or node in regions))
            undivided[node] += info(carry.operand).size_bytes * (has_gradient + (carry.repeats > 1))
    return Activations(kept, divided, undivided, carried)


def _bytes(node: Node) -> int:
    return sum(each.size_bytes for each in infos(node))


def _weight_gradient_bytes(program: Program, batching: Batching, node: Node) -> int:
    """A weight's gradient is as large for one micro-batch as for all."""
    division = batching.divisions.get(node)
    shared = [each for each in node.all_input_nodes if division and each not in division.operands]
    return sum(_bytes(each) for each in shared if program.training and info(each).requires_grad)


def _live_bytes(
    program: Program, batching: Batching, in_python: Collection[Node], counts: Callable[[Node], bool]
) -> list[tuple[int, int]]:
    """Before each op and after the last, the tensors that are still needed: the divided ones, and the whole."""
    ops, last_use = program.ops, last_holders(program, in_python)
    changes = {node: [0, 0] for node in (*ops, program.output)}
    for base in ops:
        if base_of(base) is base and "tensor" in base.meta and counts(base):
            is_whole = not (batching.is_main(base) and all(map(batching.is_main, base.users)))
            changes[base][is_whole] += _bytes(base)
            changes[last_use.get(base, base)][is_whole] -= _bytes(base)
    divided, whole = (accumulate([changes[node][kind] for node in ops], initial=0) for kind in (0, 1))
    return list(zip(divided, whole, strict=True))
