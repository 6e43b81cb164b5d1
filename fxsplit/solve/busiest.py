"""The objective "lowest load on the busiest device". The load may be a share of memory, or time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.bounds import least_work, speeds
from fxsplit.solve.graph import Graph
from fxsplit.solve.objective import Outlook, water_level

if TYPE_CHECKING:
    from fxsplit.solve.ilp import Formulation


@dataclass(frozen=True)
class Busiest:
    """Every row is summed over a device. After the limits come the loads, of which the largest counts."""

    limits: int = 0

    def start(self, devices: int) -> list[Array]:
        return []

    def advance(self, state: list[Array], cost: Array, previous: Array, device: Array) -> None:
        """The sums over each device, which the search keeps, say everything."""

    def floor(self, cost: Array) -> Array:
        return cost[:, self.limits :].max(1)

    def estimate(self, state: list[Array], outlook: Outlook) -> Array:
        loads = outlook.held[self.limits :]
        peak = loads.max((0, 1))
        if outlook.rest is None:
            return peak
        return np.maximum(peak, water_level(loads, outlook.rest[self.limits :], outlook.share).max(0))

    def formulate(self, ilp: Formulation) -> None:
        """For each device d and load row r:  held(r, d)  <=  value."""
        for device in ilp.devices:
            for row in range(self.limits, ilp.graph.own.shape[1]):
                ilp.require(ilp.held(row, device) * ilp.scale <= ilp.value)

    def bound(self, graph: Graph, stages: int) -> float:
        """Some device holds the heaviest node, and the fastest devices share all the work at best."""
        bounds = []
        for row in range(self.limits, graph.own.shape[1]):
            loads = graph.cheapest[:, row]
            speed = speeds(loads)
            heaviest = np.where(graph.allowed, graph.own[:, row] + graph.largest[:, row], np.inf).min(1).max()
            bounds += [heaviest, least_work(graph, loads * speed, stages) / np.sort(speed)[-stages:].sum()]
        return float(max(bounds))
