"""Says why a model does not fit, by how much, and what would help."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from cost_models.memory import Memory
from fxsplit.errors import DoesNotFitError
from fxsplit.solve.candidates import Candidate
from fxsplit.solve.deadline import Deadline
from fxsplit.solve.leanest import leanest
from fxsplit.solve.simulation.evaluate import Evaluation
from fxsplit.solve.statement import Goal, Problem, SiteCosts, Stage

PARTS = {
    "weights": "the weights",
    "gradients": "the gradients",
    "optimizer": "the optimizer's state",
    "update": "the optimizer's temporaries",
    "activations": "the activations",
    "cache": "the KV cache",
    "transient": "one op's temporaries",
    "copies": "the copies from other devices or the host",
}


def does_not_fit(candidate: Candidate, remedies: Iterable[str]) -> DoesNotFitError:
    """The error for the placement that came closest. It names all devices if together they are too small."""
    problem, stages, closest = candidate.problem, candidate.stages, candidate.evaluation
    over = [
        held.peak_bytes - device.capacity_bytes for held, device in zip(closest.memory, problem.devices, strict=True)
    ]
    if max(over) <= 0:
        return _host_is_too_small(problem, closest)
    short = range(len(over)) if sum(over) > 0 else [over.index(max(over))]
    needed_bytes = sum(closest.memory[device].peak_bytes for device in short)
    available_bytes = sum(problem.devices[device].capacity_bytes for device in short)
    parts = asdict(sum((closest.memory[device] for device in short), Memory()))
    largest = max(PARTS, key=parts.__getitem__)
    names = _listed([problem.devices[device].name for device in short], "and")
    more = _listed(
        [f"{_size(by)} more on {at.name}" for by, at in zip(over, problem.devices, strict=True) if by > 0], "and"
    )
    lines = [
        # Tools that retry with a smaller batch, such as accelerate, look for these words.
        f"{'Training' if problem.training else 'Inference'} would run out of memory.",
        f"It needs {_size(needed_bytes)} on {names}, "
        f"which {'have' if len(short) > 1 else 'has'} {_size(available_bytes)} available: "
        f"{_size(needed_bytes - available_bytes)} too little.",
        f"The largest part is {PARTS[largest]}, {_size(parts[largest])}.",
        *([] if len(short) == len(over) else [_largest_site(problem, stages, short[0])]),
        f"It would fit {_listed([*remedies, *_smaller_batch(problem, closest), f'with {more}'], 'or')}.",
    ]
    return DoesNotFitError(" ".join(lines), needed_bytes, available_bytes)


def remedies(problem: Problem, goal: Goal, deadline: Deadline) -> Iterator[str]:
    """The options under which the same model does fit, each checked by planning again."""

    def fits(problem: Problem, **options: Any) -> bool:
        return leanest([problem], replace(goal, **options), deadline).fits

    if goal.stages is not None and fits(problem, stages=None):
        yield "without `split_at`"
    if problem.training and goal.recompute is False and goal.can_recompute and fits(problem, recompute="auto"):
        yield 'with recompute="auto"'
    if problem.training and fits(_without_optimizer_state(problem)):
        yield "with optimizer=torch.optim.SGD"
    elif problem.training and fits(_without_optimizer_state(problem, or_gradients=True)):
        yield "with the weights frozen, as LoRA has them"


def _without_optimizer_state(problem: Problem, *, or_gradients: bool = False) -> Problem:
    def less(memory: Memory) -> Memory:
        return replace(memory, optimizer=0, update=0, gradients=0 if or_gradients else memory.gradients)

    def plain(site: SiteCosts) -> SiteCosts:
        costs = (
            each and replace(each, memory=less(each.memory), recomputing=less(each.recomputing)) for each in site.costs
        )
        if weights := site.streamable:
            gradient_bytes = 0 if or_gradients else weights.gradient_bytes
            host_bytes = weights.size_bytes + gradient_bytes
            weights = replace(weights, freed=less(weights.freed), host_bytes=host_bytes, gradient_bytes=gradient_bytes)
        return replace(site, costs=tuple(costs), streamable=weights)

    return replace(problem, sites=tuple(map(plain, problem.sites)))


def _host_is_too_small(problem: Problem, closest: Evaluation) -> DoesNotFitError:
    assert problem.host is not None
    available_bytes = problem.host.capacity_bytes
    needed_bytes = available_bytes - closest.loading.host_spare_bytes(problem, closest.memory)
    return DoesNotFitError(
        f"{'Training' if problem.training else 'Inference'} would run out of memory. The streamed weights need "
        f"{_size(needed_bytes)} on the host, which has {_size(available_bytes)} available. "
        'Raise max_memory["cpu"], or build the model on the meta device and pass weights=: frozen weights can then '
        "stay in their files, if the model has the files' dtype.",
        needed_bytes,
        available_bytes,
    )


def _largest_site(problem: Problem, stages: Sequence[Stage], device: int) -> str:
    sites = (problem.sites[site] for stage in stages if stage.device == device for site in stage.sites)
    sizes = {site.name: cost.memory.peak_bytes for site in sites if (cost := site.costs[device])}
    if not sizes:
        return "The model's outputs return to that device."
    name = max(sizes, key=sizes.__getitem__)
    return f"The largest module there is {name!r}, {_size(sizes[name])}."


def _smaller_batch(problem: Problem, closest: Evaluation) -> Iterator[str]:
    """Assumes that activations, temporaries and the cache grow in proportion to the batch."""
    share = 1.0
    for held, device in zip(closest.memory, problem.devices, strict=True):
        room_bytes = device.capacity_bytes - held.weights - held.gradients - held.optimizer
        running, updating = held.cache + held.copies + held.activations + held.transient, held.cache + held.copies
        share = min(share, room_bytes / max(running, 1), (room_bytes - held.update) / max(updating, 1e-3))
    if share >= 0.01:
        yield f"with a batch of about {int(100 * share)}% of this one"


def _listed(items: Sequence[str], word: str) -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]


def _size(size_bytes: int) -> str:
    power = min(max((size_bytes.bit_length() - 1) // 10, 1), 3)
    return f"{size_bytes / 1024**power:.1f} {'KMG'[power - 1]}iB"
