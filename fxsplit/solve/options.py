"""Scored placements, the choice between them, and the choice of what to recompute."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from fxsplit.solve.evaluate import Evaluation, evaluate
from fxsplit.solve.problem import Goal, Problem, Stage
from fxsplit.solve.search import TIE


@dataclass(frozen=True, eq=False)
class Option:
    """Stages at one micro-batch count, as ``evaluate`` scores them."""

    problem: Problem
    stages: tuple[Stage, ...]
    evaluation: Evaluation
    gap: float = 0.0

    @classmethod
    def of(cls, problem: Problem, stages: Iterable[Stage], gap: float = 0.0) -> Option:
        stages = tuple(stages)
        return cls(problem, stages, evaluate(problem, stages), gap)

    @property
    def time_s(self) -> float:
        return self.evaluation.step_time_s

    @property
    def fits(self) -> bool:
        return self.evaluation.fits

    @property
    def peak_share(self) -> float:
        pairs = zip(self.evaluation.memory, self.problem.devices, strict=True)
        return max(memory.peak_bytes / max(device.capacity_bytes, 1e-3) for memory, device in pairs)

    @property
    def first_uses(self) -> list[int]:
        return list(dict.fromkeys(stage.device for stage in self.stages))


def preferred(options: Iterable[Option]) -> Option | None:
    """The simplest of the options that fit and are about as fast as the fastest."""
    fitting = [option for option in options if option.fits]
    limit_s = min((option.time_s for option in fitting), default=0.0) * (1 + TIE)
    return min(
        (option for option in fitting if option.time_s <= limit_s),
        key=lambda option: (len(option.stages), option.problem.microbatches, option.first_uses, option.time_s),
        default=None,
    )


def best_count(problems: Sequence[Problem], stages: Sequence[Stage], goal: Goal) -> Option:
    """The fastest count for these cuts or, if none fits, the one that comes closest."""
    options = [_with_recompute(problem, stages, goal) for problem in problems]
    return preferred(options) or min(options, key=lambda option: option.peak_share)


def without_needless_recompute(option: Option, goal: Goal) -> Option:
    """Stop recomputing wherever the option still fits, the costliest stage first."""
    if goal.recompute != "auto" or not option.fits:
        return option
    for index in sorted(range(len(option.stages)), key=lambda at: -option.evaluation.stage_costs[at].forward_s):
        if option.stages[index].recompute:
            stages = list(option.stages)
            stages[index] = replace(stages[index], recompute=False)
            if (plain := Option.of(option.problem, stages, option.gap)).fits:
                option = plain
    return option


def joined(option: Option) -> Option:
    """Join neighbouring stages that run on the same device in the same way."""
    runs = groupby(option.stages, lambda stage: (stage.device, stage.recompute))
    stages = [
        Stage(device, tuple(sorted(unit for stage in run for unit in stage.units)), recompute)
        for (device, recompute), run in runs
    ]
    if len(stages) < len(option.stages) and (fewer := Option.of(option.problem, stages, option.gap)).fits:
        return fewer
    return option


def _with_recompute(problem: Problem, stages: Sequence[Stage], goal: Goal) -> Option:
    plain = Option.of(problem, (replace(stage, recompute=goal.recompute is True) for stage in stages))
    if plain.fits or goal.recompute != "auto":
        return plain
    every = Option.of(problem, (replace(stage, recompute=True) for stage in stages))
    savings = zip(stages, plain.evaluation.stage_memory, every.evaluation.stage_memory, strict=True)
    helped = (replace(stage, recompute=after.peak_bytes < before.peak_bytes) for stage, before, after in savings)
    return without_needless_recompute(Option.of(problem, helped), goal)
