"""What each stage holds, and from which action to which: the input to the simulation of memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat

from cost_models.actions import Backward, Forward, Schedule
from cost_models.memory import Memory
from cost_models.occupancy import Buffer, Event, Occupancy, StageMemory, occupancy
from fxsplit.solve.crossings import Crossing
from fxsplit.solve.problem import Cost, Problem, Stage

#: A stage may grow by this share, in order to put off its weights' gradients.
_PUT_OFF_SHARE = 0.05


def simulate_memory(
    problem: Problem,
    stages: Sequence[Stage],
    costs: Sequence[Sequence[Cost]],
    stage_of: Mapping[int, int],
    crossings: Sequence[Crossing],
    schedule: Schedule,
    putting_off: Sequence[bool],
) -> Occupancy:
    """``costs`` are those of each stage's sites, in running order. A stage may be ``putting_off`` weight gradients."""
    held, outside = [], [Memory()] * len(problem.devices)
    buffers = list(_waiting(problem, stages, stage_of))
    for index, (stage, each) in enumerate(zip(stages, costs, strict=True)):
        sites = [cost.recomputing if stage.recompute and problem.training else cost.memory for cost in each]
        put_off_bytes = [cost.put_off_bytes for cost in each] if putting_off[index] else []
        memory, kept_bytes = _of_stage(sites, problem.microbatches, put_off_bytes)
        held.append(memory)
        buffers.append(Buffer(index, kept_bytes, (Forward, index), _last_use(problem, [index])))
    for crossing in crossings:
        value, pooled = problem.values[crossing.value], crossing.copies > 1
        # An input's micro-batches are all sent at the start, and a result's are all kept until they are joined.
        whole = Memory(copies=value.size_bytes) if pooled else Memory(activations=value.size_bytes)
        if pooled and value.returned and crossing.device == problem.home:
            whole += Memory(activations=value.size_bytes)
        if problem.in_order and crossing.source is not None and crossing.target is not None:
            # torch's pipeline stages own a buffer for every micro-batch that they receive, gradients included.
            held[crossing.target] += Memory(copies=value.size_bytes)
            held[crossing.source] += Memory(copies=value.size_bytes * (problem.training and value.differentiable))
        elif crossing.target is None:
            outside[crossing.device] += whole
        elif crossing.source is None or crossing.copies < problem.microbatches or value.returned:
            held[crossing.target] += whole
        else:
            lifetime = (Forward, crossing.source), _last_use(problem, crossing.readers)
            buffers.append(Buffer(crossing.target, value.size_bytes / crossing.copies, *lifetime, pooled))
    placed = [StageMemory(stage.device, memory) for stage, memory in zip(stages, held, strict=True)]
    return occupancy(schedule, placed, buffers, outside)


def can_afford_to_put_off(costs: Sequence[Cost], microbatches: int) -> bool:
    """Whether a stage needs little more memory if it computes its weights' gradients last."""
    sites = [cost.memory for cost in costs]
    plain, kept_bytes = _of_stage(sites, microbatches, [])
    more, _ = _of_stage(sites, microbatches, [cost.put_off_bytes for cost in costs])
    return more.transient - plain.transient <= _PUT_OFF_SHARE * (plain.peak_bytes + microbatches * kept_bytes)


def _of_stage(sites: Sequence[Memory], microbatches: int, put_off_bytes: Sequence[int]) -> tuple[Memory, float]:
    """What a stage has all through the step, and the activations that it keeps for each micro-batch.

    While a site runs on a micro-batch, forward or backward, the later sites hold nothing of it. So its temporaries
    count only as far as they exceed those sites' activations, less what has been put off and so is still held.
    """
    kept_bytes, held_bytes, transient = 0.0, 0.0, 0
    for site, size_bytes in zip(reversed(sites), chain(reversed(put_off_bytes), repeat(0)), strict=False):
        transient = max(transient, site.transient - int(kept_bytes - held_bytes))
        held_bytes += size_bytes / microbatches
        kept_bytes += (site.activations - site.undivided * (microbatches > 1)) / microbatches
    total = Memory.total(sites)
    return replace(
        total, activations=total.undivided * (microbatches > 1), undivided=0, transient=transient
    ), kept_bytes


def _last_use(problem: Problem, readers: Sequence[int]) -> Event:
    """In training, any reader may have saved the tensor for backward."""
    return (Backward, readers[0]) if problem.training else (Forward, readers[-1])


def _waiting(problem: Problem, stages: Sequence[Stage], stage_of: Mapping[int, int]) -> Iterator[Buffer]:
    """Micro-batches of a stage's results that wait for a later stage of its device, and of the results' gradients.

    With one micro-batch nothing queues, and a site's temporaries already include the tensors that are live.
    """
    for value in problem.values if problem.microbatches > 1 and not problem.in_order else ():
        if value.producer is None or not value.split:
            continue
        source, size_bytes = stage_of[value.producer], value.size_bytes / problem.microbatches
        readers = {stage_of[consumer] for consumer in value.consumers} - {source}
        local = [reader for reader in readers if stages[reader].device == stages[source].device]
        if local:
            yield Buffer(source, size_bytes, (Forward, source), (Forward, max(local)))
        for reader in readers if problem.training and value.differentiable else ():
            yield Buffer(source, size_bytes, (Backward, reader), (Backward, source), pooled=reader not in local)
