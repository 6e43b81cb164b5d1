"""Turns a problem into a graph with a stage cost, for each of the two goals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from cost_models.memory import Memory
from fxsplit.errors import FxsplitError
from fxsplit.solve import step_time
from fxsplit.solve.graph import Flow, Graph, Layout, dag, disjoint
from fxsplit.solve.problem import Cost, Problem, Stage
from fxsplit.solve.step_time import BYTES, COPIES, HOST, SERIAL, TIME, StepTime

#: Devices whose costs and links all differ by less than this share can stand in for each other.
ALIKE = 0.04


class Formulator:
    """One problem as arrays. ``modes`` says whether stages may run plainly (False), recompute (True), or either."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...]) -> None:
        self.problem, self.modes, self.devices = problem, modes, len(problem.devices)
        self.device_of = np.tile(np.arange(self.devices), len(modes))
        self.recomputes = np.repeat(modes, self.devices)
        self.ties = disjoint(problem.ties)
        self.values = [value for value in problem.values if value.consumers and value.size_bytes]
        self.size_bytes = np.array([float(value.size_bytes) for value in self.values])
        self.capacity_bytes = np.array([max(device.capacity_bytes, 1e-3) for device in problem.devices], float)
        self.links = np.array([[(link.latency_s, 1 / link.bytes_per_s) for link in row] for row in problem.links]).T
        self.links = self.links.swapaxes(1, 2) * (1 - np.eye(self.devices))  # [latency or s_per_byte, a, b]

    def for_time(self) -> tuple[Graph, StepTime]:
        """Minimise the step's time, within each device's memory."""
        problem, (own, largest, entering) = self.problem, self._memory_rows(reserve_outputs=True)
        if ((own.sum(0) + largest.max(0) + entering.sum(0)) <= 1).all():
            own, largest, entering = own[:, :0], largest[:, :0], entering[:, :0]
        own, entering = np.concatenate([own, self._unit_times()], 1), np.concatenate([entering, self._flow_times()], 1)
        latency_s, s_per_byte = (np.stack([each, each.T]) for each in self.links)
        stage_host_s = problem.microbatches * (1 + problem.training) * problem.task_s
        objective = StepTime(problem.microbatches, latency_s, s_per_byte, stage_host_s, limits=largest.shape[1])
        return self._graph(own, largest, entering, self.links), objective

    def for_memory(self) -> Graph:
        """Minimise the largest share of a device's memory. It takes one mode only."""
        own, largest, entering = self._memory_rows(reserve_outputs=False)
        if not self.problem.training:
            # Copies that are freed at once only break ties. Counted in full, they would keep small weights together.
            entering = entering * 1e-3
        # Tied units share a device, so the first can carry their costs, and the sweep sees them coming.
        for first, *others in self.ties:
            own[first], own[others] = own[[first, *others]].sum(0), 0
        return self._graph(own, largest, entering, self.links[:0])

    def stages(self, layout: Layout) -> tuple[Stage, ...]:
        return tuple(
            Stage(
                int(self.device_of[place]),
                tuple(np.flatnonzero(layout.stage_of == stage).tolist()),
                bool(self.recomputes[place]),
            )
            for stage, place in enumerate(layout.places)
        )

    def layout(self, stages: Sequence[Stage]) -> Layout:
        stage_of = np.zeros(len(self.problem.units), int)
        for index, stage in enumerate(stages):
            stage_of[list(stage.units)] = index
        return Layout(tuple(self.modes.index(s.recompute) * self.devices + s.device for s in stages), stage_of)

    @cached_property
    def allowed(self) -> Array:
        """``[unit, device]``. Raises FxsplitError if the pins leave a unit nowhere to run."""
        units = self.problem.units
        allowed = np.array([[cost is not None for cost in unit.costs] for unit in units])
        for unit in np.flatnonzero(~allowed.any(1)):
            raise FxsplitError(f"No device may run {units[unit].name!r}. Check `pin`, and name at least one device.")
        for tie in self.ties:
            if not (shared := allowed[tie].all(0)).any():
                names = " and ".join(repr(units[unit].name) for unit in tie if not allowed[unit].all())
                raise FxsplitError(f"{names} share a weight, but `pin` keeps them apart. Pin them to one device.")
            allowed[tie] = shared
        return allowed

    @cached_property
    def _costs(self) -> list[list[Cost]]:
        """Where a unit may not run, another device's cost stands in, which keeps the estimates finite."""
        stand_ins = (
            unit.costs[device] for unit, device in zip(self.problem.units, self.allowed.argmax(1), strict=True)
        )
        return [
            [cost or stand_in or Cost(0.0) for cost in unit.costs]
            for unit, stand_in in zip(self.problem.units, stand_ins, strict=True)
        ]

    def _graph(self, own: Array, largest: Array, entering: Array, links: Array) -> Graph:
        edges = ((v.producer, user) for v in self.problem.values if v.producer is not None for user in v.consumers)
        return Graph(
            edges=dag(len(own), edges),
            flows=[Flow(value.producer, tuple(sorted(set(value.consumers)))) for value in self.values],
            ties=self.ties,
            device_of=self.device_of,
            kinds=self._kinds(own.sum(0), links),
            allowed=self.allowed[:, self.device_of],
            own=own,
            largest=largest,
            entering=entering,
            leaving=np.zeros_like(entering),
        )

    def _kinds(self, totals: Array, links: Array) -> list[int]:
        def alike(a: int, b: int) -> bool:
            swapped = np.arange(self.devices)
            swapped[[a, b]] = b, a
            pairs = (totals[:, a], totals[:, b]), (links, links[:, swapped][:, :, swapped])
            close = all((abs(one - other) <= ALIKE * np.maximum(one, other)).all() for one, other in pairs)
            return close and bool((self.allowed[:, a] == self.allowed[:, b]).all())

        kinds: list[int] = []
        for device in range(self.devices):
            kinds.append(next((kind for kind in sorted(set(kinds)) if alike(kind, device)), device))
        return kinds

    def _memory_rows(self, reserve_outputs: bool) -> tuple[Array, Array, Array]:
        """Shares of each device's memory while the model runs, and while the optimizer does."""
        problem, capacity_bytes = self.problem, self.capacity_bytes.copy()
        if reserve_outputs and problem.home is not None:
            returned_bytes = sum(value.size_bytes for value in problem.values if value.returned)
            capacity_bytes[problem.home] = max(capacity_bytes[problem.home] - returned_bytes, 1e-3)
        capacity_bytes = capacity_bytes[self.device_of]
        held = [
            [_sizes(cost.recomputing if recompute else cost.memory) for recompute in self.modes for cost in costs]
            for costs in self._costs
        ]
        shares = np.array(held, float).swapaxes(1, 2) / capacity_bytes
        entering = np.zeros((len(self.values), 2, len(self.device_of)))
        entering[:, 0] = self.size_bytes[:, None] / capacity_bytes
        is_input = np.array([value.producer is None for value in self.values], bool)
        entering[is_input] *= problem.home is not None and self.device_of != problem.home
        return shares[:, :2].copy(), shares[:, 2:] * [[1], [0]], entering

    def _unit_times(self) -> Array:
        problem = self.problem
        times = [[(c.forward_s, c.backward_s, c.serial_s, c.host_s) for c in costs] for costs in self._costs]
        forward_s, backward_s, serial_s, host_s = np.array(times).transpose(2, 0, 1)
        for value in problem.values if problem.home is not None else ():
            # The model's inputs and outputs are charged in full, as if nothing overlapped them.
            if value.producer is None and value.consumers:
                serial_s[min(value.consumers)] += self._home_s(value.size_bytes, value.differentiable)
            elif value.producer is not None and value.returned:
                serial_s[value.producer] += self._home_s(value.size_bytes, value.differentiable)
        rows = np.zeros((len(times), step_time.ROWS, len(self.device_of)))
        rows[:, TIME[0]] = forward_s[:, self.device_of]
        rows[:, TIME[1]] = problem.training * backward_s[:, self.device_of] + self.recomputes * rows[:, TIME[0]]
        rows[:, SERIAL] = serial_s[:, self.device_of]
        rows[:, HOST] = problem.microbatches * (1 + self.recomputes / 3) * host_s[:, self.device_of]
        return rows

    def _home_s(self, size_bytes: int, differentiable: bool) -> Array:
        latency_s, s_per_byte = self.links[:, self.problem.home]
        return (
            bool(size_bytes) * (1 + (self.problem.training and differentiable)) * (latency_s + size_bytes * s_per_byte)
        )

    def _flow_times(self) -> Array:
        problem = self.problem
        flags = [(v.producer is not None, v.split, problem.training and v.differentiable) for v in self.values]
        inner, split, both_ways = np.array(flags, bool).reshape(-1, 3).T
        copies = np.stack([inner & split, inner & split & both_ways], 1)
        rows = np.zeros((len(self.values), step_time.ROWS, len(self.device_of)))
        rows[:, COPIES] = copies[..., None]
        rows[:, BYTES] = (copies * self.size_bytes[:, None] / problem.microbatches)[..., None]
        rows[:, HOST] = problem.microbatches * problem.transfer_s * copies.sum(1, keepdims=True)
        # A whole-batch value may come from any earlier stage, so it gets the mean link into the device.
        latency_s, s_per_byte = self.links.sum(1)[:, self.device_of] / max(self.devices - 1, 1)
        trips = (inner & ~split) * (1 + both_ways)
        rows[:, SERIAL] = trips[:, None] * (latency_s + self.size_bytes[:, None] * s_per_byte)
        return rows


def _sizes(memory: Memory) -> tuple[int, int, int]:
    lasting = memory.weights + memory.gradients + memory.optimizer + memory.cache
    return lasting + memory.activations, lasting + memory.update, memory.transient
