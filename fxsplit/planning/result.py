"""Writes a solution down as a plan, in terms of the model's paths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from fxsplit import solve
from fxsplit.capture.program import describe, info
from fxsplit.errors import warn
from fxsplit.measure.formulation import Step
from fxsplit.options import Options
from fxsplit.planning.step import eager_reason
from fxsplit.plans import Plan, Weight


def plan_of(
    model: nn.Module, step: Step, options: Options, solution: solve.Solution, streamed: set[torch.Tensor]
) -> Plan:
    program = step.program
    return Plan(
        model=type(model).__name__,
        inputs=tuple(f"{node.target}: {info(node)}" for node in program.inputs if info(node).size_bytes),
        objective=options.objective,
        weights=placed_weights(solution, step.weights, streamed, options),
        solution=solution,
        batch_size=step.batching.example,
        mixing=describe(step.batching.mixing) if step.batching.mixing and not program.fallback_reasons else None,
        eager=eager_reason(program, options),
        tokens=None if solution.problem.groups else step.tokens,
    )


def warn_about(plan: Plan, options: Options, *, is_first: bool) -> None:
    """Say what is amiss with a plan, new or cached. One that keeps an earlier plan's cuts is not the first."""
    solution, cuts = plan.solution, options.split_at if is_first else None
    if is_first and options.shard is True and plan.eager and len(options.devices) > 1:
        warn(f"shard=True has no effect, because only a graph can be sharded, and {plan.eager}.")
    if solution.timed_out:
        warn(f"fxsplit ran out of time planning; the plan is within {solution.gap:.1%} of the best.")
    for device, cut in enumerate(("the start", *cuts) if cuts else ()):
        if all(device != stage.device for stage in solution.stages):
            warn(f"split_at leaves {solution.problem.devices[device].name} nothing to run from {cut} to the next cut.")


def placed_weights(
    solution: solve.Solution, held: Sequence[Mapping[str, torch.Tensor]], streamed: set[torch.Tensor], options: Options
) -> dict[str, Weight]:
    return {
        name: Weight(
            tuple(tensor.shape), options.devices[solution.problem.home_of(site, stage.device)].name, tensor in streamed
        )
        for stage in solution.stages
        for site in stage.sites
        for name, tensor in held[site].items()
    }
