"""The memory that each node keeps for backward, and needs while it runs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.fx import Node

from fxsplit.capture.program import Program, base_of, bytes_of, info
from fxsplit.measure.footprint import Footprint
from fxsplit.measure.lifetimes import last_holders
from fxsplit.passes.batching import Batching
from fxsplit.passes.regions import snapshots


@dataclass(frozen=True)
class Activations:
    """Each node's memory in bytes, for the whole batch.

    Attributes:
        kept: What autograd saves for backward.
        divided: What it needs while it runs, of which one micro-batch needs only its share.
        undivided: What it needs while it runs, however small the micro-batch.
        carried: The keys and values that earlier parts of a sequence keep for later ones.
        shared: What is made before the pipeline for all its micro-batches, such as a cast of a weight, if not ``kept``.
    """

    kept: Counter[Node]
    divided: Counter[Node]
    undivided: Counter[Node]
    carried: Counter[Node]
    shared: Counter[Node]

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
    """Work out each node's memory. A recomputed region keeps only its inputs, and rebuilds the rest in backward.

    ``in_python`` are the nodes that run eagerly, in the model's own code.
    """
    saved = _Saved(batching)
    for node, work in footprints.items() if program.training else ():
        saved.add(node, work, regions)
        saved.kept[node] += sum(map(bytes_of, snapshots(program, node, regions)))
    # Outside a graph, autocast caches its copies of the weights.
    for node in filter(functools.partial(_is_cached_cast, program), in_python):
        saved.keep(node, node, None)
    counted = {base for base, region in saved.counted if region is None}
    counted |= {base_of(node) for node in program.cache_bytes if not program.training}

    # In forward, what is kept or cached has been counted. In backward, each live tensor has a gradient instead.
    ahead = _live_bytes(program, batching, in_python, lambda base: base not in counted)
    behind = _live_bytes(program, batching, (), lambda base: program.training and info(base).requires_grad)
    divided, undivided = Counter[Node](), Counter[Node]()
    for index, node in enumerate(program.ops):
        work, is_main = footprints.get(node, Footprint()), batching.is_main(node)
        weight_gradients = _weight_gradient_bytes(program, batching, node)
        forward = work.forward_bytes - (bytes_of(node) if node in counted else 0)
        backward = max(work.backward_bytes - weight_gradients, work.forward_bytes * (node in regions))
        (part_ahead, whole_ahead), (part_behind, whole_behind) = ahead[index], behind[index + 1]
        part_rebuilt, whole_rebuilt = saved.rebuilt_until.get(node, (0, 0))
        divided[node] = max(part_ahead + is_main * forward, part_behind + part_rebuilt + is_main * backward)
        whole_behind += whole_rebuilt + weight_gradients
        undivided[node] = max(whole_ahead + (not is_main) * forward, whole_behind + (not is_main) * backward)
    read = {base_of(operand) for node in filter(batching.is_main, program.ops) for operand in node.all_input_nodes}
    made_before = (base for base in read - counted if base.op == "call_function" and not batching.is_main(base))
    shared = Counter({base: bytes_of(base) for base in made_before})
    carried = Counter[Node]()
    for node, causal in batching.causal.items():
        for carry in causal.division.carried:
            has_gradient = program.training and info(carry.operand).requires_grad
            # Keys that backward needs anyway are kept in their carried form instead.
            carried[node] += carry.size_bytes * (has_gradient + (not program.training or node in regions))
            undivided[node] += info(carry.operand).size_bytes * (has_gradient + (carry.prefix.repeats > 1))
    return Activations(saved.kept, divided, undivided, carried, shared)


class _Saved:
    """What autograd saves, collected node by node in running order.

    Attributes:
        counted: Each tensor that is saved, with the region that rebuilds it, or None if it is kept.
        rebuilt_until: The divided and the whole bytes that a node's region still holds when that node runs backward.
    """

    def __init__(self, batching: Batching) -> None:
        self.kept = Counter[Node]()
        self.counted: set[tuple[Node, int | None]] = set()
        self.rebuilt_until: dict[Node, tuple[int, int]] = {}
        self._batching, self._rebuilt = batching, Counter[tuple[int | None, bool]]()

    def add(self, node: Node, work: Footprint, regions: Mapping[Node, int]) -> None:
        region = regions.get(node)
        self._count(work.saved_bytes, node, region, self._batching.is_main(node))
        for operand in node.all_input_nodes if region is not None else ():
            if regions.get(operand) != region:
                self.keep(operand, node, None)
        for tensor in [*(node.all_input_nodes[index] for index in work.saved_operands), *([node] * work.saves_result)]:
            self.keep(tensor, node, region)
        self.rebuilt_until[node] = self._rebuilt[region, True], self._rebuilt[region, False]

    def keep(self, tensor: Node, node: Node, region: int | None) -> None:
        """Views count once, by the memory that they share."""
        base = base_of(tensor)
        if base.op == "call_function" and self.counted.isdisjoint([(base, None), (base, region)]):
            self.counted.add((base, region))
            self._count(bytes_of(base), node, region, self._batching.is_main(base))

    def _count(self, size_bytes: int, node: Node, region: int | None, is_divided: bool) -> None:
        if region is None:
            self.kept[node] += size_bytes
        else:
            self._rebuilt[region, is_divided] += size_bytes


def _is_cached_cast(program: Program, node: Node) -> bool:
    source = node.all_input_nodes[0] if node.target is torch.ops.aten.to.dtype else None
    return source is not None and program.is_parameter(source) and info(source).requires_grad


def _weight_gradient_bytes(program: Program, batching: Batching, node: Node) -> int:
    """A weight's gradient is as large for one micro-batch as for all."""
    division = batching.divisions.get(node)
    shared = [each for each in node.all_input_nodes if division and each not in division.operands]
    return sum(bytes_of(each) for each in shared if program.training and info(each).requires_grad)


def _live_bytes(
    program: Program, batching: Batching, in_python: Collection[Node], counts: Callable[[Node], bool]
) -> list[tuple[int, int]]:
    """Before each op and after the last, the tensors that are still needed: the divided ones, and the whole."""
    ops, last_use = program.ops, last_holders(program, in_python)
    changes = {node: [0, 0] for node in (*ops, program.output)}
    for base in ops:
        if base_of(base) is base and "tensor" in base.meta and counts(base):
            is_whole = not (batching.is_main(base) and all(map(batching.is_main, base.users)))
            changes[base][is_whole] += bytes_of(base)
            changes[last_use.get(base, base)][is_whole] -= bytes_of(base)
    divided, whole = (accumulate([changes[node][kind] for node in ops], initial=0) for kind in (0, 1))
    return list(zip(divided, whole, strict=True))
