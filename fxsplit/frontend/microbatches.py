"""Chooses each call's micro-batches: groups of samples, or if there are too few of those, runs of tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

from torch.fx import Node

from cost_models.actions import ScheduleKind
from cost_models.tokens import TokenCosts
from fxsplit.capture.program import Program, describe
from fxsplit.errors import warn
from fxsplit.lower.outer_graph import Target
from fxsplit.options import Options
from fxsplit.passes.batching import Batching, find_batching, with_tokens
from fxsplit.planning.counts import may_divide_tokens
from fxsplit.plans import Plan
from fxsplit.runtime.batch import Batch


class Divider:
    """Divides the calls of one program under one plan. Each analysis runs when a call first needs it."""

    def __init__(self, program: Program, target: Target, plan: Plan, options: Options) -> None:
        self._program, self._target, self._plan, self._options = program, target, plan, options
        self._count = options.microbatches or plan.solution.problem.microbatches
        self._fastest = functools.lru_cache(maxsize=4096)(self._fastest_count)

    def divide(self, batch: Batch, *, is_train_step: bool) -> Batch:
        """``batch`` with its micro-batches. Tokens are divided only if that gives more of them than samples would."""
        count, may_cut = self._count, may_divide_tokens(self._plan, self._options, is_train_step=is_train_step)
        if count == 1 and not may_cut:
            return batch
        samples = _samples(self._samples, batch)
        is_as_planned = self._options.microbatches or (count > 1 and not self._plan.is_along_tokens)
        has_enough = samples >= count and self._samples.share > 0.5
        if may_cut and not (is_as_planned and has_enough) and (tokens := self._both.tokens):
            samples, length = _samples(self._both, batch), batch.size(tokens.size)
            count = self._options.microbatches or self._fastest(samples, length)
            if min(count, length) > samples:
                rows = (self._plan.tokens or TokenCosts()).lengths(length, count)
                return replace(batch, rows=rows, along_tokens=True)
        return batch.divided(samples, count)

    def batching(self, *, along_tokens: bool) -> Batching:
        """The batching to lower for calls that are divided along their tokens, or else by samples."""
        if along_tokens:
            return self._without_idle(self._both, lambda idle: with_tokens(self._program, self._samples, idle))
        places, mixing = self._target.places, self._samples.mixing
        if self._options.microbatches and mixing and places[mixing].stage < max(at.stage for at in places.values()):
            warn(
                f"microbatches={self._count} gains little: {describe(mixing)} can mix samples, so it runs "
                "on the whole batch and empties the pipeline. The results are exact."
            )
        return self._without_idle(self._samples, functools.partial(find_batching, self._program))

    @cached_property
    def _samples(self) -> Batching:
        return find_batching(self._program)

    @cached_property
    def _both(self) -> Batching:
        return with_tokens(self._program, self._samples)

    def _fastest_count(self, samples: int, length: int) -> int:
        assert self._plan.tokens is not None
        kind: ScheduleKind = "flush" if self._plan.solution.problem.training else "inference"
        return self._plan.tokens.fastest(self._target.stage_costs, self._count, kind, samples, length)

    def _without_idle(self, found: Batching, find: Callable[[Collection[Node]], Batching]) -> Batching:
        """``find`` a batching again, leaving whole the minor phases that lie in one stage and so overlap nothing."""
        batching = found.tokens or found
        stages: dict[int, set[int]] = {}
        for node in batching.divisions:
            stages.setdefault(batching.phase(node), set()).add(self._target.places[node].stage)
        idle = {at for at in batching.divisions if len(stages[batching.phase(at)]) == 1 and not batching.is_main(at)}
        again = find(idle) if idle else found
        fewer = again.tokens if found.tokens else again
        return fewer if fewer and fewer.size == batching.size else batching


def _samples(batching: Batching, batch: Batch) -> int:
    return batch.size(batching.size) if batching.divisions else 1
