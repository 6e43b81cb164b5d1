"""What the solver is asked for: the objective, and the stages that ``split_at`` or an earlier plan has fixed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from fxsplit import solve
from fxsplit.errors import FxsplitError
from fxsplit.lower.partition import planned_stages
from fxsplit.measure.formulation import Step
from fxsplit.options import Options
from fxsplit.passes.sites import Site
from fxsplit.planning.conditions import Conditions
from fxsplit.planning.step import eager_reason
from fxsplit.plans import Plan
from fxsplit.plans.paths import is_within


def goal_of(step: Step, options: Options, conditions: Conditions, keep: Plan | None) -> solve.Goal:
    program = step.program
    stages = stages_of(keep, step.sites, with_recompute=False) if keep else stages_by_hand(step, options)
    # Only a graph can be told to recompute.
    recompute = options.recompute if program.training and not eager_reason(program, options) else False
    # After a trace that stopped early, only the weights' sizes are known.
    objective = "memory" if conditions.leanest or program.error else options.objective
    recompute = bool(recompute) if conditions.leanest else recompute
    can_recompute = not eager_reason(program, options)
    return solve.Goal(objective, recompute, stages, advises=conditions.advises, can_recompute=can_recompute)


def stages_by_hand(step: Step, options: Options) -> tuple[solve.Stage, ...] | None:
    if options.split_at is None:
        return None
    starts = [0]
    for cut in options.split_at:
        starts.append(first_site(cut, step, options))
        if starts[-1] < starts[-2]:
            raise FxsplitError(f"split_at names {cut} after a module that runs later. List the cuts in running order.")
    return stages_starting_at(starts, len(step.sites))


def stages_starting_at(starts: Sequence[int], sites: int) -> tuple[solve.Stage, ...]:
    """One on each device in turn, but for those that would be empty."""
    spans = enumerate(pairwise([*starts, sites]))
    return tuple(solve.Stage(device, tuple(range(start, end))) for device, (start, end) in spans if start < end)


def first_site(cut: str, step: Step, options: Options) -> int:
    """The index of the site at which a stage begins if ``split_at`` names the module ``cut``."""
    calls = [call for call in step.program.calls if call.path == cut]
    for call in step.program.calls:
        if call.module in options.keep_together and call.path != cut and is_within(cut, call.path):
            raise FxsplitError(f"split_at cuts at {cut}, inside {call.path}, which keep_together keeps whole.")
    for index, site in enumerate(step.sites):
        if is_within(site.path, cut) or (calls and site.nodes and site.position >= calls[0].position):
            return index
    if not calls:
        raise FxsplitError(f"split_at names {cut}, which the model does not call on these inputs.")
    return len(step.sites)


def stages_of(plan: Plan, sites: Sequence[Site], *, with_recompute: bool) -> tuple[solve.Stage, ...]:
    """The stages of ``plan``, for the sites of another program."""
    ranks, stages = planned_stages(plan, sites), plan.solution.stages
    return tuple(
        solve.Stage(
            stages[rank % len(stages)].device,
            tuple(index for index, own in enumerate(ranks) if own == rank),
            with_recompute and stages[rank % len(stages)].recompute,
        )
        for rank in sorted(set(ranks))
    )
