"""Chooses the micro-batch count and the stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.solve.evaluate import evaluate
from fxsplit.solve.problem import Goal, Problem, Solution, Stage


def solve(problems: Sequence[Problem], goal: Goal) -> Solution:
    """The best stages and count for ``goal``. ``problems`` differ only in their micro-batch count, ascending."""
    layouts = [goal.stages] if goal.stages else list(_layouts(problems[0], goal))
    for recompute in (False, True) if goal.recompute == "auto" else (goal.recompute,):
        options = [
            (problem, stages, evaluate(problem, stages))
            for problem in problems
            for stages in (tuple(replace(stage, recompute=bool(recompute)) for stage in each) for each in layouts)
        ]
        if fitting := [option for option in options if option[2].fits]:
            best_s = min(option[2].step_time_s for option in fitting)
            problem, stages, _ = next(option for option in fitting if option[2].step_time_s <= 1.005 * best_s)
            return Solution(problem, stages, gap=1.0, alone_s=(None,) * len(problem.devices))
    needed = min(sum(memory.peak_bytes for memory in option[2].memory) for option in options)
    available = sum(device.capacity_bytes for device in problems[0].devices)
    message = f"The model needs {needed / 2**20:.1f} MiB; the devices have {available / 2**20:.1f} MiB."
    raise DoesNotFitError(message, needed, available)


def _layouts(problem: Problem, goal: Goal) -> Iterator[tuple[Stage, ...]]:
    count = len(problem.devices)
    costs = [next(filter(None, unit.costs)) for unit in problem.units]
    yield _in_proportion(problem, [c.memory.peak_bytes for c in costs], [d.capacity_bytes for d in problem.devices])
    if goal.objective == "time":
        speeds = [1 / (1e-9 + sum(c.forward_s for u in problem.units if (c := u.costs[d]))) for d in range(count)]
        for shares in (*([float(d == only) for d in range(count)] for only in range(count)), speeds):
            yield _in_proportion(problem, [cost.forward_s + cost.backward_s for cost in costs], shares)


def _in_proportion(problem: Problem, sizes: Sequence[float], shares: Sequence[float]) -> tuple[Stage, ...]:
    limits = [share * sum(sizes) / sum(shares) for share in accumulate(shares)]
    wanted = [
        sum(limit <= end - size / 2 for limit in limits[:-1])
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]
    for group in (*((unit,) for unit in range(len(sizes))), *problem.ties):
        allowed = [d for d in range(len(shares)) if all(problem.units[unit].costs[d] for unit in group)]
        if not allowed:
            raise FxsplitError(f"No device may run {problem.units[group[0]].name!r}; check `pin`.")
        device = min(allowed, key=lambda d: abs(d - wanted[group[0]]))
        for unit in group:
            wanted[unit] = device
    return tuple(Stage(device, tuple(units)) for device, units in groupby(range(len(sizes)), wanted.__getitem__))
