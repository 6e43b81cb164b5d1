"""Puts a model's tensors on their devices. ``Parameter`` objects stay the same, so ties and optimizers hold."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from fxsplit import integrations
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU, Device
from fxsplit.options import Options
from fxsplit.paths import nearest
from fxsplit.plans import Plan
from fxsplit.remote.placement import relocate
from fxsplit.trees import tensors_in

#: A device for each parameter and buffer, by path.
Homes = Mapping[str, Device]


def planned_homes(model: nn.Module, plan: Plan, devices: Sequence[Device]) -> Homes:
    """What was added after planning, such as an adapter, joins its nearest relative."""
    by_name = {planned.name: device for planned, device in zip(plan.solution.problem.devices, devices, strict=True)}
    return {
        name: by_name[plan.weights[nearest(name, plan.weights)].device] if plan.weights else devices[0]
        for name, _ in named_tensors(model)
    }


def provisional_homes(model: nn.Module, options: Options) -> Homes:
    """Until there is a plan: whole layers in order, in proportion to each device's memory."""
    owner = {name: name.rpartition(".")[0] for name, _ in named_tensors(model)}
    sizes = dict.fromkeys((path for path, _ in model.named_modules()), 0)
    for name, tensor in named_tensors(model):
        sizes[owner[name]] += integrations.stored_bytes(tensor)
    room = list(accumulate(options.max_memory.get(each.name) or each.free_bytes() for each in options.devices))
    total = max(sum(sizes.values()), 1)
    homes = {}
    for (path, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        allowed = options.allowed(path)
        share = options.devices[sum((end - size / 2) / total * room[-1] > limit for limit in room[:-1])]
        homes[path] = share if share in allowed else allowed[0]
    return {name: homes[path] for name, path in owner.items()}


def move(model: nn.Module, targets: Mapping[str, torch.device]) -> None:
    """Move tensors with their gradients and optimizer state."""
    # What functional_call puts in a parameter's place belongs to its caller.
    lent = {tensor for tensor in model.parameters() if not isinstance(tensor, nn.Parameter)}
    moving = {
        tensor: targets[name]
        for name, tensor in named_tensors(model)
        if tensor.device != targets[name] and tensor not in lent
    }
    if not moving:
        return
    states = _optimizer_states(list(moving))
    with torch.inference_mode(False), torch.no_grad():
        relocate(model, moving, states)
        for tensor, device in _itinerary({each: target for each, target in moving.items() if each.device != target}):
            _move(tensor, device, states.get(tensor, []))
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()


def resident_bytes(model: nn.Module) -> Counter[torch.device]:
    """What the model's tensors, their gradients and their optimizer state hold on each device."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    held = [*tensors, *(tensor.grad for tensor in model.parameters() if tensor.grad is not None)]
    if len(held) > len(tensors) or any(not tensor.is_cpu and not tensor.is_meta for tensor in tensors):
        held += [
            each
            for states in _optimizer_states(tensors).values()
            for state, _ in states
            for each in tensors_in(dict(state))
        ]
    resident: Counter[torch.device] = Counter()
    for tensor in held:
        resident[tensor.device] += integrations.stored_bytes(tensor)
    return resident


def _itinerary(moving: Mapping[torch.Tensor, torch.device]) -> Iterator[tuple[torch.Tensor, torch.device]]:
    """Moves in which no device holds more than it does before or after. The host may be too small for them all.

    Two full devices cannot swap layers directly, so a tensor waits on the host when none can move.
    """
    room: Counter[torch.device] = Counter()
    for tensor, target in moving.items():
        room[target] += tensor.nbytes
        room[tensor.device] -= tensor.nbytes
    room, waiting = +room, dict(moving)
    while waiting:
        ready = (each for each, target in waiting.items() if target == CPU or room[target] >= each.nbytes)
        if (next_tensor := next(ready, None)) is not None:
            device = waiting.pop(next_tensor)
        else:
            next_tensor, device = next(each for each in waiting if not each.is_cpu), CPU
        room[next_tensor.device] += next_tensor.nbytes
        room[device] -= next_tensor.nbytes
        yield next_tensor, device


def _move(tensor: torch.Tensor, device: torch.device, states: Sequence[tuple[dict[str, Any], bool]]) -> None:
    if tensor.device == device:
        return
    if not tensor.is_leaf:
        tensor.detach_()
    gradient, tensor.grad = tensor.grad, None
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.to(device)
    integrations.move_companions(tensor, device)
    if gradient is not None:
        tensor.grad = gradient.to(device)
    for state, counts_on_device in states:
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and (key != "step" or counts_on_device):
                state[key] = value.to(device)


def _optimizer_states(tensors: Sequence[torch.Tensor]) -> dict[torch.Tensor, list[tuple[dict[str, Any], bool]]]:
    """Each tensor's state in every live optimizer, and whether that optimizer counts its steps on the device."""
    wanted = set(tensors)
    states: dict[torch.Tensor, list[tuple[dict[str, Any], bool]]] = {}
    # Parameters do not know their optimizers, but every instance refers to its class.
    for optimizer in gc.get_referrers(*_subclasses(torch.optim.Optimizer)):
        if not issubclass(type(optimizer), torch.optim.Optimizer) or "param_groups" not in vars(optimizer):
            continue
        for group in optimizer.param_groups:
            for tensor in wanted.intersection(group["params"], optimizer.state):
                states.setdefault(tensor, []).append(
                    (optimizer.state[tensor], bool(group.get("fused") or group.get("capturable")))
                )
    return states


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
