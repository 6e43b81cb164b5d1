"""How long each tensor's memory stays allocated in forward, if backward does not need it."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise

from torch.fx import Node

from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.program import Program, base_of, origin


def last_holders(program: Program, in_python: Collection[Node]) -> dict[Node, Node]:
    """For each node that allocates, the node after which its memory is freed.

    A graph frees a tensor at its last use. The ops ``in_python`` are run by the model's own code, which holds an
    argument until the module returns, and a variable until its function does or its line runs again.
    """
    nodes = [*program.ops, program.output]
    position = {node: index for index, node in enumerate(nodes)}
    held = {base_of(operand): node for node in nodes for operand in node.all_input_nodes}
    end_of: dict[Call | None, Node] = {call: node for node in nodes for call in origin(node).calls}
    end_of[None] = program.output

    def hold(tensor: Node, until: Node) -> None:
        base = base_of(tensor)
        held[base] = max(held.get(base, until), until, key=position.__getitem__)

    def hold_as_argument(tensor: Node, user: Node) -> None:
        if outermost := next((call for call in origin(user).calls if call not in origin(tensor).calls), None):
            hold(tensor, end_of[outermost])

    # What each line of each call has last assigned, which is taken to be the result of its last op.
    assigned: dict[tuple[Call | None, str], Node] = {}
    for node, following in pairwise(nodes):
        if node in in_python:
            for operand in node.all_input_nodes:
                hold_as_argument(operand, node)
            line, next_line = _lines(node, following)
            if line != next_line or origin(node).calls != origin(following).calls:
                if line in assigned:
                    hold(assigned[line], node)
                assigned[line] = node
    for (call, _), node in assigned.items():
        hold(node, end_of[call])
    return held


def _lines(node: Node, following: Node) -> list[tuple[Call | None, str]]:
    """The innermost call that both nodes are in, with the line of it that leads to each."""
    shared = [ours for ours, theirs in zip(origin(node).calls, origin(following).calls, strict=False) if ours is theirs]
    inner = ((origin(each).calls[len(shared) :], origin(each).source) for each in (node, following))
    return [(shared[-1] if shared else None, calls[0].source if calls else source) for calls, source in inner]
