"""The planning passes, in order: from a captured program to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from cost_models.link import Link
from cost_models.memory import Memory
from fxsplit import solve
from fxsplit.capture.program import Program
from fxsplit.errors import DoesNotFitError
from fxsplit.lower.partition import planned_stages
from fxsplit.measure.formulation import formulate
from fxsplit.measure.profile import measure, untimed
from fxsplit.measure.timing import Timer, timers_for
from fxsplit.options import Options
from fxsplit.planning.conditions import Conditions
from fxsplit.planning.counts import count_by_plan, counts_to_try, may_divide_tokens
from fxsplit.planning.goal import goal_of, stages_of
from fxsplit.planning.groups import Grouping, must_shard
from fxsplit.planning.offloading import Offloading
from fxsplit.planning.plan_cache import cached_plan, key_of, remember_plan
from fxsplit.planning.result import placed_weights, plan_of, warn_about
from fxsplit.planning.step import eager_reason, is_pipelined, step_of, with_profiles, with_token_batching
from fxsplit.planning.untraced import balancing, chain_of, weights_by_layer
from fxsplit.plans import Plan
from fxsplit.progress import phase


def plan_for(
    model: nn.Module, program: Program, options: Options, conditions: Conditions, keep: Plan | None = None
) -> Plan:
    """With ``keep``, its cuts stay, and only the number of micro-batches and what is recomputed are chosen anew."""
    timers, cluster = timers_for(options.devices), conditions.cluster(options)
    key = key_of(model, program, options, conditions, keep, [timer.figures for timer in timers])
    if (plan := cached_plan(key, cluster, options, conditions)) is None:
        plan = _plan_anew(model, program, options, conditions, keep, timers, cluster.links)
        remember_plan(key, plan)
    warn_about(plan, options, is_first=keep is None)
    return plan


def _plan_anew(
    model: nn.Module,
    program: Program,
    options: Options,
    conditions: Conditions,
    keep: Plan | None,
    timers: Sequence[Timer],
    links: tuple[tuple[Link, ...], ...],
) -> Plan:
    step = with_token_batching(step_of(model, program, options, conditions), options)
    counts = counts_to_try(step.batching, options)[-1 if conditions.leanest else 0 :]
    goal = goal_of(step, options, conditions, keep)
    profiles = measure(step.program, step.batching, timers, sorted({1, *counts}))
    step = with_profiles(step, profiles, has_cuts=goal.stages is not None)
    cluster = replace(conditions.cluster(options, links), decoding=conditions.decoding(timers))
    offloading = Offloading(model, step.program, step.weights, options, conditions)
    with phase("solving"):
        problems = formulate(step, cluster, profiles, sorted({1, *counts}))
        grouping = Grouping(step, problems, profiles, options)
        if must_shard(step, options, keep):
            return plan_of(model, step, options, grouping.required(goal, keep), set())
        try:
            solution, streamed = offloading.place(problems[-len(counts) :], goal, keep)
            if solution.problem.microbatches > 1 and not is_pipelined(step, solution.stages):
                solution, streamed = offloading.place(problems[:1], goal, keep)
        except DoesNotFitError:
            if keep or not (sharded := grouping.better_than(None, goal)):
                raise
        else:
            sharded = None if keep else grouping.better_than(solution, goal)
    return plan_of(model, step, options, *((sharded, set()) if sharded else (solution, streamed)))


def assess(
    model: nn.Module, program: Program, options: Options, conditions: Conditions, plan: Plan
) -> Sequence[Memory]:
    """Each device's memory when ``program`` runs by ``plan``, which may be for another call. Nothing is timed."""
    step, planned = step_of(model, program, options, conditions), plan.solution
    if may_divide_tokens(plan, options, is_train_step=conditions.interleaves):
        step = replace(with_token_batching(step, options), tokens=plan.tokens)
    step = replace(step, allowed=[frozenset(range(len(options.devices)))] * len(step.sites))
    stages = stages_of(plan, step.sites, with_recompute=not eager_reason(program, options))
    count = count_by_plan(step, stages, plan, options)
    cluster = conditions.cluster(options, planned.problem.links)
    problems = formulate(step, cluster, profiles := untimed(step.program, options.devices), [count])
    if planned.problem.groups:
        problems = [Grouping(step, problems, profiles, options).as_planned(plan)]
    offloading = Offloading(model, step.program, step.weights, options, conditions)
    (problem,), stages = offloading.as_planned(problems, stages, plan)
    # The runtime orders a step's actions by the plan's times.
    times = plan.evaluation.stage_costs
    timed_as = [times[rank % len(times)] for rank in sorted(set(planned_stages(plan, step.sites)))]
    return solve.evaluate(problem, stages, timed_as).memory


def plan_by_weights(model: nn.Module, options: Options, conditions: Conditions, training: bool, reason: str) -> Plan:
    """A plan that needs no trace: layers in the order of their definition, with the weights' memory balanced."""
    layers = weights_by_layer(model, options)
    problem, held = chain_of(layers, conditions.cluster(options), options, training), list(layers.values())
    offloading = Offloading(model, None, held, options, replace(conditions, copies=0))
    solution, streamed = offloading.place([problem], balancing(list(layers), options))
    weights = placed_weights(solution, held, streamed, options)
    return Plan(type(model).__name__, (), "memory", weights, solution, eager=reason)
