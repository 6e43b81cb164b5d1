"""The integer programme's variables, and the linear expressions that its constraints are written in.

    done[n, s] = 1     if site n is in stage s or an earlier one
    runs[s, p] = 1     if stage s runs in place p: on that device, recomputing or not
    streams[w, s] = 1  if weight w stays on the host, and stage s loads it

These are the only integers. A stage's cost multiplies ``runs`` by the others, which ``_by_place`` makes linear.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pulp
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph, Streams

#: A number, a PuLP variable or a linear expression of them.
Linear = Any

#: The value to beat, in the programme's own unit. HiGHS cannot tell very small numbers apart.
TARGET = 100.0


class Freedom(NamedTuple):
    """What the programme may decide.

    Attributes:
        windows: ``[site, 2]``: the first and the last stage that each site may be in.
        places: For each stage, the places that it may run in.
        most_stages: For each device, how many stages it may run, if that is limited.
        usual: A place for each stage. Leaving any of them must gain the share ``price`` of the value.
        depth: How many of its largest streamed weights a device's buffer holds. With 0, none may be streamed.
    """

    windows: Array
    places: list[list[int]]
    most_stages: list[int] | None = None
    usual: tuple[int, ...] = ()
    price: float = 0.0
    depth: int = 0


class Formulation:
    """A variable that ``freedom`` leaves one value is a plain number. Times ``scale``, costs compare with ``value``."""

    def __init__(self, graph: Graph, freedom: Freedom, scale: float) -> None:
        self.graph, self.freedom, self.places, self.scale = graph, freedom, freedom.places, scale
        self.stages = range(len(self.places))
        self.devices_of: list[list[int]] = [sorted(set(graph.device_of[each].tolist())) for each in self.places]
        self.devices = sorted(set().union(*self.devices_of))
        self.windows = [range(first, last + 1) for first, last in freedom.windows.tolist()]
        self.members = [[site for site, window in enumerate(self.windows) if s in window] for s in self.stages]
        self.problem, self.is_contradictory = pulp.LpProblem("placement", pulp.LpMinimize), False
        self._names = count()
        self._done = {(n, s): self._binary() for n, window in enumerate(self.windows) for s in window[:-1]}
        self._runs: list[dict[int, Linear]] = [
            {p: self._binary() if len(each) > 1 else 1 for p in each} for each in self.places
        ]
        #: By (site, stage), and then by weight.
        self.streams: dict[tuple[int, int], dict[int, Linear]] = {}
        for weight, site in enumerate(graph.streams.site.tolist()) if graph.streams and freedom.depth else ():
            for stage in self.windows[site]:
                if self.weights.size[weight, self.places[stage]].any():
                    self.streams.setdefault((site, stage), {})[weight] = self._binary()
        self._crossings: dict[tuple[int, int, bool], Linear | None] = {}
        self._parts: dict[Hashable, dict[int, Linear]] = {}
        self.value = self.problem.add_variable("value", 0, TARGET)

    @property
    def weights(self) -> Streams:
        assert self.graph.streams is not None
        return self.graph.streams

    @property
    def has_integers(self) -> bool:
        return bool(self._done or self.streams) or any(len(places) > 1 for places in self.places)

    def done(self, site: int, stage: int) -> Linear:
        return self._done.get((site, stage), int(stage >= self.windows[site][-1]))

    def inside(self, site: int, stage: int) -> Linear:
        return self.done(site, stage) - self.done(site, stage - 1)

    def runs(self, stage: int, place: int) -> Linear:
        return self._runs[stage].get(place, 0)

    def runs_on(self, stage: int, device: int) -> Linear:
        if self.devices_of[stage] == [device]:
            return 1
        return sum(self.runs(stage, place) for place in self._places_on(stage, device))

    def placed(self, site: int, stage: int, place: int) -> Linear:
        """inside(site, stage) * runs[stage, place]."""
        return self._by_place(site, stage, self.inside(site, stage))[place]

    def on(self, site: int, device: int) -> Linear:
        return sum(self.placed(site, s, place) for s in self.windows[site] for place in self._places_on(s, device))

    def cost(self, row: int, stage: int, device: int | None = None) -> Linear:
        """One row of a stage's cost: its sites with their streamed weights, and the flows that enter and leave it.

        With ``device``, it is 0 unless the stage runs there.
        """
        graph, terms = self.graph, []
        places = self.places[stage] if device is None else self._places_on(stage, device)

        def term(key: Hashable, indicator: Linear, costs: list[float]) -> Linear:
            if not any(costs):
                return 0.0
            if places == self.places[stage] and min(costs) == max(costs):
                return costs[0] * indicator
            parts = self._by_place(key, stage, indicator)
            return pulp.lpSum(cost * parts[place] for place, cost in zip(places, costs, strict=True) if cost)

        own = graph.own[:, row, places].tolist()
        for site in self.members[stage]:
            paid = term(site, self.inside(site, stage), own[site])
            if streams := self.streams.get((site, stage)):
                added = self.weights.added[:, row, places]
                loads = pulp.lpSum(term(each.name, each, added[w].tolist()) for w, each in streams.items())
                overlaps = row in self.weights.overlapping
                paid += self.maximum([(loads - paid) * self.scale]) * (1 / self.scale) if overlaps else loads
            terms.append(paid)
        for entering, costs in ((True, graph.entering[:, row, places]), (False, graph.leaving[:, row, places])):
            for flow in np.flatnonzero(costs.any(1)).tolist():
                if (crosses := self._crosses(flow, stage, entering)) is not None:
                    terms.append(term((flow, entering), crosses, costs[flow].tolist()))
        return _simplified(pulp.lpSum(terms))

    def most_entering(self, row: int, stage: int) -> float:
        """The most that the flows which enter a stage can add to a row."""
        costs = self.graph.entering[:, row, self.places[stage]].max(1)
        return float(sum(costs[f] for f in np.flatnonzero(costs).tolist() if self._crosses(f, stage, True) is not None))

    def held(self, row: int, device: int) -> Linear:
        """A row summed over a device's stages, with its largest entry and its buffer for streamed weights."""
        stages = [stage for stage in self.stages if device in self.devices_of[stage]]
        total = sum(self.cost(row, stage, device) for stage in stages)
        sizes = [
            (size, self.placed(site, stage, place))
            for stage in stages
            for place in self._places_on(stage, device)
            for site in self.members[stage]
            if (size := float(self.graph.largest[site, row, place]))
        ]
        buffers = [
            (
                float(self.freedom.depth * self.weights.size[w, device] + self.weights.beside[w, device]),
                self._on(each, stage, device),
            )
            for (_, stage), streams in self.streams.items()
            for w, each in streams.items()
            if stage in stages
        ]
        return total + self._largest(sizes) + self._largest(buffers)

    def _largest(self, sizes: list[tuple[float, Linear]]) -> Linear:
        """The largest of the sizes whose indicator is 1."""
        top = max((size for size, _ in sizes), default=0.0)
        return top and top * self.maximum(size / top * indicator for size, indicator in sizes)

    def maximum(self, terms: Iterable[Linear]) -> Linear:
        """A variable no smaller than zero or any term. Minimising presses it down to the largest."""
        terms = [_simplified(term) for term in terms]
        if all(isinstance(term, float | int) for term in terms):
            return max([0, *terms])
        largest = self._continuous()
        for term in terms:
            self.require(largest >= term)
        return largest

    def require(self, constraint: Any) -> None:
        if isinstance(constraint, bool):
            self.is_contradictory |= not constraint
        else:
            self.problem.addConstraint(constraint)

    def assignment(self, values: Mapping[str, float]) -> Assignment:
        """What the solver's values, by the names of the variables, stand for."""
        stage_of = np.array([window[-1] for window in self.windows])
        for (site, _), done in self._done.items():
            stage_of[site] -= round(values[done.name])
        places = (next(p for p, var in runs.items() if len(runs) == 1 or values[var.name] > 0.5) for runs in self._runs)
        streamed = (w for streams in self.streams.values() for w, each in streams.items() if values[each.name] > 0.5)
        return Assignment(tuple(places), stage_of, tuple(streamed))

    def _places_on(self, stage: int, device: int) -> list[int]:
        return [place for place in self.places[stage] if self.graph.device_of[place] == device]

    def _on(self, variable: Linear, stage: int, device: int) -> Linear:
        """variable * runs_on(stage, device)."""
        parts = self._by_place(variable.name, stage, variable)
        return sum(parts[place] for place in self._places_on(stage, device))

    def _by_place(self, key: Hashable, stage: int, indicator: Linear) -> dict[int, Linear]:
        """indicator * runs[stage, p] for each place p: parts that add up to the indicator, each at most its runs."""
        runs = self._runs[stage]
        if len(runs) == 1 or isinstance(indicator, int):
            return {place: indicator * each for place, each in runs.items()}
        if (key, stage) not in self._parts:
            self._parts[key, stage] = parts = {place: self._continuous() for place in runs}
            self.require(pulp.lpSum(parts.values()) == indicator)
            for place, part in parts.items():
                self.require(part <= runs[place])
        return self._parts[key, stage]

    def _crosses(self, flow: int, stage: int, entering: bool) -> Linear | None:
        """1 if the stage holds a target but not the source, or the reverse; None if it never can."""
        key, (source, targets) = (flow, stage, entering), self.graph.flows[flow]
        if key not in self._crossings:
            inner, outer = (targets, [source]) if entering else ([source], targets)
            gaps = [
                self.inside(a, stage) - (0 if b is None else self.inside(b, stage))
                for a in inner
                if a is not None and stage in self.windows[a]
                for b in outer
                if b is None or self.windows[b] != range(stage, stage + 1)
            ]
            self._crossings[key] = self.maximum(gaps) if gaps else None
        return self._crossings[key]

    def _binary(self) -> Linear:
        return self.problem.add_variable(f"x{next(self._names):06}", 0, 1, pulp.LpInteger)

    def _continuous(self) -> Linear:
        return self.problem.add_variable(f"x{next(self._names):06}", 0)


def _simplified(term: Linear) -> Linear:
    """A plain number if ``term`` has no variable, so that the stages which cannot change add no constraint."""
    return term.constant if isinstance(term, pulp.LpAffineExpression) and not term.items() else term
