"""The objective "shortest step", as a formula that is linear enough for an ILP.

Let each stage wait for the one before it, and each device finish one stage before it starts its next.
With M micro-batches, stage time t and copy time c, a stage's first and last micro-batches end at

    start(s) = max(first(s - 1) + c(s),  last(the device's previous stage))
    first(s) = start(s) + t(s)
    last(s)  = max(start(s) + M t(s),  last(s - 1) + c(s) + t(s),  first(s - 1) + M c(s) + t(s))

The backward pass is the same picture reversed in time, so the same recurrence gives its length. A step
is the longest of both passes, the host's time and the copies of the model's inputs and outputs, plus the work that
nothing overlaps.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy import ndarray as Array

from fxsplit.solve.graph import Graph
from fxsplit.solve.ilp.bounds import least_work, speeds
from fxsplit.solve.ilp.objective import Outlook, water_level
from fxsplit.solve.ilp.variables import TARGET, Formulation, Linear

#: The rows after the limits. The first three are pairs, forward and backward, for one micro-batch.
TIME, BYTES, COPIES, SERIAL, HOST, HOME = [-9, -8], [-7, -6], [-5, -4], -3, -2, -1
ROWS = 9


@dataclass(frozen=True, eq=False)
class StepTime:
    """Seconds for a step.

    Attributes:
        latency_s: ``[direction, a, b]``, for a stage on device b after one on device a.
        s_per_byte: Likewise.
        stage_host_s: The host's time in a step to start one stage's tasks.
    """

    microbatches: int
    latency_s: Array
    s_per_byte: Array
    stage_host_s: float
    limits: int = 0

    def start(self, devices: int) -> list[Array]:
        """When each device is free, first(s), last(s), and the sums of the rows SERIAL, HOST and HOME."""
        return [np.zeros((*shape, 1)) for shape in ((2, devices), (2,), (2,), (), (), ())]

    def advance(self, state: list[Array], cost: Array, previous: Array, device: Array) -> None:
        free, first, last, serial, host, home = state
        each, time = np.arange(len(device)), cost[TIME]
        copy = cost[BYTES] * self.s_per_byte[:, previous, device] + cost[COPIES] * self.latency_s[:, previous, device]
        start = np.maximum(first + copy, free[:, device, each])
        arrived = np.maximum(last + copy, first + self.microbatches * copy)
        free[:, device, each] = last[:] = np.maximum(start + self.microbatches * time, arrived + time)
        first[:] = start + time
        serial += cost[SERIAL]
        host += cost[HOST] + self.stage_host_s
        home += cost[HOME]

    def floor(self, cost: Array) -> Array:
        return np.maximum(self.microbatches * cost[:, TIME].sum(1), cost[:, HOME]) + cost[:, SERIAL]

    def estimate(self, state: list[Array], outlook: Outlook) -> Array:
        free, first, last, serial, host, home = state
        if (rest := outlook.rest) is None:
            return np.maximum(last.sum(0), np.maximum(host, home)) + serial
        # The last micro-batch still has to pass through the rest, at best on the fastest devices with room.
        fastest = np.argsort(rest[TIME].sum(0), kind="stable")
        taken = np.diff(np.minimum(outlook.share[fastest].cumsum(0), 1), axis=0, prepend=0)
        latency = rest[TIME][:, fastest] @ taken
        level = water_level(np.maximum(free, first[:, None]), self.microbatches * rest[TIME], outlook.share)
        if not outlook.revisit:
            level += latency - (level - first) / self.microbatches
        devices = np.maximum(level, last + latency).sum(0)
        return np.maximum(devices, np.maximum(host + rest[HOST].min(), home)) + serial + rest[SERIAL].min()

    def formulate(self, ilp: Formulation) -> None:
        """value  >=  serial + max(forward + backward, host, home)."""
        serial = sum(ilp.cost(SERIAL, stage) for stage in ilp.stages) * ilp.scale
        host = sum(ilp.cost(HOST, stage) + self.stage_host_s for stage in ilp.stages) * ilp.scale
        ilp.require(serial + self._one_pass(ilp, 0) + self._one_pass(ilp, 1) <= ilp.value)
        ilp.require(serial + host <= ilp.value)
        ilp.require(serial + sum(ilp.cost(HOME, stage) for stage in ilp.stages) * ilp.scale <= ilp.value)

    def _one_pass(self, ilp: Formulation, direction: int) -> Linear:
        """The recurrence at the top of this file. Returns last(the last stage).

        No time exceeds TARGET, so taking that off a term switches it off where the stage runs on another device.
        """
        count, first, last = self.microbatches, 0.0, 0.0
        free: dict[int, Linear] = dict.fromkeys(ilp.devices, 0.0)
        for stage, devices in enumerate(ilp.devices_of):
            time_on = {device: ilp.cost(TIME[direction], stage, device) * ilp.scale for device in devices}
            elsewhere = {device: TARGET * (1 - ilp.runs_on(stage, device)) for device in devices}
            time, copy = sum(time_on.values()), self._copy(ilp, direction, stage)
            start = ilp.maximum([first + copy, *(free[device] - elsewhere[device] for device in devices)])
            last = ilp.maximum([start + count * time, last + copy + time, first + count * copy + time])
            first = start + time
            for device in devices:
                busy = free[device] + count * time_on[device]
                free[device] = ilp.maximum([busy, last - elsewhere[device]]) if len(devices) > 1 else last
        return ilp.maximum(free.values())

    def _copy(self, ilp: Formulation, direction: int, stage: int) -> Linear:
        """c(s): at least the time on the quickest link that the stage may use, and on each slower one if it does."""
        if not stage:
            return 0.0
        rows, pairs = (BYTES[direction], COPIES[direction]), product(*ilp.places[stage - 1 : stage + 1])
        device_of = ilp.graph.device_of.tolist()
        ends = sorted({(device_of[a], device_of[b]) for a, b in pairs if a != b}) or [(0, 0)]
        size, copies = (ilp.cost(row, stage) for row in rows)
        most = np.array([ilp.most_entering(row, stage) for row in rows])
        rates = np.array([[self.s_per_byte[direction, a, b], self.latency_s[direction, a, b]] for a, b in ends])
        rates *= ilp.scale
        least = rates.min(0)
        terms = [size * float(least[0]) + copies * float(least[1])]
        for (a, b), rate in zip(ends, rates, strict=True):
            if slack := float((rate - least) @ most):
                unused = 2 - ilp.runs_on(stage - 1, a) - ilp.runs_on(stage, b)
                terms.append(size * float(rate[0]) + copies * float(rate[1]) - slack * unused)
        return ilp.maximum(terms) if len(terms) > 1 else terms[0]

    def bound(self, graph: Graph, stages: int | None = None) -> float:
        """Without ``stages``, a quicker bound that holds for any number of them."""
        time, count = graph.cheapest[:, TIME].sum(1), self.microbatches
        speed = speeds(time)
        rate = self._best_rate(np.sort(speed)[::-1], stages) if stages else np.sort(speed)[-count:].sum() / count
        devices = least_work(graph, time * speed, stages or len(graph)) / rate
        if self.limits and stages:
            devices = max(devices, self._bound_from_memory(graph, time, stages))
        host, serial = (least_work(graph, graph.cheapest[:, row], len(graph)) for row in (HOST, SERIAL))
        return max(devices, host + (stages or 1) * self.stage_host_s) + serial

    def _bound_from_memory(self, graph: Graph, time: Array, stages: int) -> float:
        """Work that does not fit on the fast devices falls to slower ones.

        Put a price on each device's memory. No assignment holds more than 1 there, so adding the price of what
        it holds and taking off the price of 1 never raises its cost, whatever the prices.
        """
        held = graph.cheapest[:, graph.cheapest[:, : self.limits].sum((0, 2)).argmax()]
        speed, room = speeds(time), speeds(held)

        def least(weight: Array | float, price: Array) -> float:
            return least_work(graph, time * weight + held * price, stages) - price.sum()

        # One micro-batch passes through every stage, so the fastest devices fill up first.
        fastest = np.argsort(-speed)
        slowest_used = fastest[min(np.count_nonzero(room[fastest].cumsum() < 1), len(speed) - 1)]
        path = least(1.0, np.maximum(1 / speed[slowest_used] - 1 / speed, 0) * room)
        # With many, the devices that still have room share what the full ones leave.
        full = water_level(np.zeros((1, len(speed), 1)), time.sum(0)[None], room[:, None]).item() * speed > room
        if full.all():
            return path
        return max(path, self.microbatches * least(speed * ~full, room * full) / speed[~full].sum())

    def _best_rate(self, speed: Array, stages: int) -> float:
        """The most work per micro-batch that a step of one second can hold. ``speed`` is in falling order.

        A device with several stages is busy for at most 1 / M per micro-batch. One with a single stage gets at
        most (1 - total) / (M - 1), where total sums all devices. The best case fills the fastest to these caps.
        """
        count, rates = self.microbatches, [speed[0] / self.microbatches]
        for used in range(2, min(len(speed), stages) + 1):
            looping = min(stages - used, used, count)
            single = (count - looping) / count / max(count - 1 + used - looping, 1)
            rates.append(speed[:looping].sum() / count + speed[looping:used].sum() * single)
        return float(max(rates))
