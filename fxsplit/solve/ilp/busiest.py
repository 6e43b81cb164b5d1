"""The objective "lowest load on the busiest device". The planner's load is a share of memory."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Graph
from fxsplit.solve.ilp.bounds import least_work, speeds
from fxsplit.solve.ilp.objective import Outlook, water_level
from fxsplit.solve.ilp.variables import Formulation


class Busiest:
    """Every row is summed over a device. Each is a load, and the largest counts."""

    limits: ClassVar[int] = 0

    def start(self, devices: int) -> list[Array]:
        return []

    def advance(self, state: list[Array], cost: Array, previous: Array, device: Array) -> None:
        """The sums over each device, which the search keeps, say everything."""

    def floor(self, cost: Array) -> Array:
        return cost.max(1)

    def estimate(self, state: list[Array], outlook: Outlook) -> Array:
        peak = outlook.held.max((0, 1))
        if outlook.rest is None:
            return peak
        return np.maximum(peak, water_level(outlook.held, outlook.rest, outlook.share).max(0))

    def formulate(self, ilp: Formulation) -> None:
        """For each device d and row r:  held(r, d)  <=  value."""
        for device in ilp.devices:
            for row in range(ilp.graph.own.shape[1]):
                ilp.require(ilp.held(row, device) * ilp.scale <= ilp.value)

    def bound(self, graph: Graph, stages: int) -> float:
        """Some device holds the heaviest site, and the fastest devices share all the work at best."""
        bounds = []
        for row in range(graph.own.shape[1]):
            loads = graph.cheapest[:, row]
            speed = speeds(loads)
            heaviest = np.where(graph.allowed, graph.own[:, row] + graph.largest[:, row], np.inf).min(1).max()
            bounds += [heaviest, least_work(graph, loads * speed, stages) / np.sort(speed)[-stages:].sum()]
        return float(max(bounds))
