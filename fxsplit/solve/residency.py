"""The integer programme that picks the weights to stream, together with the cuts.

It is the programme of ``ilp.py`` over blocks of sites, with each stage's device fixed, and with one more family:

    streams[n, s] = 1  if site n is in stage s, and its weights stay on the host

A block's loads hide behind its own compute. What is left over counts as the stage's time, so the programme spreads the
streamed weights evenly, and keeps those that have little compute to hide behind.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pulp
from numpy import ndarray as Array

from fxsplit.solve.formulate import Formulator
from fxsplit.solve.graph import Graph
from fxsplit.solve.ilp.programme import Effort, optimise
from fxsplit.solve.ilp.step_time import HOST, SERIAL, TIME
from fxsplit.solve.ilp.variables import TARGET, Formulation, Freedom, Linear
from fxsplit.solve.merging import within_stages
from fxsplit.solve.simulation.loading import load_times_s
from fxsplit.solve.statement import Problem, Stage, Streamable

#: About how many blocks the model is divided into, and by how many of them a cut may move.
BLOCKS, REACH = 24, 2
#: Even a hidden load takes some of the device's memory bandwidth. This share of its time counts.
LOAD_PRICE = 0.02
#: The smallest weights stay on their devices, up to this share of all. They would only add variables.
NEGLIGIBLE = 0.005


def choose_streamed(
    problem: Problem, start: tuple[Stage, ...], depth: int, target_s: float, effort: Effort, *, move_cuts: bool
) -> tuple[Stage, ...] | None:
    """Stages on the devices of ``start``, with buffers for ``depth`` of their largest streamed weights."""
    formulator = Formulator(problem, (start[0].recompute,))
    graph, objective = formulator.for_time()
    assignment = formulator.assignment(start)
    block_of, stage_of = within_stages(graph, assignment, range(len(start)), max(BLOCKS, 4 * len(start)))
    cuts, blocks = np.flatnonzero(np.diff(stage_of)) + 1, np.arange(len(stage_of))
    windows = np.stack([np.searchsorted(cuts + side * REACH * move_cuts, blocks, side="right") for side in (1, -1)], 1)
    freedom = Freedom(windows, [[place] for place in assignment.places])
    ilp = _Residency(graph.merged(block_of), freedom, TARGET / target_s, formulator, block_of, depth)
    if objective.limits:
        _fit_the_host(ilp, problem)
    values, _ = optimise(ilp, objective, effort)
    if values is None:
        return None
    found = ilp.assignment(values)
    stages = formulator.stages(found._replace(stage_of=found.stage_of[block_of]))
    return tuple(replace(stage, streamed=ilp.streamed(index, values)) for index, stage in enumerate(stages))


def worth_streaming(problem: Problem) -> dict[int, Streamable]:
    weights = {index: site.streamable for index, site in enumerate(problem.sites) if site.streamable}
    sizes = Counter(each.size_bytes for each in weights.values())
    allowed_bytes = NEGLIGIBLE * sum(sizes.elements())
    least = min(
        (size for size in sizes if sum(n * s for s, n in sizes.items() if s <= size) > allowed_bytes), default=0
    )
    return {index: each for index, each in weights.items() if each.size_bytes >= least}


def _fit_the_host(ilp: _Residency, problem: Problem) -> None:
    """sum over n, s of  (host(n) - stored(n)) * streams[n, s]  +  what CPU workers hold  <=  the host's capacity."""
    host = problem.host
    assert host is not None
    needs = [
        (ilp.weights[site].host_bytes - ilp.weights[site].stored_bytes) * streams
        for (site, _), streams in ilp.streams.items()
    ]
    needs += [ilp.held(0, device) * float(ilp.room_bytes[device]) for device in host.workers if device in ilp.devices]
    if needs:
        ilp.require(pulp.lpSum(needs) * (TARGET / max(host.capacity_bytes, 1)) <= TARGET)


class _Residency(Formulation):
    def __init__(
        self, graph: Graph, freedom: Freedom, scale: float, formulator: Formulator, block_of: Array, depth: int
    ) -> None:
        super().__init__(graph, freedom, scale)
        problem = formulator.problem
        assert problem.host is not None
        self.weights, self.room_bytes = worth_streaming(problem), formulator.room_bytes
        self._host, self._microbatches, self._recompute = problem.host, problem.microbatches, formulator.modes[0]
        self._block_of, self._depth = block_of.tolist(), depth
        self._uses = Counter(self.weights.keys()) + Counter(tie[0] for tie in problem.ties for _ in tie[1:])
        self.streams: dict[tuple[int, int], Linear] = {}
        for site in self.weights:
            for stage in self.windows[block_of[site]]:
                if self._host.links[self.devices_of[stage][0]] is not None:
                    self.streams[site, stage] = self._binary()
                    self.require(self.streams[site, stage] <= self.inside(block_of[site], stage))

    def streamed(self, stage: int, values: Mapping[str, float]) -> tuple[int, ...]:
        return tuple(site for site, streams in self._of_stage(stage) if values[streams.name] > 0.5)

    def held(self, row: int, device: int) -> Linear:
        """Less what is streamed, plus the buffer and one gradient that is on its way."""
        share = 1 / float(self.room_bytes[device])
        own = [
            (self.weights[site], streams)
            for (site, stage), streams in self.streams.items()
            if self.devices_of[stage] == [device]
        ]
        passing = [each.freed.update if row else each.freed.activations * (not self._recompute) for each, _ in own]
        freed = pulp.lpSum(
            (each.freed.lasting_bytes + more) * share * streams
            for (each, streams), more in zip(own, passing, strict=True)
        )
        buffer = self.maximum(
            (self._depth * each.size_bytes + each.gradient_bytes + each.freed.activations) * share * streams
            for each, streams in own
        )
        return super().held(row, device) - freed + buffer

    def cost(self, row: int, stage: int, device: int | None = None) -> Linear:
        """With the waits for loads, the host's time for them, and their price."""
        cost = super().cost(row, stage, device)
        if row not in (*TIME, HOST, SERIAL) or (link := self._host.links[self.devices_of[stage][0]]) is None:
            return cost
        by_block = defaultdict(list)
        for site, streams in self._of_stage(stage):
            forward_s, backward_s = load_times_s(self.weights[site], link, recompute=self._recompute)
            added_s = {
                TIME[0]: forward_s,
                TIME[1]: sum(backward_s),
                HOST: self._microbatches * (1 + len(backward_s)) * self._host.load_s,
                SERIAL: self._microbatches * (forward_s + sum(backward_s)) * LOAD_PRICE,
            }
            by_block[self._block_of[site]].append(self._uses[site] * added_s[row] * self.scale * streams)
        added = {block: pulp.lpSum(terms) for block, terms in by_block.items()}
        if row in TIME:
            compute = self.graph.own[:, row, self.places[stage][0]] * self.scale
            added = {block: self.maximum([loads - float(compute[block])]) for block, loads in added.items()}
        return cost + sum(added.values()) * (1 / self.scale)

    def _of_stage(self, stage: int) -> list[tuple[int, Linear]]:
        return [(site, streams) for (site, at), streams in self.streams.items() if at == stage]
