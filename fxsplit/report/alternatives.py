"""Placements that were not chosen, to compare with the one that was."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from cost_models.memory import Memory
from fxsplit.errors import FxsplitError
from fxsplit.report.module_names import shared_depth
from fxsplit.solve import Cost, Problem, SiteCosts, Stage, evaluate


@dataclass(frozen=True)
class Alternative:
    """What another placement would give. ``modules`` are those that it moves."""

    step_time_s: float
    fits: bool
    modules: list[str]


def moved_cut(problem: Problem, stages: Sequence[Stage], cut: int, later: bool) -> Alternative | None:
    """The cut before stage ``cut``, moved past the nearest site that does arithmetic. None if that is not allowed."""
    before, after = stages[cut - 1], stages[cut]
    if later:
        moved = _through_first_arithmetic(problem, after.sites)
        halves = before.sites + moved, after.sites[len(moved) :]
    else:
        moved = _through_first_arithmetic(problem, before.sites[::-1])[::-1]
        halves = before.sites[: -len(moved)], moved + after.sites
    changed = [
        *stages[: cut - 1],
        replace(before, sites=halves[0]),
        replace(after, sites=halves[1]),
        *stages[cut + 1 :],
    ]
    return (
        _evaluated(problem, changed, moved) if _broken_ties(problem, changed) <= _broken_ties(problem, stages) else None
    )


def even_split(problem: Problem, recompute: bool) -> Alternative | None:
    stages = even_stages(problem, recompute)
    return _evaluated(problem, stages, ()) if stages else None


def even_stages(problem: Problem, recompute: bool) -> list[Stage]:
    """What one would try by hand: an equal share of the work on each device in turn, cut between blocks."""
    devices, sites = len(problem.devices), problem.sites
    if not 1 < devices <= len(sites):
        return []
    done_s = [0.0, *accumulate(work_of_s(problem, site) for site in range(len(sites)))]
    share_s = done_s[-1] / devices
    cuts = [_cut_near(sites, done_s, index * share_s, share_s / 4) for index in range(1, devices)]
    bounds = pairwise([0, *cuts, len(sites)])
    return [Stage(at, tuple(range(*bound)), recompute) for at, bound in enumerate(bounds)]


def with_device(problem: Problem, stages: Sequence[Stage], device: int) -> Alternative | None:
    """The longest stage, shared with the unused ``device`` so that both take about as long."""
    longest = max(range(len(stages)), key=lambda at: time_on_s(problem, stages[at].device, stages[at].sites))
    stage = stages[longest]
    tied = {site for tie in problem.ties for site in tie}
    movable = [site for site in stage.sites if site not in tied and problem.sites[site].costs[device]]
    kept_s, given_s = time_on_s(problem, stage.device, stage.sites), 0.0
    given: list[int] = []
    for site in reversed(movable):
        kept_s -= time_on_s(problem, stage.device, [site])
        given_s += time_on_s(problem, device, [site])
        if given and given_s > kept_s:
            break
        given.append(site)
    if not given:
        return None
    start, stop = stage.sites.index(given[-1]), stage.sites.index(given[0]) + 1
    parts = [
        replace(stage, sites=stage.sites[:start]),
        replace(stage, sites=stage.sites[start:stop], device=device),
        replace(stage, sites=stage.sites[stop:]),
    ]
    return _evaluated(problem, [*stages[:longest], *parts, *stages[longest + 1 :]], parts[1].sites)


def with_samples(problem: Problem, stages: Sequence[Stage], samples: int) -> Alternative | None:
    """A batch of one, grown to ``samples`` micro-batches like it. The stages recompute if they must."""

    def held(memory: Memory) -> Memory:
        return replace(memory, activations=samples * memory.activations, undivided=0)

    def grown(cost: Cost | None) -> Cost | None:
        return cost and replace(cost, memory=held(cost.memory), recomputing=held(cost.recomputing))

    sites = tuple(replace(site, costs=tuple(map(grown, site.costs))) for site in problem.sites)
    values = tuple(replace(value, size_bytes=samples * value.size_bytes, split=True) for value in problem.values)
    larger = replace(problem, sites=sites, values=values, microbatches=samples)
    plain = _evaluated(larger, stages, ())
    return plain if plain and plain.fits else _evaluated(larger, [replace(each, recompute=True) for each in stages], ())


def time_on_s(problem: Problem, device: int, sites: Iterable[int]) -> float:
    """How long ``sites`` keep ``device`` busy in a step, leaving out those that may not run there."""
    costs = filter(None, (problem.sites[site].costs[device] for site in sites))
    return sum(problem.microbatches * (cost.forward_s + cost.backward_s) + cost.serial_s for cost in costs)


def work_of_s(problem: Problem, site: int) -> float:
    """A site's size, whichever device has it: its time on the first that may run it."""
    return time_on_s(problem, next(at for at, cost in enumerate(problem.sites[site].costs) if cost), [site])


def _evaluated(problem: Problem, stages: Sequence[Stage], moved: Iterable[int]) -> Alternative | None:
    try:
        # A weight that moves to another stage is taken to be resident there.
        stages = [replace(each, streamed=tuple(set(each.streamed) & set(each.sites))) for each in stages if each.sites]
        evaluation = evaluate(problem, stages)
    except FxsplitError:
        return None
    return Alternative(evaluation.step_time_s, evaluation.fits, [problem.sites[site].name for site in moved])


def _through_first_arithmetic(problem: Problem, sites: tuple[int, ...]) -> tuple[int, ...]:
    """Up to the first site with real arithmetic. Moving only an activation or a norm would change too little."""
    enough = max(problem.sites[site].flops for site in sites) / 100
    return sites[: next(at for at, site in enumerate(sites) if problem.sites[site].flops >= enough) + 1]


def _broken_ties(problem: Problem, stages: Sequence[Stage]) -> int:
    device_of = {site: stage.device for stage in stages for site in stage.sites} if problem.ties else {}
    return sum(len({device_of[site] for site in tie}) > 1 for tie in problem.ties)


def _cut_near(sites: Sequence[SiteCosts], done_s: Sequence[float], target_s: float, slack_s: float) -> int:
    """The boundary within ``slack_s`` of the target that enters the fewest modules, or else the nearest."""
    miss_s = {at: abs(done_s[at] - target_s) for at in range(1, len(sites))}
    near = [at for at in miss_s if miss_s[at] <= slack_s] or [min(miss_s, key=miss_s.__getitem__)]
    return min(near, key=lambda at: (shared_depth(sites[at - 1].name, sites[at].name), miss_s[at]))
