"""The search for a plan that streams weights from the host.

The sweep knows nothing of streaming. It is shown problems in which every site streams the same share of its weights,
and gives the count, the devices and first cuts. The integer programme then picks whole weights and moves the cuts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product

from cost_models.memory import Memory
from fxsplit.solve.candidates import Candidate, best_count, preferred
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.fastest import Fastest
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.ilp.programme import Effort
from fxsplit.solve.residency import choose_streamed, worth_streaming
from fxsplit.solve.simulation.loading import load_times_s
from fxsplit.solve.statement import Cost, Goal, Problem, SiteCosts, Stage, Streamable
from fxsplit.solve.warm_start.search import TIE

#: A buffer holds this many of its device's largest streamed weights. With one, loads and uses take turns.
DEPTHS = (2, 3, 1)
GAP, BRANCHES = 0.01, 50
#: The share of the devices' spare memory that a start counts on. The rest is for buffers and for rounding.
USABLE = 0.85


@dataclass(frozen=True)
class Offloader:
    """``balance`` is the search for the lowest peak share of memory."""

    problems: Sequence[Problem]
    goal: Goal
    deadline: Deadline
    balance: Callable[[Sequence[Problem], Goal, Deadline], Candidate]

    def search(self) -> Candidate:
        """The best plan found. If none fits, the one that comes closest."""
        if self.goal.objective == "memory" and (leanest := self.leanest()).fits:
            return replace(leanest, gap=1.0)
        best = None
        for recompute in (False, True) if self.goal.recompute == "auto" else (self.goal.recompute is True,):
            # Recomputing leaves room for more weights, which pays only if the devices wait longer than it takes.
            if best is None or best.evaluation.loading.wait_s > _forward_s(best):
                found = [each for start in self._starts(recompute) for each in self._completed(start)]
                best = preferred([*found, *filter(None, [best])])
        best = best or _with_room_used(self.leanest())
        return replace(best, gap=max(1 - least_time_s([best.problem]) / best.time_s, 0.0) if best.time_s else 0.0)

    def leanest(self) -> Candidate:
        """Everything streamed, with the rest of the memory balanced."""
        start = self._on(1.0, self.goal, self.balance if self.goal.stages is None else None)
        assert start is not None
        candidates = [_buffered(start.problem, _all_streamed(start), depth) for depth in (2, 1)]
        return next((each for each in candidates if each.fits), candidates[-1])

    def _starts(self, recompute: bool) -> Iterator[Candidate]:
        """For the case that a device's memory is worth nothing, and for the case that all of it is used."""
        goal, search = replace(self.goal, recompute=recompute), _swept if self.goal.stages is None else None
        if (lean := self._on(1.0, goal, search)) is None:
            return
        yield lean
        freed_bytes = sum(each.freed.peak_bytes for each in worth_streaming(lean.problem).values())
        needed_bytes = sum(memory.peak_bytes for memory in lean.evaluation.memory) - freed_bytes
        spare_bytes = sum(device.capacity_bytes for device in lean.problem.devices) - needed_bytes
        if len(lean.problem.devices) > 1 and freed_bytes:
            full = self._on(max(1 - USABLE * spare_bytes / freed_bytes, 0.05), goal, search)
            if full is not None and (full.problem is not lean.problem or full.stages != lean.stages):
                yield full

    def _on(
        self, share: float, goal: Goal, search: Callable[[Sequence[Problem], Goal, Deadline], Candidate | None] | None
    ) -> Candidate | None:
        """What ``search``, or else the given cuts, make of the problems with ``share`` of each weight streamed."""
        relaxed = [_relaxed(problem, share, goal.recompute is True) for problem in self.problems]
        found = search(relaxed, goal, self.deadline) if search else best_count(relaxed, goal.stages or (), goal)
        pairs = zip(self.problems, relaxed, strict=True)
        return found and Candidate.of(next(real for real, each in pairs if each is found.problem), found.stages)

    def _completed(self, start: Candidate) -> Iterator[Candidate]:
        """Plans with the count and the devices of ``start``, for one depth of buffer after another."""
        problem, best = start.problem, None
        self.deadline.begin_ilp()
        for depth in DEPTHS:
            if best is not None and (depth == 1 or best.evaluation.loading.wait_s <= TIE * best.time_s):
                return
            everything = _buffered(problem, _all_streamed(start), depth)
            found = [everything]
            if not self.deadline.ends_ilp():
                effort = Effort(GAP, BRANCHES, self.deadline.ilp_left_s, from_scratch=True)
                target_s, move_cuts = 4 * everything.time_s + 1e-6, self.goal.stages is None
                if stages := choose_streamed(problem, start.stages, depth, target_s, effort, move_cuts=move_cuts):
                    found.insert(0, _buffered(problem, stages, depth))
            if (best_here := preferred(map(_with_room_used, found))) is not None:
                yield (best := best_here)


