"""Turns a problem into a graph with a stage cost, for each of the two goals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
from numpy import ndarray as Array

from cost_models.memory import Memory
from cost_models.schedule import most_in_flight
from fxsplit.errors import FxsplitError
from fxsplit.solve.graph import Assignment, Flow, Graph, Streams, dag, disjoint
from fxsplit.solve.ilp import step_time
from fxsplit.solve.ilp.step_time import BYTES, COPIES, HOME, HOST, SERIAL, TIME, StepTime
from fxsplit.solve.simulation.loading import load_times_s
from fxsplit.solve.statement import Cost, Problem, Stage, Streamable

#: Devices whose costs and links all differ by less than this share can stand in for each other.
ALIKE = 0.04
#: Even a load that is hidden takes some of the device's memory bandwidth. This share of its time counts.
LOAD_PRICE = 0.02
#: The smallest weights stay on their devices, up to this share of all. They would only add variables.
NEGLIGIBLE = 0.005


class Formulator:
    """One problem as arrays. ``modes`` says whether stages may run plainly (False), recompute (True), or either."""

    def __init__(self, problem: Problem, modes: tuple[bool, ...]) -> None:
        self.problem, self.modes, self.devices = problem, modes, len(problem.devices)
        self.device_of = np.tile(np.arange(self.devices), len(modes))
        self.recomputes = np.repeat(modes, self.devices)
        self.ties = [] if problem.in_order else disjoint(problem.ties)
        self.values = [value for value in problem.values if value.consumers and value.size_bytes]
        self.size_bytes = np.array([float(value.size_bytes) for value in self.values])
        self.capacity_bytes = np.array([max(device.capacity_bytes, 1e-3) for device in problem.devices], float)
        self.links = np.array([[(link.latency_s, 1 / link.bytes_per_s) for link in row] for row in problem.links]).T
        self.links = self.links.swapaxes(1, 2) * (1 - np.eye(self.devices))  # [latency or s_per_byte, a, b]

    def for_time(self) -> tuple[Graph, StepTime]:
        """Minimise the step's time, within each device's memory."""
        problem, (own, largest, entering, leaving) = self.problem, self._memory_rows(self.room_bytes)
        streams = self._streams(self.room_bytes)
        if ((own.sum(0) + largest.max(0) + entering.sum(0) + leaving.sum(0)) <= 1).all():
            own, largest, entering, leaving = (rows[:, :0] for rows in (own, largest, entering, leaving))
            streams = None
        own, entering = np.concatenate([own, self._site_times()], 1), np.concatenate([entering, self._flow_times()], 1)
        leaving = np.pad(leaving, [(0, 0), (0, step_time.ROWS), (0, 0)])
        latency_s, s_per_byte = (np.stack([each, each.T]) for each in self.links)
        stage_host_s = problem.microbatches * (1 + problem.training) * problem.task_s
        objective = StepTime(problem.microbatches, latency_s, s_per_byte, stage_host_s, limits=largest.shape[1])
        return self._graph(own, largest, entering, leaving, self.links, streams), objective

    def for_memory(self) -> Graph:
        """Minimise the largest share of a device's memory. It takes one mode only."""
        own, largest, entering, leaving = self._memory_rows(self.capacity_bytes)
        if not self.problem.training:
            # Copies that are freed at once only break ties. Counted in full, they would keep small weights together.
            entering = entering * 1e-3
        self._charge_ties_in_advance(own)
        if streams := self._streams(self.capacity_bytes):
            streams = streams._replace(added=streams.added[:, : own.shape[1]], overlapping=[])
        return self._graph(own, largest, entering, leaving, self.links[:0], streams)

    def stages(self, assignment: Assignment) -> tuple[Stage, ...]:
        stages = []
        for index, place in enumerate(assignment.places):
            sites = tuple(np.flatnonzero(assignment.stage_of == index).tolist())
            streamed = tuple(sorted(set(sites).intersection(assignment.streamed)))
            stages.append(Stage(int(self.device_of[place]), sites, bool(self.recomputes[place]), streamed))
        return tuple(stages)

    def assignment(self, stages: Sequence[Stage]) -> Assignment:
        stage_of = np.zeros(len(self.problem.sites), int)
        for index, stage in enumerate(stages):
            stage_of[list(stage.sites)] = index
        return Assignment(tuple(self.modes.index(s.recompute) * self.devices + s.device for s in stages), stage_of)

    @cached_property
    def allowed(self) -> Array:
        """``[site, device]``. Raises FxsplitError if the pins leave a site nowhere to run."""
        sites = self.problem.sites
        allowed = np.array([[cost is not None for cost in site.costs] for site in sites])
        for site in np.flatnonzero(~allowed.any(1)):
            raise FxsplitError(f"No device may run {sites[site].name!r}. Check `pin`, and name at least one device.")
        for tie in self.ties:
            if not (shared := allowed[tie].all(0)).any():
                names = " and ".join(repr(sites[site].name) for site in tie if not allowed[site].all())
                raise FxsplitError(f"{names} share a weight, but `pin` keeps them apart. Pin them to one device.")
            allowed[tie] = shared
        return allowed

    @cached_property
    def room_bytes(self) -> Array:
        """``[device]``: the capacity, less the model's results. The limits of ``for_time`` are shares of it."""
        problem, room_bytes = self.problem, self.capacity_bytes.copy()
        if problem.home is not None:
            pipelined = problem.microbatches > 1
            returned_bytes = sum(v.size_bytes * (1 + (pipelined and v.split)) for v in problem.values if v.returned)
            room_bytes[problem.home] = max(room_bytes[problem.home] - returned_bytes, 1e-3)
        return room_bytes

    @cached_property
    def _costs(self) -> list[list[Cost]]:
        """Where a site may not run, another device's cost stands in, which keeps the estimates finite."""
        stand_ins = (
            site.costs[device] for site, device in zip(self.problem.sites, self.allowed.argmax(1), strict=True)
        )
        return [
            [cost or stand_in or Cost(0.0) for cost in site.costs]
            for site, stand_in in zip(self.problem.sites, stand_ins, strict=True)
        ]

    def _charge_ties_in_advance(self, *costs: Array) -> None:
        """Charge the first of some tied sites for them all. They share a device, which the sweep picks at the first."""
        for (first, *others), each in product(self.ties, costs):
            each[first], each[others] = each[[first, *others]].sum(0), 0

    def _graph(
        self, own: Array, largest: Array, entering: Array, leaving: Array, links: Array, streams: Streams | None
    ) -> Graph:
        edges = ((v.producer, user) for v in self.problem.values if v.producer is not None for user in v.consumers)
        return Graph(
            edges=dag(len(own), edges),
            flows=[Flow(value.producer, tuple(sorted(set(value.consumers)))) for value in self.values],
            ties=self.ties,
            device_of=self.device_of,
            kinds=self._kinds(np.concatenate([own, abs(streams.added)], 1).sum(0) if streams else own.sum(0), links),
            allowed=self.allowed[:, self.device_of],
            own=own,
            largest=largest,
            entering=entering,
            leaving=leaving,
            in_order=self.problem.in_order,
            streams=streams,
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

    def _memory_rows(self, capacity_bytes: Array) -> tuple[Array, Array, Array, Array]:
        """Shares of each device's memory while the model runs, and while the optimizer does.

        They are a linear overestimate of what ``evaluate`` simulates: a stage holds as many micro-batches as the
        schedule ever lets it, of its activations, of what it receives and of its results' gradients.
        """
        problem, pipelined = self.problem, self.problem.microbatches > 1
        capacity_bytes = capacity_bytes[self.device_of]
        held = [
            [_sizes(cost.recomputing if recompute else cost.memory) for recompute in self.modes for cost in costs]
            for costs in self._costs
        ]
        lasting, divided, undivided, update, transient = np.moveaxis(np.array(held, float), 2, 0) / capacity_bytes
        own = np.stack([lasting + divided * self._share_in_flight() + undivided, lasting + update], 1)

        flags = [
            (v.producer is None, pipelined and v.split, problem.training and v.differentiable) for v in self.values
        ]
        is_input, pooled, both_ways = np.array(flags, bool).reshape(-1, 3).T[..., None]
        # A pool also has the micro-batch that is arriving and the one that was just read.
        share = (
            np.where(pooled & ~is_input, self._share_in_flight(more=2), 1) * self.size_bytes[:, None] / capacity_bytes
        )
        if problem.in_order:
            share = self.size_bytes[:, None] / capacity_bytes
            pooled = np.ones_like(pooled)
        entering, leaving = share * ~(is_input & (self.device_of == problem.home)), share * (pooled & both_ways)
        return (
            own,
            np.stack([transient, 0 * transient], 1),
            np.stack([entering, entering * pooled], 1),
            np.stack([leaving, leaving], 1),
        )

    def _share_in_flight(self, more: int = 0) -> Array:
        """``[place]``: the most of the batch that a stage keeps at once, with ``more`` micro-batches added."""
        problem, count = self.problem, np.full(len(self.device_of), self.problem.microbatches)
        if problem.schedule == "1f1b":
            count[:] = self.devices - self.device_of if problem.in_order else most_in_flight(self.devices)
        return np.minimum((count + more) / problem.microbatches, 1)

    def _site_times(self) -> Array:
        problem = self.problem
        times = [[(c.forward_s, c.backward_s, c.serial_s, c.host_s) for c in costs] for costs in self._costs]
        forward_s, backward_s, serial_s, host_s = np.array(times).transpose(2, 0, 1)
        home_s = np.zeros_like(serial_s)
        for value in problem.values if problem.home is not None else ():
            if value.size_bytes and (value.consumers if value.producer is None else value.returned):
                # One copy of an input or an output is exposed. The others overlap with the pipeline.
                site = min(value.consumers) if value.producer is None else value.producer
                copies = problem.microbatches if value.split else 1
                latency_s, s_per_byte = self.links[:, problem.home]
                ways = 1 + (problem.training and value.differentiable)
                copy_s = ways * (latency_s + value.size_bytes / copies * s_per_byte)
                serial_s[site] += copy_s
                home_s[site] += (copies - 1) * copy_s
        if decoding := problem.decoding:
            weights = np.array([[cost.memory.weights for cost in costs] for costs in self._costs])
            serial_s += decoding.steps * weights * decoding.s_per_byte
        self._charge_ties_in_advance(serial_s, home_s)
        rows = np.zeros((len(times), step_time.ROWS, len(self.device_of)))
        rows[:, TIME[0]] = forward_s[:, self.device_of]
        rows[:, TIME[1]] = problem.training * backward_s[:, self.device_of] + self.recomputes * rows[:, TIME[0]]
        rows[:, SERIAL], rows[:, HOME] = serial_s[:, self.device_of], home_s[:, self.device_of]
        rows[:, HOST] = problem.microbatches * (1 + self.recomputes / 3) * host_s[:, self.device_of]
        return rows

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

    def _streams(self, capacity_bytes: Array) -> Streams | None:
        problem, host, count = self.problem, self.problem.host, self.problem.microbatches
        if host is None:
            return None
        sites, places = len(problem.sites), len(self.device_of)
        added, on_host = np.zeros((sites, 2 + step_time.ROWS, places)), np.zeros(sites)
        size, beside = np.zeros((2, sites, places))
        uses = Counter(range(sites)) + Counter(tie[0] for tie in problem.ties for _ in tie[1:])
        for (site, weights), (place, device) in product(worth_streaming(problem).items(), enumerate(self.device_of)):
            if link := host.links[device]:
                freed, recompute, rows = weights.freed, self.recomputes[place], added[site, :, place]
                forward_s, backward_s = load_times_s(weights, link, recompute=recompute)
                rows[:2] = (
                    -freed.lasting_bytes - freed.activations * (not recompute),
                    -freed.lasting_bytes - freed.update,
                )
                rows[TIME] = uses[site] * forward_s, uses[site] * sum(backward_s)
                rows[HOST] = count * uses[site] * (1 + len(backward_s)) * host.load_s
                rows[SERIAL] = rows[TIME].sum() * (
                    count * LOAD_PRICE + (problem.decoding.steps if problem.decoding else 0)
                )
                size[site, place], beside[site, place] = weights.size_bytes, weights.gradient_bytes + freed.activations
                on_host[site] = weights.host_bytes - weights.stored_bytes
        workers, by_place = capacity_bytes * np.isin(range(self.devices), host.workers), capacity_bytes[self.device_of]
        added[:, :2] /= by_place
        shares = (
            size / by_place,
            beside / by_place,
            *(each / max(host.capacity_bytes, 1) for each in (on_host, workers)),
        )
        return Streams(np.arange(sites), added, TIME, *shares)


def worth_streaming(problem: Problem) -> dict[int, Streamable]:
    """The weights that may be streamed, by site, without the smallest."""
    weights = {index: site.streamable for index, site in enumerate(problem.sites) if site.streamable}
    sizes = np.sort([each.size_bytes for each in weights.values()])
    least = min(sizes[sizes.cumsum() > NEGLIGIBLE * sizes.sum()], default=0)
    return {index: each for index, each in weights.items() if each.size_bytes >= least}


def _sizes(memory: Memory) -> tuple[int, ...]:
    divided = memory.activations - memory.undivided
    return memory.lasting_bytes, divided, memory.undivided, memory.update, memory.transient
