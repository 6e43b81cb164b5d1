"""Scored placements, the choice between them, and the choice of what to recompute."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from fxsplit.solve.ilp.objective import TIE
from fxsplit.solve.simulation.evaluate import Evaluation, evaluate
from fxsplit.solve.statement import Goal, Problem, Stage


@dataclass(frozen=True, eq=False)
class Candidate:
    """Stages at one micro-batch count, as ``evaluate`` scores them."""

    problem: Problem
    stages: tuple[Stage, ...]
    evaluation: Evaluation
    gap: float = 0.0

    @classmethod
    def of(cls, problem: Problem, stages: Iterable[Stage], gap: float = 0.0) -> Candidate:
        stages = tuple(stages)
        return cls(problem, stages, evaluate(problem, stages), gap)

    @cached_property
    def time_s(self) -> float:
        """The step's time, and as much of the time of any decoding as depends on the placement."""
        return self.evaluation.with_answer_s(self.problem.decoding)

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


def preferred(candidates: Iterable[Candidate]) -> Candidate | None:
    """The simplest of the candidates that fit and are about as fast as the fastest."""
    fitting = [candidate for candidate in candidates if candidate.fits]
    limit_s = min((candidate.time_s for candidate in fitting), default=0.0) * (1 + TIE)
    return min(
        (candidate for candidate in fitting if candidate.time_s <= limit_s),
        key=lambda candidate: (
            bool(candidate.evaluation.loading.loads),
            len(candidate.stages),
            candidate.problem.microbatches,
            candidate.first_uses,
            candidate.time_s,
        ),
        default=None,
    )


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """The preferred one or, if none fits, the one that comes closest."""
    return preferred(candidates) or min(candidates, key=lambda candidate: candidate.peak_share)


def best_count(problems: Sequence[Problem], stages: Sequence[Stage], goal: Goal) -> Candidate:
    """The fastest count for these cuts or, if none fits, the one that comes closest."""
    return best_of([_with_recompute(problem, stages, goal) for problem in problems])


def without_needless_recompute(candidate: Candidate, goal: Goal) -> Candidate:
    """Stop recomputing wherever the candidate still fits, the costliest stage first."""
    if goal.recompute != "auto" or not candidate.fits:
        return candidate
    for index in sorted(range(len(candidate.stages)), key=lambda at: -candidate.evaluation.stage_costs[at].forward_s):
        if candidate.stages[index].recompute:
            stages = list(candidate.stages)
            stages[index] = replace(stages[index], recompute=False)
            if (plain := Candidate.of(candidate.problem, stages, candidate.gap)).fits:
                candidate = plain
    return candidate


def joined(candidate: Candidate) -> Candidate:
    """Join neighbouring stages that run on the same device in the same way."""
    runs = groupby(candidate.stages, lambda stage: (stage.device, stage.recompute))
    stages = [
        Stage(device, tuple(sorted(site for stage in run for site in stage.sites)), recompute)
        for (device, recompute), run in runs
    ]
    if len(stages) == len(candidate.stages):
        return candidate
    return preferred([candidate, Candidate.of(candidate.problem, stages, candidate.gap)]) or candidate


def _with_recompute(problem: Problem, stages: Sequence[Stage], goal: Goal) -> Candidate:
    plain = Candidate.of(problem, (replace(stage, recompute=goal.recompute is True) for stage in stages))
    if plain.fits or goal.recompute != "auto":
        return plain
    every = Candidate.of(problem, (replace(stage, recompute=True) for stage in stages))
    savings = zip(stages, plain.evaluation.stage_memory, every.evaluation.stage_memory, strict=True)
    helped = (replace(stage, recompute=after.peak_bytes < before.peak_bytes) for stage, before, after in savings)
    return without_needless_recompute(Candidate.of(problem, helped), goal)
