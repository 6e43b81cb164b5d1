"""Why the plan is as it is, in sentences built from its own figures."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from fxsplit.plans import LastCall, Plan
from fxsplit.report.alternatives import even_stages, time_on_s, with_device, with_samples
from fxsplit.report.quantities import count, duration, size
from fxsplit.report.summary import Summary
from fxsplit.solve import Evaluation, Solution

#: Differences in step time below this share are noise in the measurements.
NEGLIGIBLE = 0.01


def reasons(plan: Plan, evaluation: Evaluation, last_call: LastCall | None, summary: Summary) -> Iterator[str]:
    yield from _memory(summary)
    yield from _one_device(plan.solution, summary)
    yield _bottleneck(summary)
    yield from _waiting(summary)
    yield from left_out(plan)
    yield from _shards(plan, summary) if plan.axis else _samples(plan, evaluation, summary)
    yield from _recomputation(plan.solution, summary)
    yield from _execution(plan, last_call, summary)
    if summary.timed_out:
        yield "The search reached its time limit. This is the best plan that it had found."


def _memory(summary: Summary) -> Iterator[str]:
    used = [device for device in summary.devices if device.used]
    fullest = max(used, key=lambda device: summary.peak_bytes[device.name] / max(device.capacity_bytes, 1))
    load = f"{size(summary.peak_bytes[fullest.name])} of the {size(fullest.capacity_bytes)} on {fullest.name}"
    if not summary.fits:
        yield f"This plan does not fit: it needs {load}."
    elif summary.objective == "memory":
        yield f"The cuts keep the fullest device as empty as they can, not the step short. It takes {load}."


def _one_device(solution: Solution, summary: Summary) -> Iterator[str]:
    best, speedup = summary.best_alone, summary.speedup_over_one_device
    pinned = any(None in site.costs for site in solution.problem.sites)
    if len(summary.peak_bytes) == 1:
        if len(summary.devices) > 1 and summary.objective == "time":
            yield f"One device is better: no split that was found beats {summary.stages[0].device} alone."
    elif best is None and solution.alone_s and not pinned:
        largest_bytes = max(device.capacity_bytes for device in summary.devices)
        weights_bytes = sum(device.memory_bytes["weights"] for device in summary.devices)
        figures = f"this plan takes {size(sum(summary.peak_bytes.values()))}, and the largest has {size(largest_bytes)}"
        if weights_bytes > largest_bytes:
            yield f"No single device can hold the model: {figures}."
        else:
            other = ", or with recomputed activations" * summary.training
            yield f"One device can hold the weights, but this step only in smaller parts if at all{other}: {figures}."
    elif best and speedup and speedup < 1 - NEGLIGIBLE:
        yield f"One device is better for speed: {best.name} alone takes {duration(best.alone_s or 0)} a step."


def _bottleneck(summary: Summary) -> str:
    bottleneck = summary.bottleneck
    subject = {
        "device": f"{bottleneck.name}, which computes",
        "link": f"the link from {bottleneck.name}, which carries tensors",
        "host": "Python, which issues ops",
        "whole_batch": "work on the whole batch, during which the devices take turns",
    }[bottleneck.kind]
    share = summary.share(bottleneck.busy_s)
    return f"The bottleneck is {subject} for {duration(bottleneck.busy_s)}, {share:.0%} of the step."


def _waiting(summary: Summary) -> Iterator[str]:
    if summary.offload is None:
        return
    longest = max(summary.offload.devices, key=lambda each: each.wait_s)
    if (share := summary.share(longest.wait_s)) >= 5 * NEGLIGIBLE:
        yield (
            f"{longest.device} waits for weights for {share:.0%} of the step. The copying does not grow with the "
            "batch, so a larger one would hide more of it."
        )


def left_out(plan: Plan) -> Iterator[str]:
    """The devices that get no work, and why."""
    solution, by_cause = plan.solution, defaultdict(list)
    for index, device in enumerate(solution.problem.devices):
        if index not in solution.used_devices:
            by_cause[_why_left_out(plan, index)].append(device.name)
    for cause, names in by_cause.items():
        yield f"Left out: {', '.join(names)}. {cause}"


def _why_left_out(plan: Plan, device: int) -> str:
    solution, problem = plan.solution, plan.solution.problem
    if problem.groups:
        return "A share there would save less time than its exchanges take, or it cannot take one."
    allowed = [index for index, site in enumerate(problem.sites) if site.costs[device]]
    if not allowed:
        return "No module may run there."
    if plan.objective == "memory":
        return "Using it would not make the fullest device any emptier."
    outcome = with_device(problem, solution.stages, device)
    if outcome is None:
        return "The longest stage has no part that could move there by itself."
    moving = f"Moving {count(len(outcome.modules), 'module')} there from the longest stage"
    if not outcome.fits:
        return f"{moving} would not fit in its {size(problem.devices[device].capacity_bytes)}."
    change = outcome.step_time_s / (plan.evaluation.step_time_s or 1.0) - 1
    effect = f"make the step {abs(change):.0%} {'longer' if change > 0 else 'shorter'}"
    verdict = f"{moving} would {effect if abs(change) >= NEGLIGIBLE else 'gain no time'}."
    fastest = min({stage.device for stage in solution.stages}, key=lambda at: time_on_s(problem, at, allowed))
    here_s, there_s = time_on_s(problem, device, allowed), time_on_s(problem, fastest, allowed)
    if here_s > 1.2 * there_s > 0:
        return f"It computes {here_s / there_s:.1f} times as slowly as {problem.devices[fastest].name}. {verdict}"
    return verdict


def _shards(plan: Plan, summary: Summary) -> Iterator[str]:
    yield f"The devices of a stage work on each layer together, each on its share of the {plan.axis}."
    if summary.sharded is None:
        yield f"The last call had no {plan.axis} to divide, so each layer ran where its weights are."


def _samples(plan: Plan, evaluation: Evaluation, summary: Summary) -> Iterator[str]:
    problem = plan.solution.problem
    if summary.divided == "tokens":
        yield (
            f"No token sees a later one, so each sequence is divided into {summary.microbatches} runs of tokens, "
            "and those are the micro-batches."
        )
    if plan.mixing and not plan.is_along_tokens:
        share = summary.share(sum(evaluation.serial_s))
        effect = f" {share:.1%} of the step runs on the whole batch." if problem.microbatches > 1 else ""
        yield f"Samples cannot be kept apart throughout: {_brief(plan.mixing)}.{effect}"
    if problem.microbatches == 1 and len(summary.devices) > 1:
        if plan.batch_size == 1 and not plan.mixing:
            yield "With a batch of size 1, or one that cannot be divided, a split gains memory but no speed."
            if problem.training and not plan.eager:
                yield _larger_batch(plan.solution, summary)
        elif len(summary.peak_bytes) > 1:
            yield "The batch passes through the stages whole, so the split gains memory but no speed."


def _larger_batch(solution: Solution, summary: Summary) -> str:
    """Tries up to four samples for each device, with the plan's cuts and with even ones."""
    problem, advice = solution.problem, "A larger batch with less gradient accumulation would be faster"
    options = [
        (samples * summary.step_time_s / outcome.step_time_s, samples)
        for samples in {2, 2 * len(problem.devices), 4 * len(problem.devices)}
        for stages in (solution.stages, even_stages(problem, recompute=False))
        if (outcome := with_samples(problem, stages, samples)) and outcome.fits and outcome.step_time_s
    ]
    if not options:
        return f"{advice}, but even 2 samples would not fit."
    speedup, samples = max(options)
    if speedup < 1 + NEGLIGIBLE:
        return "A larger batch would fit, but as a pipeline it would be no faster for each sample."
    return f"{advice}: {samples} samples would fit, and run at about {speedup:.1f} times the speed."


