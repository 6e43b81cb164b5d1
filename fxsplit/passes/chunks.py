"""Finds loops that work on a tensor's rows chunk by chunk to bound memory, as in ``cat([f(c) for c in x.split(n)])``.

The split and the ``cat`` each move rows. But if ``f`` treats every row alike and apart, it does not matter where the
chunks end, so a micro-batch can run the loop on its own rows.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from torch.fx import Node, map_arg

from fxsplit.capture.program import Program, arguments, info, infos, op_name, operands_of, origin
from fxsplit.passes.division import SPLITS, follow
from fxsplit.passes.placements import Division, Placement, Share


@dataclass(frozen=True, eq=False)
class ChunkLoop:
    """The ops from the splits to the ``cat``, in order, and where the rows are in them and in what is split."""

    nodes: tuple[Node, ...]
    rows: Mapping[Node, Share]

    def divisions(self, placements: Mapping[Node, Placement]) -> dict[Node, Division]:
        """How its ops run on a micro-batch; empty unless the micro-batches divide the rows."""
        source = self.nodes[0].all_input_nodes[0]
        if not isinstance(share := placements.get(source), Share) or share.dim != self.rows[source].dim:
            return {}
        own = {node: replace(share, dim=each.dim) for node, each in self.rows.items()}
        return {node: Division({each: own[each] for each in node.all_input_nodes}, own[node]) for node in self.nodes}


def find_chunk_loops(program: Program) -> list[ChunkLoop]:
    return [loop for node in program.ops if op_name(node) == "cat" and (loop := _loop_before(node))]


def _loop_before(cat: Node) -> ChunkLoop | None:
    pieces, rows = tuple(operands_of(cat)), dict[Node, Share]()
    steps = _steps_to(pieces)
    lengths = [info(each).shape[arguments(cat)["dim"]] for each in pieces] if steps else []
    for step in steps:
        share: Placement | None
        if _is_chunks(step):
            split = step[0].all_input_nodes[0]
            share = Share(arguments(split)["dim"] % len(info(step[0]).shape))
            if len(split.all_input_nodes) > 1 or rows.setdefault(split.all_input_nodes[0], share) != share:
                return None
            rows[split] = share
        else:
            share = division.result if (division := follow(step[0], rows)) else None
        if not isinstance(share, Share) or share != Share(share.dim):
            return None
        before, after = info(step[0]).shape[: share.dim], info(step[0]).shape[share.dim + 1 :]
        if [info(each).shape for each in step] != [(*before, length, *after) for length in lengths]:
            return None
        rows |= dict.fromkeys(step, share)
    inside = {node for step in steps for node in (*step, *step[0].all_input_nodes)}
    if not steps or rows[pieces[0]].dim != arguments(cat)["dim"] % len(info(cat).shape):
        return None
    is_closed = all(user in inside or user is cat for node in inside for user in node.users)
    return ChunkLoop((*sorted(inside), cat), {**rows, cat: rows[pieces[0]]}) if is_closed else None


def _steps_to(pieces: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    """The loop's body in order: for each of its ops, the nodes of all turns. Empty if the turns differ."""
    steps, pending = set(), [pieces]
    while pending:
        if (step := pending.pop()) in steps:
            continue
        steps.add(step)
        if not _is_chunks(step):
            is_op = all("tensor" in each.meta and each.all_input_nodes for each in step)
            if len(set(map(_call_without_tensors, step))) > 1 or not is_op or not 1 < len(step) == len(set(step)):
                return []
            pending += zip(*map(operands_of, step), strict=True)
    return sorted(steps)


def _call_without_tensors(node: Node) -> Hashable:
    return node.target, str(map_arg((node.args, node.kwargs), lambda _: "tensor")), origin(node).autocast


def _is_chunks(step: tuple[Node, ...]) -> bool:
    """Whether the nodes are all the results of one split, in order."""
    if step[0].target is not operator.getitem or op_name(split := step[0].all_input_nodes[0]) not in SPLITS:
        return False
    return [each.args for each in step] == [(split, index) for index in range(len(infos(split)))]
