"""What each stage holds, and from which action to which: the input to the simulation of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cost_models.actions import Backward, Forward, Schedule
from cost_models.memory import Memory
from cost_models.occupancy import Buffer, Event, Occupancy, occupancy
from cost_models.schedule import StageCost
from fxsplit.solve.simulation.staged import Staged
from fxsplit.solve.statement import Problem

#: A stage may grow by this share, in order to put off its weights' gradients.
_PUT_OFF_SHARE = 0.05


def simulate_memory(staged: Staged, costs: Sequence[StageCost], schedule: Schedule) -> Occupancy:
    problem, held, outside = staged.problem, [], [Memory()] * len(staged.problem.devices)
    buffers, reserved = list(_waiting(staged)), _reserved_for_loads(staged)
    for index, (stage, cost) in enumerate(zip(staged.stages, costs, strict=True)):
        memory, kept_bytes = _of_stage(staged, index, puts_off=cost.put_off_s > 0)
        held.append(memory + Memory(copies=reserved.pop(stage.device, 0) if stage.streamed else 0))
        buffers.append(Buffer(index, kept_bytes, (Forward, index), _last_use(problem, [index])))
        others = problem.group_of(stage.device).devices[1:]
        for member, device in enumerate(others, 1):
            memory, kept_bytes = _of_stage(staged, index, puts_off=False, member=member)
            outside[device] += memory + Memory(activations=round(kept_bytes * problem.microbatches))
    for crossing in staged.crossings:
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
    return occupancy(schedule, [stage.device for stage in staged.stages], held, buffers, outside)


def can_afford_to_put_off(staged: Staged, index: int) -> bool:
    """Whether a stage needs little more memory if it computes its weights' gradients last."""
    (plain, kept_bytes), (more, _) = (_of_stage(staged, index, puts_off=each) for each in (False, True))
    whole_bytes = plain.peak_bytes + staged.problem.microbatches * kept_bytes
    return more.transient - plain.transient <= _PUT_OFF_SHARE * whole_bytes


def _of_stage(staged: Staged, index: int, *, puts_off: bool, member: int = 0) -> tuple[Memory, float]:
    """What a stage has all through the step, and the activations that it keeps for each micro-batch.

    While a site runs on a micro-batch, forward or backward, the later sites hold nothing of it. So its temporaries
    count only as far as they exceed those sites' activations, less what has been put off and so is still held.
    """
    problem, stage, count = staged.problem, staged.stages[index], staged.problem.microbatches
    sites, kept_bytes, held_bytes, transient = [], 0.0, 0.0, 0
    for site, cost in reversed(staged.costs[index].items()):
        recomputes, cost = stage.recompute and problem.training, cost.members[member] if member else cost
        memory = cost.recomputing if recomputes else cost.memory
        if site in stage.streamed and (weights := problem.sites[site].streamable):
            # Autocast's copies of the weights are then made for one op at a time, as they are when recomputing.
            casts = 0 if recomputes else weights.freed.activations
            memory -= replace(weights.freed, activations=casts, undivided=casts)
            memory = replace(memory, transient=memory.transient + casts)
        sites.append(memory)
        transient = max(transient, memory.transient - int(kept_bytes - held_bytes))
        held_bytes += puts_off * cost.put_off_bytes / count
        kept_bytes += (memory.activations - memory.undivided * (count > 1)) / count
    total = Memory.total(sites)
    return replace(total, activations=total.undivided * (count > 1), undivided=0, transient=transient), kept_bytes


def _reserved_for_loads(staged: Staged) -> Counter[int]:
    """For each device: the bytes of its buffer, and of one gradient that is on its way to the host."""
    buffers, gradients = Counter[int](), Counter[int]()
    for stage in staged.stages:
        for weights in filter(None, (staged.problem.sites[site].streamable for site in stage.streamed)):
            buffers[stage.device] = max(buffers[stage.device], stage.buffer_bytes, weights.size_bytes)
            gradients[stage.device] = max(gradients[stage.device], weights.gradient_bytes)
    return buffers + gradients


def _last_use(problem: Problem, readers: Sequence[int]) -> Event:
    """In training, any reader may have saved the tensor for backward."""
    return (Backward, readers[0]) if problem.training else (Forward, readers[-1])


def _waiting(staged: Staged) -> Iterator[Buffer]:
    """Micro-batches of a stage's results that wait for a later stage of its device, and of the results' gradients.

    With one micro-batch nothing queues, and a site's temporaries already include the tensors that are live.
    """
    problem, stages, stage_of = staged.problem, staged.stages, staged.stage_of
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
