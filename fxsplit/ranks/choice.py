"""Chooses the mesh. ``fxsplit.solve`` plans the pipeline of each that looks promising."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxsplit import solve
from fxsplit.errors import DoesNotFitError
from fxsplit.ranks.mesh import Mesh
from fxsplit.ranks.workload import Arrangement, Workload

#: How many meshes are planned in any case, and reported.
FINALISTS = 6
#: Any other is planned only if its ideal would be this much faster than the best plan so far.
_WORTHWHILE = 0.02
#: Fewer micro-batches save no memory, so they are tried only while their ideal is this near to the best one's.
_NEAR = 0.1


@dataclass(frozen=True)
class Choice:
    """The best way found to use one mesh. ``peak_bytes`` is that of the fullest rank."""

    mesh: Mesh
    sharded: bool
    microbatches: int
    recompute: bool
    step_time_s: float
    gradients_s: float
    peak_bytes: int

    @property
    def batch_time_s(self) -> float:
        """Each replica takes a batch of its own in a step."""
        return self.step_time_s / self.mesh.dp


class _Ideal(NamedTuple):
    """What an arrangement would reach if the model could be cut anywhere.

    Attributes:
        batch_time_s: Infinite if it would not fit even then.
        memory_share: How full the ranks would be, in all.
        fewest_microbatches: The fewest that are worth planning for.
    """

    batch_time_s: float
    memory_share: float
    fewest_microbatches: int


def choose(
    workload: Workload, arrangements: Sequence[Arrangement], goal: solve.Goal
) -> tuple[list[Choice], solve.Solution]:
    """The best choices, fastest first, and the stages of the first. Of equal arrangements, the earlier wins.

    Raises DoesNotFitError if none fits.
    """
    ideals = {each: _ideal(workload, each, goal) for each in arrangements}
    ranked = sorted(arrangements, key=ideals.__getitem__)
    planned: dict[Mesh, tuple[Choice, solve.Solution]] = {}
    errors: dict[Arrangement, DoesNotFitError] = {}
    # If no ideal fits, the leanest is planned all the same, for the error that it gives.
    for arrangement in [each for each in ranked if ideals[each].batch_time_s < math.inf] or ranked[:1]:
        mesh, best_s = arrangement.mesh, min((choice.batch_time_s for choice, _ in planned.values()), default=math.inf)
        is_finalist = mesh not in planned and len(planned) < FINALISTS
        if not is_finalist and ideals[arrangement].batch_time_s > (1 - _WORTHWHILE) * best_s:
            continue
        try:
            choice, solution = _plan(workload, arrangement, ideals[arrangement].fewest_microbatches, goal)
        except DoesNotFitError as error:
            errors[arrangement] = error
            continue
        if mesh not in planned or choice.batch_time_s < planned[mesh][0].batch_time_s:
            planned[mesh] = choice, solution
    if not planned:
        leanest = min(errors, key=lambda each: ideals[each].memory_share)
        errors[leanest].args = (f"{errors[leanest]} That is for each rank, under the mesh {leanest.mesh}.",)
        raise errors[leanest]
    finalists = sorted(planned.values(), key=lambda each: each[0].batch_time_s)[:FINALISTS]
    return [choice for choice, _ in finalists], finalists[0][1]


def _ideal(workload: Workload, arrangement: Arrangement, goal: solve.Goal) -> _Ideal:
    """It is quick to simulate, which a job of a thousand ranks needs: that has hundreds of meshes and counts."""
    mesh, gradients_s, ideals = arrangement.mesh, workload.gradients_s(arrangement), []
    for count in workload.counts:
        problem = workload.ideal_problem(arrangement, count)
        capacity_bytes = max(sum(device.capacity_bytes for device in problem.devices), 1)
        for recompute in (False, True) if goal.recompute == "auto" else (goal.recompute is True,):
            evaluation = solve.evaluate(problem, [solve.Stage((at,), (at,), recompute) for at in range(mesh.pp)])
            share = sum(held.peak_bytes for held in evaluation.memory) / capacity_bytes
            batch_time_s = (evaluation.step_time_s + gradients_s) / mesh.dp if share <= 1 else math.inf
            ideals.append(_Ideal(batch_time_s, share, count))
            if share <= 1:
                break
    best = min(ideals)
    near = (each.fewest_microbatches for each in ideals if each.batch_time_s <= (1 + _NEAR) * best.batch_time_s)
    return best._replace(fewest_microbatches=min(near))


def _plan(workload: Workload, arrangement: Arrangement, fewest: int, goal: solve.Goal) -> tuple[Choice, solve.Solution]:
    solution = solve.solve([workload.problem(arrangement, count) for count in workload.counts if count >= fewest], goal)
    gradients_s = workload.gradients_s(arrangement, solution.stages)
    # No rank could run the whole model with these costs, which count on the other ranks of its stage.
    solution = replace(solution, problem=_followed_by(solution.problem, gradients_s), alone_s=())
    evaluation = solve.evaluate(solution.problem, solution.stages)
    choice = Choice(
        mesh=arrangement.mesh,
        sharded=arrangement.sharded,
        microbatches=solution.problem.microbatches,
        recompute=any(stage.recompute for stage in solution.stages),
        step_time_s=evaluation.step_time_s,
        gradients_s=gradients_s,
        peak_bytes=max(held.peak_bytes for held in evaluation.memory),
    )
    return choice, solution


def _followed_by(problem: solve.Problem, serial_s: float) -> solve.Problem:
    """With time during which the pipeline is empty. It is charged to the first site, whose backward ends the step."""
    first, *others = problem.sites
    costs = tuple(cost and replace(cost, serial_s=serial_s) for cost in first.costs)
    return replace(problem, sites=(replace(first, costs=costs), *others))
