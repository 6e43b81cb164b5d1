"""Checks what has been lowered, so that a mistake in fxsplit raises at once instead of giving other results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsplit.capture.program import describe, writes
from fxsplit.errors import FxsplitError
from fxsplit.lower.partition import Place
from fxsplit.passes.placements import Division
from fxsplit.runtime.stage_graph import StageGraph
from fxsplit.runtime.wiring import Wiring


def verify_stage(stage: StageGraph, places: Mapping[Node, Place], divisions: Mapping[Node, Division]) -> None:
    """``divisions`` are those of the stage's own nodes."""
    stage.graph.graph.lint()
    _report(_boundary_faults(stage))
    _report(_hidden_state(stage, {tuple(each.location for each in places[node].devices) for node in stage.nodes}))
    _report(_division_faults(stage, divisions))


def verify_wiring(wiring: Wiring) -> None:
    _report(_wiring_faults(wiring))


def _report(faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        raise FxsplitError(
            f'fxsplit made a wrong graph for this model: {fault}. Please report it, and use mode="eager" meanwhile.'
        )


def _boundary_faults(stage: StageGraph) -> Iterator[str]:
    """Only tensors, sizes and a seed go in, and only tensors come out."""
    for node in (*stage.inputs, *stage.outputs):
        if "tensor" not in node.meta:
            yield f"{describe(node)} crosses a stage's boundary, and is not one tensor"
    arguments = len(stage.graph.graph.find_nodes(op="placeholder"))
    if arguments != len(stage.inputs) + len(stage.carried) + len(stage.sizes) + stage.takes_seed:
        yield f"a stage takes {arguments} arguments, which are not its inputs, state, sizes and seed"


def _hidden_state(stage: StageGraph, groups: set[tuple[torch.device, ...]]) -> Iterator[str]:
    """A stage holds no tensor, has no formula left to evaluate, and is on one group of devices."""
    if name := next(iter(stage.graph.state_dict()), None):
        yield f"a stage holds the tensor {name}"
    for node in stage.graph.graph.nodes:
        constants: list[Any] = []
        map_aggregate((node.args, node.kwargs), constants.append)
        if any(isinstance(each, torch.Tensor | sympy.Basic) for each in constants):
            yield f"{node.name} depends on more than the arguments of its stage"
    if len(groups) > 1:
        names = sorted("+".join(map(str, group)) for group in groups)
        yield f"a stage is on several groups of devices, {' and '.join(names)}"


def _division_faults(stage: StageGraph, divisions: Mapping[Node, Division]) -> Iterator[str]:
    """All of a stage's ops run on micro-batches, or none. Those that do agree on each tensor, and change none."""
    for node in stage.nodes if divisions else ():
        if node not in divisions:
            yield f"{describe(node)} needs the whole batch, in a stage that runs on micro-batches"
        elif writes(node):
            yield f"{describe(node)} would write in place once for each micro-batch"
        elif any(divisions[node].shares.get(each) != stage.shares.get(each) for each in node.all_input_nodes):
            yield f"{describe(node)} divides an operand otherwise than the rest of its stage"


def _wiring_faults(wiring: Wiring) -> Iterator[str]:
    """Each value is made once, before it is read, and is read. The schedule knows which stage waits for which."""
    makers: dict[int, int | None] = dict.fromkeys(range(len(wiring.inputs)))
    for index, (stage, cost) in enumerate(zip(wiring.stages, wiring.costs, strict=True)):
        awaited = {None, *(transfer.source for transfer in cost.receives)}
        for value in stage.inputs:
            if value not in makers or makers[value] not in awaited:
                yield f"stage {index} may read value {value} before it is made"
        for value in stage.outputs:
            if makers.setdefault(value, index) != index:
                yield f"value {value} is made twice"
    for value in sorted(makers.keys() ^ wiring.readers.keys()):
        yield f"value {value} is never {'read' if value in makers else 'made'}"
