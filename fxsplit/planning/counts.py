"""Chooses numbers of micro-batches: those that are worth planning for, and the one for a call under a given plan."""

from __future__ import annotations

from collections.abc import Sequence

from cost_models import tokens
from fxsplit import solve
from fxsplit.measure.formulation import Step
from fxsplit.options import Options
from fxsplit.passes.batching import Batching
from fxsplit.planning.step import is_pipelined
from fxsplit.plans import Plan

_MAX_AUTOMATIC_MICROBATCHES = 32
#: Unless it is asked for, a sequence is divided into at most this many parts for each device, of at least this length.
_PARTS_PER_DEVICE, _SHORTEST_PART = 8, 16


def counts_to_try(batching: Batching, options: Options) -> list[int]:
    """In ascending order. A count above the batch size divides the sequences."""
    rows = batching.example if batching.share else 1
    if options.microbatches is not None:
        return [min(options.microbatches, max(rows, batching.tokens.example if batching.tokens else 1))]
    most = min(rows, _MAX_AUTOMATIC_MICROBATCHES) if batching.share > 0.2 and len(options.devices) > 1 else 1
    # With one micro-batch more than there are devices, each has work while a copy is under way.
    counts = {most, min(most, len(options.devices) + 1), *(2**power for power in range(most.bit_length()))}
    if batching.tokens and len(options.devices) > 1:
        parts = min(_PARTS_PER_DEVICE * len(options.devices), batching.tokens.example // _SHORTEST_PART)
        # With a few samples for each device, there is little left to gain.
        counts |= {count for count in tokens.COUNTS if rows < count <= parts and rows < 4 * len(options.devices)}
    return sorted(counts)


def count_by_plan(step: Step, stages: Sequence[solve.Stage], plan: Plan, options: Options) -> int:
    """How many micro-batches ``step`` gets when it runs by ``plan``, which may be for another call."""
    count = options.microbatches or plan.solution.problem.microbatches
    if (sequence := step.batching.tokens) and plan.tokens and not options.microbatches:
        count = plan.tokens.fewest(count, step.batching.example, sequence.example)
    divided = step.batching.into(count)
    return min(count, divided.example if divided.divisions and is_pipelined(step, stages) else 1)


def may_divide_tokens(plan: Plan, options: Options, *, is_train_step: bool) -> bool:
    """Whether a call that runs by ``plan`` is divided along its tokens if it has too few samples."""
    # The parts of a sequence all wait for backward together, and such a plan has no room for that.
    if is_train_step and plan.solution.problem.schedule == "1f1b" and plan.solution.problem.microbatches > 1:
        return False
    return options.microbatches > 1 if options.microbatches else plan.tokens is not None
