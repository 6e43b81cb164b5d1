"""A first choice of the weights to stream: all of them, less those that the devices turn out to have room for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from fxsplit.solve.candidates import Candidate
from fxsplit.solve.formulate import Formulator, worth_streaming
from fxsplit.solve.graph import Graph
from fxsplit.solve.statement import Problem, Stage


def share_to_stream(formulator: Formulator, graph: Graph, fill: float) -> float:
    """The share of every weight that is streamed if the rest takes ``fill`` of the devices' spare memory."""
    freed_bytes = sum(each.freed.peak_bytes for each in worth_streaming(formulator.problem).values())
    if graph.streams is None or not freed_bytes:
        return 0.0
    room_bytes, largest = formulator.room_bytes, graph.largest[..., 0].max(0)
    needed_bytes = room_bytes[0] * (graph.own[:, : len(largest), 0].sum(0) + len(room_bytes) * largest).max()
    return float(np.clip(1 - fill * (room_bytes.sum() - needed_bytes + freed_bytes) / freed_bytes, 0.05, 1))


def streaming(
    problem: Problem, stages: Sequence[Stage], depth: int, sites: Collection[int] | None = None
) -> list[Stage]:
    """``stages`` with the weights of ``sites``, or else all, streamed through room for ``depth`` of the largest."""
    weights, links = worth_streaming(problem), problem.host.links if problem.host else ()
    chosen = weights.keys() if sites is None else set(sites)
    own = [tuple(site for site in stage.sites if site in chosen and links[stage.device]) for stage in stages]
    sizes = defaultdict[int, list[int]](list)
    for stage, streamed in zip(stages, own, strict=True):
        sizes[stage.device] += [weights[site].size_bytes for site in streamed]
    buffer_bytes = {device: min(depth * max(each, default=0), sum(each)) for device, each in sizes.items()}
    return [
        replace(stage, streamed=streamed, buffer_bytes=buffer_bytes[stage.device] if streamed else 0)
        for stage, streamed in zip(stages, own, strict=True)
    ]


def with_room_used(
    problem: Problem, stages: Sequence[Stage], depth: int, sites: Collection[int] | None = None
) -> Candidate:
    """As ``streaming``, but each device keeps weights, evenly spread, for as long as the simulation leaves it room."""
    candidate, weights = Candidate.of(problem, streaming(problem, stages, depth, sites)), worth_streaming(problem)
    for device, evenly in product(range(len(problem.devices)), (True, False)):
        own = [stage for stage in candidate.stages if stage.device == device and stage.streamed]
        needs = {site: weights[site].freed.peak_bytes for stage in own for site in stage.streamed}
        spare_bytes = problem.devices[device].capacity_bytes - candidate.evaluation.memory[device].peak_bytes
        all_fit = own and sum(needs.values()) <= spare_bytes + own[0].buffer_bytes
        if kept := set(needs) if all_fit else _spread(needs, spare_bytes, evenly):
            rest = {site for stage in candidate.stages for site in stage.streamed} - kept
            if (fuller := Candidate.of(problem, streaming(problem, stages, depth, rest))).peak_share <= 1:
                candidate = fuller
    return candidate


def _spread(needs: dict[int, int], spare_bytes: int, evenly: bool) -> set[int]:
    """Sites that need at most ``spare_bytes`` together: from all along the model, or else the first that fit."""
    kept, total_bytes = set(), sum(needs.values())
    credit_bytes = 0.0 if evenly else float(spare_bytes)
    for site, size_bytes in needs.items():
        credit_bytes += evenly * spare_bytes * size_bytes / total_bytes
        if credit_bytes >= size_bytes:
            credit_bytes -= size_bytes
            kept.add(site)
    return kept
