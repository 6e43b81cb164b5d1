"""Placements that were not chosen, to compare with the one that was."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from fxsplit.errors import FxsplitError
from fxsplit.report.module_names import shared_depth
from fxsplit.solve import Problem, Stage, Unit, evaluate


@dataclass(frozen=True)
class Outcome:
    """What another placement would give. ``modules`` are those that it moves."""

    step_time_s: float
    fits: bool
    modules: list[str]


def moved_cut(problem: Problem, stages: Sequence[Stage], cut: int, later: bool) -> Outcome | None:
    """The cut before stage ``cut``, moved past the nearest unit that does arithmetic. None if that is not allowed."""
    before, after = stages[cut - 1], stages[cut]
    if later:
        moved = _through_first_arithmetic(problem, after.units)
        halves = before.units + moved, after.units[len(moved) :]
    else:
        moved = _through_first_arithmetic(problem, before.units[::-1])[::-1]
        halves = before.units[: -len(moved)], moved + after.units
    changed = [
        *stages[: cut - 1],
        replace(before, units=halves[0]),
        replace(after, units=halves[1]),
        *stages[cut + 1 :],
    ]
    return (
        _outcome(problem, changed, moved) if _broken_ties(problem, changed) <= _broken_ties(problem, stages) else None
    )


def even_split(problem: Problem, recompute: bool) -> Outcome | None:
    """What one would try by hand: an equal share of the work on each device in turn, cut between blocks."""
    devices, units = len(problem.devices), problem.units
    if not 1 < devices <= len(units):
        return None
    done_s = [0.0, *accumulate(work_of_s(problem, unit) for unit in range(len(units)))]
    share_s = done_s[-1] / devices
    cuts = [_cut_near(units, done_s, index * share_s, share_s / 4) for index in range(1, devices)]
    bounds = pairwise([0, *cuts, len(units)])
    return _outcome(problem, [Stage(at, tuple(range(*bound)), recompute) for at, bound in enumerate(bounds)], ())


def with_device(problem: Problem, stages: Sequence[Stage], device: int) -> Outcome | None:
    """The longest stage, shared with the unused ``device`` so that both take about as long."""
    longest = max(range(len(stages)), key=lambda at: time_on_s(problem, stages[at].device, stages[at].units))
    stage = stages[longest]
    tied = {unit for tie in problem.ties for unit in tie}
    movable = [unit for unit in stage.units if unit not in tied and problem.units[unit].costs[device]]
    kept_s, given_s = time_on_s(problem, stage.device, stage.units), 0.0
    given: list[int] = []
    for unit in reversed(movable):
        kept_s -= time_on_s(problem, stage.device, [unit])
        given_s += time_on_s(problem, device, [unit])
        if given and given_s > kept_s:
            break
        given.append(unit)
    if not given:
        return None
    start, stop = stage.units.index(given[-1]), stage.units.index(given[0]) + 1
    parts = [
        replace(stage, units=stage.units[:start]),
        replace(stage, units=stage.units[start:stop], device=device),
        replace(stage, units=stage.units[stop:]),
    ]
    return _outcome(problem, [*stages[:longest], *parts, *stages[longest + 1 :]], parts[1].units)


def time_on_s(problem: Problem, device: int, units: Iterable[int]) -> float:
    """How long ``units`` keep ``device`` busy in a step, leaving out those that may not run there."""
    costs = filter(None, (problem.units[unit].costs[device] for unit in units))
    return sum(problem.microbatches * (cost.forward_s + cost.backward_s) + cost.serial_s for cost in costs)


def work_of_s(problem: Problem, unit: int) -> float:
    """A unit's size, whichever device has it: its time on the first that may run it."""
    return time_on_s(problem, next(at for at, cost in enumerate(problem.units[unit].costs) if cost), [unit])


def _outcome(problem: Problem, stages: Sequence[Stage], moved: Iterable[int]) -> Outcome | None:
    try:
        evaluation = evaluate(problem, [stage for stage in stages if stage.units])
    except FxsplitError:
        return None
    return Outcome(evaluation.step_time_s, evaluation.fits, [problem.units[unit].name for unit in moved])


def _through_first_arithmetic(problem: Problem, units: tuple[int, ...]) -> tuple[int, ...]:
    """Moving only an activation or a norm would say nothing about the balance."""
    enough = max(problem.units[unit].flops for unit in units) / 100
    return units[: next(at for at, unit in enumerate(units) if problem.units[unit].flops >= enough) + 1]


def _broken_ties(problem: Problem, stages: Sequence[Stage]) -> int:
    device_of = {unit: stage.device for stage in stages for unit in stage.units} if problem.ties else {}
    return sum(len({device_of[unit] for unit in tie}) > 1 for tie in problem.ties)


def _cut_near(units: Sequence[Unit], done_s: Sequence[float], target_s: float, slack_s: float) -> int:
    """The boundary within ``slack_s`` of the target that enters the fewest modules, or else the nearest."""
    miss_s = {at: abs(done_s[at] - target_s) for at in range(1, len(units))}
    near = [at for at in miss_s if miss_s[at] <= slack_s] or [min(miss_s, key=miss_s.__getitem__)]
    return min(near, key=lambda at: (shared_depth(units[at - 1].name, units[at].name), miss_s[at]))
