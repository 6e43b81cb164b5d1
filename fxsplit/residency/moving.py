"""Puts a model's tensors on their devices. ``Parameter`` objects stay the same, so ties and optimizers hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cost_models.memory import Memory
from fxsplit import integrations
from fxsplit._compat.torch_private import has_storage
from fxsplit.backends.local import present
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU, Device, States, backend_at
from fxsplit.errors import DoesNotFitError, warn
from fxsplit.interrupts import signals_deferred, with_cleanup
from fxsplit.options import Options
from fxsplit.passes.sites import layers_of
from fxsplit.plans import Plan
from fxsplit.plans.paths import nearest
from fxsplit.residency.optimizer_state import align_state, live_optimizers, optimizer_states
from fxsplit.runtime.streaming.shelves import Shelf, Shelves
from fxsplit.trees import tensors_in
from fxsplit.weights.origins import check_file_of, guard_state_dicts, is_in_file

#: A device for each parameter and buffer, by path.
Homes = Mapping[str, Device]
_NO_SHELVES = Shelves()


def planned_homes(model: nn.Module, plan: Plan, devices: Sequence[Device]) -> Homes:
    """What was added after planning, such as an adapter, joins its nearest relative."""
    by_name = {planned.name: device for planned, device in zip(plan.solution.problem.devices, devices, strict=True)}
    return {
        name: by_name[plan.weights[nearest(name, plan.weights)].device] if plan.weights else devices[0]
        for name, _ in named_tensors(model)
    }


def provisional_homes(model: nn.Module, options: Options, room_bytes: Sequence[int] | None = None) -> Homes:
    """Until there is a plan: whole layers in order, in proportion to each device's room, or its free memory."""
    owner = layers_of(model, options.keep_together)
    sizes = dict.fromkeys((path for path, _ in model.named_modules()), 0)
    for name, tensor in named_tensors(model):
        sizes[owner[name]] += integrations.stored_bytes(tensor)
    free_bytes = (options.max_memory.get(each.name) or each.free_bytes() for each in options.devices)
    left = dict(zip(options.devices, room_bytes or free_bytes, strict=True))
    room = list(accumulate(left.values()))
    total = max(sum(sizes.values()), 1)
    homes = {}
    for (path, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        allowed = options.allowed(path)
        share = options.devices[sum((end - size / 2) / total * room[-1] > limit for limit in room[:-1])]
        homes[path] = share if share in allowed else allowed[0]
        if size > left[homes[path]] and total <= room[-1]:
            homes[path] = max(allowed, key=left.__getitem__)
        left[homes[path]] -= size
    return {name: homes[path] for name, path in owner.items()}


def move(model: nn.Module, targets: Mapping[str, torch.device], shelves: Shelves = _NO_SHELVES) -> None:
    """Put each tensor on the device that is to use it, or on the host if it has a shelf there.

    Gradients and optimizer state follow. After an error or Ctrl-C, all are on the devices where they were.
    """
    tensors = dict(named_tensors(model))
    for tensor in tensors.values():
        check_file_of(tensor)
    # Weights that return to their files make room for those that arrive.
    _shelve(model, shelves, [each for each, shelf in shelves.chosen.items() if shelf is Shelf.FILE and each.is_cpu])
    _move_tensors(model, {name: CPU if tensors[name] in shelves.chosen else targets[name] for name in targets}, shelves)
    _shelve(model, shelves, [each for each in tensors.values() if each in shelves.chosen or is_in_file(each)])
    for name, tensor in tensors.items():
        if integrations.has_4_bits(tensor) and tensor.is_cpu:
            integrations.move_companions(model, tensor, targets[name])


def _shelve(model: nn.Module, shelves: Shelves, weights: Sequence[torch.Tensor]) -> None:
    def put() -> None:
        with torch.inference_mode(False), torch.no_grad():
            for weight in weights:
                shelves.put(weight)

    with_cleanup(put, lambda: guard_state_dicts(model))


def _move_tensors(model: nn.Module, targets: Mapping[str, torch.device], shelves: Shelves) -> None:
    # What functional_call puts in a parameter's place belongs to its caller.
    lent = {tensor for tensor in model.parameters() if not isinstance(tensor, nn.Parameter)}
    moving = {
        tensor: targets[name]
        for name, tensor in named_tensors(model)
        if tensor.device != targets[name] and tensor not in lent
    }
    if not moving:
        return
    _check_room(moving)
    _warn_of_aliases(model, moving)
    states = optimizer_states(list(moving), live_optimizers())
    with torch.inference_mode(False), torch.no_grad():
        backend_at(*moving.values(), *(tensor.device for tensor in moving)).relocate(model, moving, states)
    local = {tensor: target for tensor, target in moving.items() if tensor.device != target}
    origins = {tensor: tensor.device for tensor in local}
    with signals_deferred() as deliver, torch.inference_mode(False), torch.no_grad():
        try:
            _move_all(model, local, states, shelves, deliver)
        except BaseException as error:
            _move_all(model, origins, states, _NO_SHELVES, lambda: None)
            if isinstance(error, torch.OutOfMemoryError):
                raise DoesNotFitError(
                    f"Moving the weights ran out of memory. They are where they were. {error}"
                ) from None
            raise


def held_memory(model: nn.Module, optimizers: Sequence[Optimizer]) -> defaultdict[torch.device, Memory]:
    """What the model's tensors, their gradients and their optimizer state hold on each device."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    gradients = [tensor.grad for tensor in model.parameters() if tensor.is_leaf and tensor.grad is not None]
    states = optimizer_states(tensors, optimizers)
    optimizer = [each for own in states.values() for state, _ in own for each in tensors_in(dict(state))]
    held = defaultdict[torch.device, Memory](Memory)
    in_memory = [tensor for tensor in tensors if not is_in_file(tensor)]
    for kind, group in (("weights", in_memory), ("gradients", gradients), ("optimizer", optimizer)):
        for device, size_bytes in _bytes_by_device((each, each.device) for each in group).items():
            held[device] += Memory(**{kind: size_bytes})
    return held


def _bytes_by_device(placed: Iterable[tuple[torch.Tensor, torch.device]]) -> Counter[torch.device]:
    sizes = Counter[torch.device]()
    for tensor, device in placed:
        sizes[device] += integrations.stored_bytes(tensor)
    return sizes


def _check_room(moving: Mapping[torch.Tensor, torch.device]) -> None:
    arriving = _bytes_by_device(moving.items()) - _bytes_by_device((each, each.device) for each in moving)
    for device, needed_bytes in arriving.items():
        if device.type != "cpu" and needed_bytes > (free_bytes := present(device).free_bytes()):
            raise DoesNotFitError(
                f"{device} would run out of memory. The weights that it gets need {needed_bytes / 2**20:.1f} MiB, and "
                f"it has {free_bytes / 2**20:.1f} MiB free. Add a device, or use a smaller dtype.",
                needed_bytes,
                free_bytes,
            )


def _warn_of_aliases(model: nn.Module, moving: Container[torch.Tensor]) -> None:
    """Each tensor moves on its own, as under ``.to()``, so two that begin at one address stop following each other."""
    first: dict[tuple[torch.device, int], tuple[str, torch.Tensor]] = {}
    for name, tensor in named_tensors(model):
        if type(tensor) in (torch.Tensor, nn.Parameter) and has_storage(tensor) and tensor.data_ptr():
            other_name, other = first.setdefault((tensor.device, tensor.data_ptr()), (name, tensor))
            if other is not tensor and (other in moving or tensor in moving):
                warn(
                    f"{other_name} and {name} share memory, and no longer will on their devices: a change to one "
                    "will not reach the other. Use one Parameter or buffer in both places, and view it in forward."
                )
                return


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


def _move_all(
    model: nn.Module,
    targets: Mapping[torch.Tensor, torch.device],
    states: States,
    shelves: Shelves,
    may_stop: Callable[[], None],
) -> None:
    owners: dict[torch.Tensor, nn.Module] = {
        tensor: module for module in model.modules() for tensor in module.parameters(recurse=False)
    }
    # A move that was interrupted may have left a tensor's gradient or state behind.
    arrived = [(tensor, target) for tensor, target in targets.items() if tensor.device == target]
    for tensor, device in (*arrived, *_itinerary({each: to for each, to in targets.items() if each.device != to})):
        may_stop()
        if tensor in shelves.chosen:
            shelves.put(tensor)
        _move(tensor, device, states.get(tensor, []))
        integrations.move_companions(owners.get(tensor, model), tensor, device)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _move(tensor: torch.Tensor, device: torch.device, states: Sequence[tuple[dict[str, Any], bool]]) -> None:
    if not tensor.is_leaf:
        tensor.detach_()
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.to(device)
    if tensor.grad is not None:
        tensor.grad = tensor.grad.to(device)
    for state, counts_on_device in states:
        align_state(tensor, state, counts_on_device)
