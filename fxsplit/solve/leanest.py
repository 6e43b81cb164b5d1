"""The search for the lowest peak share of any device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from fxsplit.solve.balance import balance
from fxsplit.solve.candidates import Candidate, best_count
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.formulate import Formulator
from fxsplit.solve.ilp.busiest import Busiest
from fxsplit.solve.statement import Goal, Problem, Stage
from fxsplit.solve.warm_start.residents import streaming

#: Memory is balanced again if the chosen count makes the fullest device this many times fuller.
UNBALANCED = 1.1


def leanest(problems: Sequence[Problem], goal: Goal, deadline: Deadline) -> Candidate:
    """The goal's cuts, or else the best balance, at their fastest count. With ``offload``, every weight is streamed."""
    if goal.stages is not None:
        return _scored(problems, goal.stages, goal)
    # If the first attempt does not fit, the second has the smallest micro-batches, recomputed.
    attempts = [(problems[0], goal.recompute is True)]
    if len(problems) > 1 or goal.recompute == "auto":
        attempts.append((problems[-1], bool(goal.recompute)))
    found: list[Candidate] = []
    for problem, recompute in attempts:
        found.append(best := _balanced(problem, recompute, problems, goal, deadline))
        # Micro-batches add copies, and so the fastest count can undo a balance that was struck for another.
        as_balanced = Candidate.of(problem, (replace(stage, recompute=recompute) for stage in best.stages))
        if best.problem is not problem and best.peak_share > as_balanced.peak_share * UNBALANCED:
            found.append(_balanced(best.problem, recompute, [best.problem], goal, deadline))
        if any(each.fits for each in found):
            break
    return min(found, key=lambda candidate: (not candidate.fits, candidate.peak_share))


def _balanced(
    problem: Problem, recompute: bool, counts: Sequence[Problem], goal: Goal, deadline: Deadline
) -> Candidate:
    """Cuts that balance ``problem``, at the fastest of ``counts``."""
    formulator, scored = Formulator(problem, (recompute,)), cache(lambda stages: _scored(counts, stages, goal))
    graph = formulator.for_memory().streaming(goal.offload)
    assignment, gap = balance(graph, Busiest(), deadline, lambda each: scored(formulator.stages(each)).peak_share)
    assert assignment is not None, "without limits, every graph has an assignment"
    return replace(scored(formulator.stages(assignment)), gap=1.0 if goal.offload else gap)


def _scored(problems: Sequence[Problem], stages: Sequence[Stage], goal: Goal) -> Candidate:
    if not goal.offload:
        return best_count(problems, stages, goal)
    found = best_count(problems, streaming(problems[0], stages, depth=2), goal)
    return found if found.fits else best_count(problems, streaming(problems[0], stages, depth=1), goal)
