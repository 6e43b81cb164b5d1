"""Divides a program among the ranks of a pipeline, and emits one rank's share.

prelude   what follows from the weights alone or the inputs alone: once a step, on each rank that needs it
body      the rest, one micro-batch at a time, from rank to rank
tail      what mixes the samples at the end, such as a loss's mean: once a step, on the last rank
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import Node

from fxsplit.capture.program import Program, alias_of, base_of, describe, info, infos, origin, writes
from fxsplit.devices import Device
from fxsplit.lower.partition import Place, assign_stages
from fxsplit.lower.stage import DrawKey, lower_stage
from fxsplit.passes.batching import Batching
from fxsplit.passes.blocks import find_blocks
from fxsplit.passes.regions import checkpoint_regions, recompute_regions
from fxsplit.passes.sites import Site
from fxsplit.runtime.stage_graph import StageGraph


class Dependencies:
    """Which ops must run before which, and which of them are ``heavy``: they need both weights and inputs."""

    def __init__(self, program: Program) -> None:
        self.before: dict[Node, set[Node]] = {}
        self._views: list[Node] = []
        from_weights, from_inputs = set(filter(program.is_parameter, program.graph.nodes)), set(program.inputs)
        for block in find_blocks(program):
            before = {*block.nodes, *block.after, *(each for node in block.nodes for each in node.all_input_nodes)}
            self.before |= dict.fromkeys(block.nodes, before)
            self._views += block.nodes if len(block.nodes) == 1 and _is_whole_view(block.nodes[0]) else ()
            for reached in (from_weights, from_inputs):
                reached.update(() if reached.isdisjoint(before) else block.nodes)
        self.heavy = from_weights & from_inputs

    def light_before(self, nodes: Iterable[Node]) -> set[Node]:
        """Those of ``nodes`` that are not heavy, and all that must run before them."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found and node not in self.heavy:
                found.add(node)
                pending += self.before.get(node, ())
        return found

    def with_late_views(self, stage_of: Mapping[Node, int]) -> dict[Node, int]:
        """Take each view where it is first used, so that it does not cross a cut beside its own base."""
        moved = dict(stage_of)
        for view in filter(self.heavy.__contains__, reversed(self._views)):
            moved[view] = min((moved.get(user, moved[view]) for user in view.users), default=moved[view])
        return moved

    def obstacle(self, batching: Batching) -> str | None:
        """Why the program must run on the whole batch. The engine has no way to pause a pipeline half-way."""
        undivided = (node for node in self.before if node in self.heavy and batching.phase(node) == 0)
        if batching.example > 1 and (node := batching.mixing or next(undivided, None)):
            return describe(node)
        return None


