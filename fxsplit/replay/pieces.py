"""Cuts a padded step into runs of ops on one device, and says which of them can be recorded."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch.fx import Node

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.program import alias_of, base_of, infos, op_name
from fxsplit.integrations import OpaqueLayer
from fxsplit.lower.stage import lower_stage
from fxsplit.passes.experts import is_grouped_product
from fxsplit.replay.device_graphs import can_record
from fxsplit.replay.padding import PaddedStep
from fxsplit.runtime.stage_graph import StageGraph

#: Ops that look at their operands' values on the host, although the shapes of their results are known.
_READS_VALUES = re.compile(r"_?linalg_(?!\w*norm)|repeat_interleave\.\w*Tensor")


class Piece(NamedTuple):
    """One that is not recorded runs op by op, between the graphs."""

    stage: StageGraph
    location: torch.device
    is_prologue: bool
    is_recorded: bool


def pieces_of(step: PaddedStep) -> Iterator[Piece]:
    nodes = [node for node in step.program.ops if node in step.places]
    plain = set(step.prologue)
    for node in reversed(nodes):
        # A graph that returned a view of a weight would keep that weight's memory.
        is_for_plain = base_of(node).op == "get_attr" and plain.issuperset(node.users)
        if is_for_plain or _needs_host(node) or not can_record(step.places[node].device):
            plain |= {node, *(user for user in node.users if user.target is operator.getitem)}
    nodes.sort(key=lambda node: (node not in step.prologue, step.places[node].stage))
    for kind, run in groupby(nodes, lambda at: (step.places[at].device.location, at in step.prologue, at not in plain)):
        yield Piece(lower_stage(list(run), step.places, {}), *kind)


def _needs_host(node: Node) -> bool:
    """Whether the op may wait for its device, or run Python that a replay would skip."""
    op = node.target
    if isinstance(op, OpaqueLayer):
        return op.recorded_state() is None
    if not isinstance(op, OpOverload) or alias_of(node):
        return False
    has_mask = any(each.dtype == torch.bool for operand in node.all_input_nodes for each in infos(operand))
    is_masked_write = has_mask and op_name(node) == "index_put"
    return (
        op.namespace != "aten" or is_grouped_product(node) or is_masked_write or bool(_READS_VALUES.match(op.__name__))
    )
