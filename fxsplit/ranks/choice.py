"""Chooses the mesh. ``fxsplit.solve`` plans the pipeline of each that looks promising."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fxsplit import solve
from fxsplit.errors import DoesNotFitError
from fxsplit.ranks.mesh import Mesh
from fxsplit.ranks.workload import Workload

#: How many meshes are planned in any case, and reported.
FINALISTS = 6
#: Any other is planned only if its ideal would be this much faster than the best plan so far.
_WORTHWHILE = 0.02
#: Fewer micro-batches save no memory, so they are tried only while their ideal is this near to the best one's.
_NEAR = 0.1


class Choice(NamedTuple):
    """One way to use a mesh. ``peak_bytes`` is that of the fullest rank. The time is infinite if it does not fit."""

    mesh: Mesh
    microbatches: int
    recompute: bool
    step_time_s: float
    gradients_s: float
    peak_bytes: int

    @property
    def batch_time_s(self) -> float:
        """Each replica takes a batch of its own in a step."""
        return self.step_time_s / self.mesh.dp


def choose(workload: Workload, meshes: Sequence[Mesh], goal: solve.Goal) -> tuple[list[Choice], solve.Solution]:
    """The best choices, fastest first, and the stages of the first. Raises DoesNotFitError if no mesh fits."""
    ideals = {mesh: _ideal(workload, mesh, goal) for mesh in meshes}
    ranked = sorted(meshes, key=lambda mesh: (ideals[mesh].batch_time_s, ideals[mesh].peak_bytes))
    planned: dict[str, tuple[Choice, solve.Solution]] = {}
    errors: dict[Mesh, DoesNotFitError] = {}
    # If no ideal fits, the one that needs the least memory is planned all the same, for the error that it gives.
    for mesh in [each for each in ranked if ideals[each].batch_time_s < math.inf] or ranked[:1]:
        sizes, best_s = str(mesh), min((choice.batch_time_s for choice, _ in planned.values()), default=math.inf)
        is_finalist = sizes not in planned and len(planned) < FINALISTS
        if is_finalist or ideals[mesh].batch_time_s <= (1 - _WORTHWHILE) * best_s:
            try:
                found = _plan(workload, mesh, ideals[mesh].microbatches, goal)
                planned[sizes] = min(planned.get(sizes, found), found, key=lambda each: each[0].batch_time_s)
            except DoesNotFitError as error:
                errors[mesh] = error
    if not planned:
        leanest = min(errors, key=lambda each: ideals[each].peak_bytes)
        errors[leanest].args = (f"{errors[leanest]} That is for each rank, under the mesh {leanest}.",)
        raise errors[leanest]
    finalists = sorted(planned.values(), key=lambda each: each[0].batch_time_s)[:FINALISTS]
    return [choice for choice, _ in finalists], finalists[0][1]


def _ideal(workload: Workload, mesh: Mesh, goal: solve.Goal) -> Choice:
    """The best time if the model could be cut anywhere, and the fewest micro-batches that come near it.

    It takes no search, which matters for a thousand ranks: they have hundreds of meshes and counts.
    """
    ideals = []
    for count in workload.counts:
        problem = workload.ideal_problem(mesh, count)
        for recompute in (False, True) if goal.recompute == "auto" else (goal.recompute is True,):
            choice, fits = _rate(workload, mesh, problem, [solve.Stage(k, (k,), recompute) for k in range(mesh.pp)])
            ideals.append(choice if fits else choice._replace(step_time_s=math.inf))
            if fits:
                break
    best = min(ideals, key=lambda each: (each.step_time_s, each.peak_bytes))
    near = (each.microbatches for each in ideals if each.step_time_s <= (1 + _NEAR) * best.step_time_s)
    return best._replace(microbatches=min(near))


def _plan(workload: Workload, mesh: Mesh, fewest: int, goal: solve.Goal) -> tuple[Choice, solve.Solution]:
    solution = solve.solve([workload.problem(mesh, count) for count in workload.counts if count >= fewest], goal)
    choice, _ = _rate(workload, mesh, solution.problem, solution.stages)
    # The report charges the gradients' collectives to the first site, whose backward ends the step.
    first, *others = solution.problem.sites
    first = replace(first, costs=tuple(cost and replace(cost, serial_s=choice.gradients_s) for cost in first.costs))
    # No rank could run the whole model alone at these costs, which count on the other ranks of its stage.
    return choice, replace(solution, problem=replace(solution.problem, sites=(first, *others)), alone_s=())


def _rate(workload: Workload, mesh: Mesh, problem: solve.Problem, stages: Sequence[solve.Stage]) -> tuple[Choice, bool]:
    """The figures of ``stages``, and whether the ranks together have enough memory for them."""
    evaluation, recompute = solve.evaluate(problem, stages), any(stage.recompute for stage in stages)
    gradients_s, peaks = workload.gradients_s(mesh, evaluation.memory), [held.peak_bytes for held in evaluation.memory]
    choice = Choice(
        mesh, problem.microbatches, recompute, evaluation.step_time_s + gradients_s, gradients_s, max(peaks)
    )
    return choice, sum(peaks) <= sum(device.capacity_bytes for device in problem.devices)
