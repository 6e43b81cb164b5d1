"""Chooses the mesh, the micro-batches and the cuts. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from fxsplit import solve
from fxsplit.distributed.chain import Chain, Workload
from fxsplit.distributed.mesh import Mesh
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.search import TIE, Deadline, Search
from fxsplit.solve.shortfall import does_not_fit

#: How many meshes are simulated and reported.
FINALISTS = 6
_SOLVER_LIMIT_S = 10.0


@dataclass(frozen=True)
class Freedom:
    """What the planner may choose among. ``sharded`` and ``recompute`` list the preferred value first."""

    meshes: Sequence[Mesh]
    sharded: Sequence[bool]
    recompute: Sequence[bool]
    bounds: Sequence[int] | None = None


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


def choose(workload: Workload, freedom: Freedom) -> tuple[list[Choice], solve.Solution]:
    """The best choices, fastest first, and the stages of the first. Raises DoesNotFitError if there is none."""
    screened = [sorted(_fitting(workload, mesh, freedom), key=_Layout.roughly) for mesh in freedom.meshes]
    finalists: list[_Layout] = []
    for layouts in sorted(filter(None, screened), key=lambda layouts: layouts[0].roughly()):
        if len(finalists) < FINALISTS and (layout := next((each for each in layouts if each.fits), None)):
            finalists.append(layout)
    if not finalists:
        raise _shortfall(workload, freedom)
    best, *others = sorted(finalists, key=lambda layout: layout.choice().batch_time_s)
    best, gap = (best, 0.0) if freedom.bounds else _refined(best)
    return [each.choice() for each in (best, *others)], solve.Solution(best.problem, best.stages, gap)


class _Layout:
    """A chain with its cuts. The solver's problem is stated only for the few that are looked at closely."""

    def __init__(self, chain: Chain, bounds: Sequence[int]) -> None:
        self.chain, self.bounds = chain, bounds
        self.stages = tuple(
            solve.Stage(stage, tuple(range(*span)), chain.recompute) for stage, span in enumerate(pairwise(bounds))
        )

    def roughly(self) -> float:
        """The time for one batch. More micro-batches must gain something."""
        return self.chain.rough_step_s(self.bounds) / self.chain.mesh.dp * (1 + TIE / 8 * self.chain.microbatches)

    @cached_property
    def problem(self) -> solve.Problem:
        return self.chain.problem(self.bounds)

    @cached_property
    def evaluation(self) -> solve.Evaluation:
        return solve.evaluate(self.problem, self.stages)

    @property
    def fits(self) -> bool:
        return self.evaluation.fits

    def choice(self) -> Choice:
        chain = self.chain
        return Choice(
            mesh=chain.mesh,
            sharded=chain.sharded,
            microbatches=chain.microbatches,
            recompute=chain.recompute,
            step_time_s=self.evaluation.step_time_s,
            gradients_s=float(chain.gradients_s(self.bounds)),
            peak_bytes=max(memory.peak_bytes for memory in self.evaluation.memory),
        )


def _chains(workload: Workload, mesh: Mesh, freedom: Freedom, recompute: bool) -> Iterator[Chain]:
    for sharded in freedom.sharded if mesh.dp > 1 else [False]:
        yield from (Chain(workload, mesh, sharded, count, recompute) for count in workload.problems[0])


def _fitting(workload: Workload, mesh: Mesh, freedom: Freedom) -> list[_Layout]:
    """Activations are recomputed only if nothing fits otherwise, or if cuts by hand leave that unknown."""
    layouts: list[_Layout] = []
    for recompute in freedom.recompute:
        if freedom.bounds or not layouts:
            chains = _chains(workload, mesh, freedom, recompute)
            layouts += [_Layout(chain, bounds) for chain in chains if (bounds := freedom.bounds or chain.balance())]
    return layouts


def _refined(layout: _Layout) -> tuple[_Layout, float]:
    """Let the ILP move the cuts, since it also weighs what crosses them. Returns its gap too."""
    if len(layout.stages) == 1:
        return layout, 0.0
    formulator = Formulator(layout.problem, (layout.chain.recompute,))
    graph, objective = formulator.for_time()
    search = Search(graph, objective, Deadline(_SOLVER_LIMIT_S))
    stages = formulator.stages(search.refine(formulator.assignment(layout.stages)))
    if all(stage.sites for stage in stages):
        moved = _Layout(layout.chain, [0, *accumulate(len(stage.sites) for stage in stages)])
        if moved.fits and moved.evaluation.step_time_s < layout.evaluation.step_time_s:
            layout = moved
    return layout, search.gap(formulator.assignment(layout.stages), objective.bound(graph, len(stages)))


def _shortfall(workload: Workload, freedom: Freedom) -> Exception:
    chains = (each for mesh in freedom.meshes for each in _chains(workload, mesh, freedom, freedom.recompute[-1]))
    leanest, room = min(chains, key=Chain.memory_share), 1.0
    while not (bounds := freedom.bounds or leanest.balance(room)):
        room *= 1.1
    layout = _Layout(leanest, bounds)
    error = does_not_fit(layout.problem, layout.stages, layout.evaluation, [])
    error.args = (f"{error} That is for each rank, under the mesh {leanest.mesh}.",)
    return error