def _recomputation(solution: Solution, summary: Summary) -> Iterator[str]:
    problem = solution.problem
    stages = [stage for stage in solution.stages if stage.recompute and problem.training]
    costs = list(filter(None, (problem.sites[site].costs[stage.device] for stage in stages for site in stage.sites)))
    if stages:
        saved = size(max(0, sum(cost.memory.activations - cost.recomputing.activations for cost in costs)))
        extra = duration(problem.microbatches * sum(cost.forward_s for cost in costs))
        yield (
            f"Activations are recomputed in {len(stages)} of {count(len(summary.stages), 'stage')}. "
            f"That saves {saved} and costs {extra} of device time."
        )


def _execution(plan: Plan, last_call: LastCall | None, summary: Summary) -> Iterator[str]:
    if summary.mode == "eager":
        cause = (last_call and last_call.reason) or plan.eager
        yield f"The model runs eagerly, not as a graph{': ' + _brief(cause) if cause else ''}."
    if last_call and last_call.graphs:
        shown = ", ".join(last_call.graphs[:3]) + (" and others" if len(last_call.graphs) > 3 else "")
        yield f"{count(len(last_call.graphs), 'submodule')} still ran as graphs: {shown}."
    if last_call and last_call.is_compiled:
        yield "torch.compile compiled the stages. The plan was made from the times and memory of uncompiled ops."
    if summary.microbatches != (planned := plan.solution.problem.microbatches):
        yield f"The last call ran {count(summary.microbatches, 'micro-batch')}. These figures are for {planned}."


def _brief(cause: str) -> str:
    """A library's file is named from its package down."""
    return re.sub(r"[^\s(]*-packages[/\\]", "", cause).rstrip(".")
