"""Which weights of a live model are streamed, and how the host's memory is shared among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import islice

import torch
from torch import nn

from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU, Device
from fxsplit.integrations.quantized import stored_bytes, streamed_bytes
from fxsplit.measure.streamable import streamable_weights
from fxsplit.options import Options
from fxsplit.planning.offloading import streamed_names
from fxsplit.plans import Plan
from fxsplit.residency.capacity import host_capacity_bytes
from fxsplit.runtime.streaming.loader import Streamed
from fxsplit.runtime.streaming.shelves import Shelves
from fxsplit.weights import Weights
from fxsplit.weights.origins import FileOrigin, is_in_file


def streamed_by(plan: Plan | None, model: nn.Module, homes: Mapping[str, Device], options: Options) -> Streamed:
    """The weights that ``plan`` streams. Without a plan, ``offload=True`` streams all that are not on a device yet."""
    if plan is not None:
        rank = {name.rpartition(".")[0]: at for at, name in enumerate(plan.weights)}
        names = sorted(streamed_names(model, plan), key=lambda name: rank.get(name.rpartition(".")[0], 0))
    elif options.offload:
        able, own = streamable_weights(model), {each.location for each in options.devices if each.takes_loads}
        names = [name for name, each in model.named_parameters() if each in able and each.device not in own]
        # Much code takes the first weight's device for the model's, so that weight is resident if it is small.
        for name, first in islice(model.named_parameters(), 1):
            if name in names and 4 * stored_bytes(first) < homes[name].free_bytes():
                names.remove(name)
    else:
        names = []
    tensors = dict(named_tensors(model))
    return Streamed({tensors[name]: homes[name].location for name in names if homes[name].takes_loads})


def load_weights(
    weights: Weights, homes: Mapping[str, Device], streamed: Streamed, origins: Mapping[torch.Tensor, FileOrigin]
) -> None:
    """Read a checkpoint into the model. Streamed weights stay in their files until ``shelves_for`` gives them RAM."""
    tensors = dict(named_tensors(weights.model))
    left = {weight: origins[weight] for weight in streamed.devices if weight in origins}
    targets = {name: CPU if tensors[name] in streamed.devices else home.location for name, home in homes.items()}
    weights.load({name: target for name, target in targets.items() if tensors[name] not in left})
    weights.leave_in_files(left)


def shelves_for(streamed: Streamed, plan: Plan | None, model: nn.Module, options: Options) -> Shelves:
    """Divide the host's memory among the streamed weights, after leaving room for the rest of the plan."""
    weights = list(streamed.devices)
    if not weights:
        return Shelves()
    held_bytes = sum(stored_bytes(each) for _, each in named_tensors(model) if each.is_cpu and not is_in_file(each))
    room_bytes = host_capacity_bytes(options, held_bytes)
    training = plan is not None and plan.solution.problem.training
    if plan is not None and (host := plan.solution.problem.host) is not None:
        evaluation = plan.evaluation
        room_bytes -= sum(evaluation.memory[device].peak_bytes for device in host.workers)
        room_bytes -= max(evaluation.loading.host_bytes - sum(map(streamed_bytes, weights)), 0)
    origins = {
        weight: origin
        for weight in weights
        if (origin := options.origins.get(weight))
        and origin.can_hold(weight)
        and not (training and weight.requires_grad)
    }
    return Shelves.within(room_bytes, weights, origins, repin=plan is not None)


def buffer_bytes(streamed: Streamed, plan: Plan | None, options: Options) -> dict[torch.device, int]:
    """How much of its streamed weights each device may hold at once. Without a plan, twice the largest one."""
    sizes = Counter[torch.device]()
    for stage in plan.solution.stages if plan else ():
        location = options.devices[stage.device].location
        sizes[location] = max(sizes[location], stage.buffer_bytes)
    for weight, location in () if plan else streamed.devices.items():
        sizes[location] = max(sizes[location], 2 * streamed_bytes(weight))
    return {location: sizes[location] for location in set(streamed.devices.values())}