def least_time_s(problems: Sequence[Problem]) -> float:
    """A bound on the step time of any plan: all loads hidden, or else only the loads of what cannot be resident."""
    bounds = []
    for problem in problems:
        graph, objective = Formulator(problem, (False,)).for_time()
        excess_bytes = sum(site.streamable.size_bytes for site in problem.sites if site.streamable)
        excess_bytes -= sum(device.capacity_bytes for device in problem.devices)
        bytes_per_s = sum(link.bytes_per_s for link in (problem.host.links if problem.host else ()) if link)
        bounds.append(max(objective.bound_for_any_stages(graph), excess_bytes / max(bytes_per_s, 1)))
    return min(bounds)


def _swept(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Candidate | None:
    problem = problems[0]
    able = [device for device in range(len(problem.devices)) if all(site.costs[device] for site in problem.sites)]
    alone = (Stage((device,), tuple(range(len(problem.sites))), goal.recompute is True) for device in able)
    singles = [each for stage in alone if (each := Candidate.of(problem, [stage])).fits]
    return Fastest(problems, goal, singles, deadline).sweep()


def _relaxed(problem: Problem, share: float, recompute: bool) -> Problem:
    """As if ``share`` of each site's weights were streamed, hidden behind that site's own compute."""
    host = problem.host
    assert host is not None

    def cost_on(device: int, cost: Cost | None, weights: Streamable) -> Cost | None:
        if cost is None or (link := host.links[device]) is None:
            return cost
        forward_s, backward_s = load_times_s(weights, link, recompute=recompute)
        freed = Memory(**{kind: int(share * size) for kind, size in asdict(weights.freed).items()})
        return replace(
            without(cost, freed),
            forward_s=max(cost.forward_s, share * forward_s),
            backward_s=max(cost.backward_s, share * sum(backward_s) - recompute * cost.forward_s),
        )

    def relaxed(site: SiteCosts) -> SiteCosts:
        weights = site.streamable
        costs = (cost_on(device, cost, weights) for device, cost in enumerate(site.costs)) if weights else site.costs
        return replace(site, costs=tuple(costs))

    return replace(problem, sites=tuple(map(relaxed, problem.sites)))


def _all_streamed(start: Candidate) -> list[Stage]:
    host, weights = start.problem.host, worth_streaming(start.problem)
    assert host is not None
    return [
        replace(stage, streamed=tuple(site for site in stage.sites if site in weights and host.links[stage.device]))
        for stage in start.stages
    ]


def _buffered(problem: Problem, stages: Sequence[Stage], depth: int) -> Candidate:
    def buffer_bytes(device: int) -> int:
        sizes = [
            _weights(problem, site).size_bytes for each in stages if each.device == device for site in each.streamed
        ]
        return min(depth * max(sizes, default=0), sum(sizes))

    return Candidate.of(problem, (replace(each, buffer_bytes=buffer_bytes(each.device)) for each in stages))


def _with_room_used(candidate: Candidate) -> Candidate:
    """Keep streamed weights on each device, evenly spread, for as long as the simulation leaves room."""
    problem = candidate.problem
    for device, evenly in product(range(len(problem.devices)), (True, False)):
        sites = [site for stage in candidate.stages if stage.device == device for site in stage.streamed]
        needs = {site: _weights(problem, site).freed.peak_bytes for site in sites}
        spare_bytes = problem.devices[device].capacity_bytes - candidate.evaluation.memory[device].peak_bytes
        buffer_bytes = max((stage.buffer_bytes for stage in candidate.stages if stage.device == device), default=0)
        kept = set(sites) if sum(needs.values()) <= spare_bytes + buffer_bytes else _spread(needs, spare_bytes, evenly)
        if kept:
            stages = (
                replace(stage, streamed=tuple(site for site in stage.streamed if site not in kept))
                for stage in candidate.stages
            )
            fuller = Candidate.of(
                problem, (each if each.streamed else replace(each, buffer_bytes=0) for each in stages)
            )
            if fuller.peak_share <= 1:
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


def _weights(problem: Problem, site: int) -> Streamable:
    weights = problem.sites[site].streamable
    assert weights is not None
    return weights


def _forward_s(candidate: Candidate) -> float:
    """One micro-batch's forward compute, without the waits."""
    waits_s = sum(load.wait_s for load in candidate.evaluation.loading.loads if not load.is_backward)
    return sum(cost.forward_s for cost in candidate.evaluation.stage_costs) - waits_s


def without(cost: Cost, freed: Memory) -> Cost:
    """A site's cost once ``freed`` has left its device. Autocast's copies are then made for one op at a time."""
    memory = cost.memory - freed
    memory = replace(
        memory, undivided=max(memory.undivided - freed.activations, 0), transient=memory.transient + freed.activations
    )
    return replace(cost, memory=memory, recomputing=cost.recomputing - replace(freed, activations=0))
