"""What the search needs to know about a goal, and the arithmetic that goals share."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Assignment, Graph
from fxsplit.solve.ilp.variables import Formulation

#: Values that differ by less than this share are equal, and the simpler assignment wins.
TIE = 0.005
#: Stands for an infinite time or load, where sums and differences must stay finite.
NEVER = 1e30
#: The slack in a limit of 1, for rounding.
FULL = 1 + 1e-9


class Outlook(NamedTuple):
    """Partial assignments that end at one site, along the last axis, and what is still to be placed.

    Attributes:
        held: ``[row, device, assignment]``: the rows that are summed over a device.
        rest: ``[row, device]``: the cost if one device took all the remaining sites; None if there are none.
        share: ``[device, assignment]``: the largest part of them that a device may still take.
        revisit: Whether devices may take several stages.
    """

    held: Array
    rest: Array | None = None
    share: Array = np.ones((1, 1))
    revisit: bool = False


class Objective(Protocol):
    """A value to minimise, in three forms: stage by stage, as linear constraints, and as a lower bound.

    A *state* is whatever the objective remembers of a partial assignment: arrays whose last axis runs over assignments.
    """

    @property
    def limits(self) -> int:
        """How many leading rows may not exceed 1 on any device."""

    def start(self, devices: int) -> list[Array]:
        """The state of the one empty assignment."""

    def advance(self, state: list[Array], cost: Array, previous: Array, device: Array) -> None:
        """Add a stage of ``cost[row]`` on ``device`` after one on ``previous``, in place."""

    def floor(self, cost: Array) -> Array:
        """``[stage, place]``: the least value of an assignment with a stage of ``cost[stage, row, place]``."""

    def estimate(self, state: list[Array], outlook: Outlook) -> Array:
        """The value that each assignment may reach; its exact value if nothing remains."""

    def formulate(self, ilp: Formulation) -> None:
        """Constrain ``ilp.value`` from below."""

    def bound(self, graph: Graph, stages: int) -> float:
        """A value that no assignment of exactly this many stages goes below."""


def value_of(graph: Graph, objective: Objective, assignment: Assignment) -> float:
    """The objective's value for a whole assignment; infinite if it breaks a limit."""
    by_stage, held = graph.costs(assignment)
    if (held[: objective.limits] > FULL).any():
        return float("inf")
    state, devices = objective.start(len(graph.kinds)), graph.device_of[list(assignment.places), None]
    for stage, cost in enumerate(by_stage):
        objective.advance(state, cost[:, None], devices[max(stage - 1, 0)], devices[stage])
    return float(objective.estimate(state, Outlook(held[..., None]))[0])


def water_level(start: Array, rest: Array, share: Array) -> Array:
    """The time at which devices, each free from ``start[row, device, assignment]``, could finish the rest together.

    It is the level L at which the sum over devices of  min((L - start) / rest, share)  is 1.
    """
    speed = 1 / np.maximum(rest, 1e-12)[..., None]
    filling, taken = share > 0, np.zeros(())
    # Each round fixes the devices that are full. Three are close enough for an estimate.
    for _ in range(3 if ((share > 0) & (share < 1)).any() else 1):
        rate = speed * filling
        level = (1 - taken + (rate * start).sum(1)) / np.maximum(rate.sum(1), 1 / NEVER)
        if share.min(where=share > 0, initial=1) < 1:
            filling = (share > 0) & ((level[:, None] - start) * speed <= share * FULL)
            taken = (share * ~filling).sum(1)
    missing = 1 - share.sum(0)
    return np.where(missing > 1e-9, NEVER * missing, level)