@dataclass(frozen=True)
class Staging:
    """A program's ops by stage. With an empty ``batching``, all that is heavy is in the body."""

    program: Program
    dependencies: Dependencies
    batching: Batching
    sites: Sequence[Site]
    stage_of: Mapping[Node, int]
    last: int

    @cached_property
    def pipelined(self) -> list[Node]:
        heavy = [node for node in self.program.ops if node in self.dependencies.heavy]
        return [node for node in heavy if not self.batching.divisions or self.batching.phase(node) == 1]

    @cached_property
    def tail(self) -> list[Node]:
        rest = self.dependencies.heavy - set(self.pipelined)
        return [node for node in self.program.ops if node in rest]

    def body(self, stage: int) -> list[Node]:
        return [node for node in self.pipelined if self.stage_of[node] == stage]

    def leaving(self, stage: int) -> list[Node]:
        """What a stage sends to the next, for it or for a later one. The last stage's goes to the tail."""
        stage_of = {node: self.stage_of[node] for node in self.pipelined}
        return [
            node
            for node, own in stage_of.items()
            if own <= stage and any(stage_of.get(user, self.last + 1) > stage for user in node.users)
        ]

    def needs(self, stage: int) -> set[Node]:
        """A stage's prelude, with the inputs and the tensors that it or the rest of the stage reads."""
        before = self.dependencies.before
        heavy = [*self.body(stage), *(self.tail if stage == self.last else ())]
        effects = [node for node, own in self.stage_of.items() if own == stage and _has_effect(node)]
        returned = self.program.output.all_input_nodes if stage == self.last else ()
        return self.dependencies.light_before([*(each for node in heavy for each in before[node]), *effects, *returned])

    def tensors(self, stage: int) -> set[str]:
        return {str(node.target) for node in self.needs(stage) if node.op == "get_attr"}

    def emit(
        self, stage: int, device: Device, draw_key: DrawKey, *, recompute: bool
    ) -> tuple[StageGraph, StageGraph, StageGraph]:
        """The stage's prelude, body and tail."""
        places = self._places(stage, device, recompute)

        def function(nodes: Sequence[Node], outputs: Sequence[Node], divisions: Mapping[Node, Any]) -> StageGraph:
            return lower_stage(nodes, places, divisions, outputs=outputs, draw_key=draw_key)

        needed = self.needs(stage)
        prelude = [node for node in self.program.ops if node in needed]
        body = function(self.body(stage), self.leaving(stage), self.batching.divisions)
        tail = function(*((self.tail, self.program.output.all_input_nodes) if stage == self.last else ([], [])), {})
        wanted = [node for node in dict.fromkeys([*body.inputs, *tail.inputs]) if node in needed]
        return function(prelude, wanted, {}), body, tail

    def _places(self, stage: int, device: Device, recompute: bool) -> dict[Node, Place]:
        regions = recompute_regions(self.program, self.sites) if recompute else checkpoint_regions(self.program)
        body = set(self.pipelined)
        return {node: Place(stage, device, regions.get(node) if node in body else None) for node in self.program.ops}


def stages_of_ranks(
    sites: Sequence[Site],
    dependencies: Dependencies,
    planned: Mapping[str, int],
    holders: Mapping[str, Collection[int]],
) -> dict[Node, int]:
    """The plan's stage for each site. One that the plan does not know goes where its operands and weights are."""

    def choose(site: Site, earliest: int) -> int:
        if site.name in planned:
            return max(earliest, planned[site.name])
        before = (each for node in site.nodes for each in dependencies.before[node])
        held = (holders.get(str(node.target), ()) for node in before if node.op == "get_attr")
        return max([earliest, *(min((each for each in stages if each >= earliest), default=0) for stages in held)])

    stages = assign_stages(sites, lambda node: dependencies.before[node] & dependencies.heavy, choose)
    stage_of = {node: stage for site, stage in zip(sites, stages, strict=True) for node in site.nodes}
    return dependencies.with_late_views(stage_of)


def written_tensors(program: Program) -> list[str]:
    bases = (base_of(target) for node in program.ops for target in writes(node))
    return list(dict.fromkeys(str(base.target) for base in bases if base.op == "get_attr"))


def differentiated(program: Program) -> set[Node]:
    """The nodes that the gradient of the program's results reaches."""
    # A write gives a tensor and its views a history, after they were traced and without an edge to show it.
    writers = {node for node in program.ops if writes(node) and _requires_grad(node)}
    written = {base_of(node) for node in writers}
    found = {program.output, *writers}
    for node in reversed(program.graph.nodes):
        if not found.isdisjoint(node.users) and (_requires_grad(node) or (written and base_of(node) in written)):
            found.add(node)
    return found


def _requires_grad(node: Node) -> bool:
    return any(each.requires_grad for each in infos(node))


def _is_whole_view(node: Node) -> bool:
    """Of all of a tensor, and outside the model's own checkpoints."""
    base = alias_of(node)
    if base is None or "tensor" not in base.meta or "tensor" not in node.meta or origin(node).checkpoint is not None:
        return False
    return not writes(node) and info(node).size_bytes >= info(base).size_bytes


def _has_effect(node: Node) -> bool:
    return not infos(node) or any(base_of(target).op == "get_attr" for target in writes(node))
