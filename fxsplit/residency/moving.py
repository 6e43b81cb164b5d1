"""Puts a model's tensors on their devices. ``Parameter`` objects stay the same, so ties and optimizers hold."""

from __future__ import annotations

import functools
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import nn
from torch.optim import Optimizer

from cost_models.memory import Memory
from fxsplit._compat import torch_private as private
from fxsplit.backends.local import present
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU, Device, States, backend_at
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.integrations import quantized
from fxsplit.integrations.model_device import announce_devices
from fxsplit.interrupts import signals_deferred, with_cleanup
from fxsplit.options import Options
from fxsplit.passes.sites import layers_of
from fxsplit.plans import Plan
from fxsplit.plans.paths import nearest
from fxsplit.progress import phase, tracked
from fxsplit.residency.accumulator_hooks import accumulator_hooks_kept
from fxsplit.residency.aliases import mark_moved, moving_together, with_aliases_to_leave
from fxsplit.residency.optimizer_state import align_state, live_optimizers, optimizer_states, state_tensors
from fxsplit.runtime.streaming.shelves import Shelf, Shelves
from fxsplit.trees import reachable_tensors
from fxsplit.weights.origins import check_file_of, is_in_file, mark_file_backed
from fxsplit.weights.sharing import overlapping, rebind

#: A device for each parameter and buffer, by path.
Homes = Mapping[str, Device]
#: For each tensor that overlaps others in memory, all that must move with it. The model's own come first.
Groups = Mapping[torch.Tensor, Sequence[torch.Tensor]]
_NO_SHELVES = Shelves()


def planned_homes(model: nn.Module, plan: Plan, devices: Sequence[Device]) -> Homes:
    """The plan's devices. A tensor that was added since, such as an adapter, goes with the nearest planned one."""
    by_name = {planned.name: device for planned, device in zip(plan.solution.problem.devices, devices, strict=True)}
    return {
        name: by_name[plan.weights[nearest(name, plan.weights)].device] if plan.weights else devices[0]
        for name, _ in named_tensors(model)
    }


def provisional_homes(model: nn.Module, options: Options, room_bytes: Sequence[int] | None = None) -> Homes:
    """Devices to use without a plan: whole layers in order, in proportion to ``room_bytes`` or to free memory."""
    owner = layers_of(model, options.keep_together)
    sizes = dict.fromkeys((path for path, _ in model.named_modules()), 0)
    for name, tensor in named_tensors(model):
        sizes[owner[name]] += quantized.stored_bytes(tensor)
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
    """Put each tensor on the device that is to use it or, if ``shelves`` lists it as streamed, on the host.

    Gradients, optimizer state and aliases follow. After an error or Ctrl-C, all are on the devices where they were.
    """
    # What functional_call puts in a parameter's place belongs to its caller.
    lent = {tensor for tensor in model.parameters() if not isinstance(tensor, nn.Parameter)}
    names = {tensor: name for name, tensor in named_tensors(model) if tensor not in lent}
    used_on = {tensor: targets[name] for tensor, name in names.items()}
    for tensor in names:
        check_file_of(tensor)
    homes = {tensor: CPU if tensor in shelves.chosen else device for tensor, device in used_on.items()}
    homes |= {tensor: homes[group[0]] for tensor, group in overlapping(names).items()}
    gradients = {gradient: tensor for tensor in names if (gradient := _plain_gradient(tensor)) is not None}
    groups = moving_together([*names, *gradients])
    _check_groups(
        groups,
        homes | {gradient: homes[tensor] for gradient, tensor in gradients.items()},
        names | {gradient: f"{names[tensor]}.grad" for gradient, tensor in gradients.items()},
    )
    mover = _Mover(model, groups, shelves)
    with torch.inference_mode(False), torch.no_grad():
        for tensor, device in used_on.items():
            quantized.quantize_pending(tensor, device if backend_at(device).runs_python else CPU)
        # Weights that return to their files make room for those that arrive.
        mover.shelve([each for each, shelf in shelves.chosen.items() if shelf is Shelf.FILE and each.is_cpu])
        mover.move_or_undo({each: home for each, home in homes.items() if each.device != home})
        mover.shelve([each for each in names if each in shelves.chosen or is_in_file(each)])
    if any(device.type != "cpu" for device in used_on.values()):
        # Even a weight that stays on the host parts from its earlier aliases, as under ``.to(accelerator)``.
        for tensor in with_aliases_to_leave([each for each in names if each.is_cpu and not is_in_file(each)]):
            rebind(groups.get(tensor, [tensor]), torch.clone)
    for tensor, device in used_on.items():
        if quantized.has_4_bits(tensor) and tensor.is_cpu:
            quantized.move_companions(model, tensor, device)
    announce_devices(model, {weight: used_on[weight] for weight in names if weight in shelves.chosen})


def _plain_gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's gradient, if it can get other memory and stay the same object."""
    gradient = tensor.grad if tensor.is_leaf else None
    return gradient if type(gradient) is torch.Tensor and not gradient.requires_grad else None


def _check_groups(
    groups: Groups, homes: Mapping[torch.Tensor, torch.device], names: Mapping[torch.Tensor, str]
) -> None:
    """Refuse a move that would separate tensors that share memory."""
    for tensor, (first, *_) in groups.items():
        if tensor in homes and homes[tensor] != homes[first]:
            raise FxsplitError(
                f"{names[first]} and {names[tensor]} must go to different devices, but both are views of one tensor "
                "outside the model, such as the vector of vector_to_parameters. Delete that tensor, or give each "
                "of them its own memory with t.data = t.data.clone()."
            )
        if not backend_at(homes[first]).runs_python and first.device != homes[first]:
            raise FxsplitError(
                f"{names[first]} must go to another machine, but shares its memory with another tensor, such as one "
                "of a kept state_dict. Delete or clone that tensor, or pin the layer to a device of this machine."
            )


@dataclass(frozen=True)
class _Mover:
    model: nn.Module
    groups: Groups
    shelves: Shelves

    def shelve(self, weights: Sequence[torch.Tensor]) -> None:
        """Put weights that are on the host into the kind of memory that ``shelves`` has for them."""

        def put() -> None:
            with signals_deferred() as deliver:
                for weight in tracked("preparing streamed weights", {each: each.numel() for each in weights}):
                    deliver()
                    self._move_values(weight, CPU)

        with_cleanup(put, lambda: mark_file_backed(self.model))

    def move_or_undo(self, moving: Mapping[torch.Tensor, torch.device]) -> None:
        if not moving:
            return
        _check_room(moving)
        states = optimizer_states([*moving, *self.groups], live_optimizers())
        backend_at(*moving.values(), *(tensor.device for tensor in moving)).relocate(self.model, moving, states)
        # The first tensor of a group takes the others along.
        local = {each: to for each, to in moving.items() if each.device != to and self._group(each)[0] is each}
        origins = {tensor: tensor.device for tensor in local}
        with phase("moving weights", len(local)) as advance, signals_deferred() as deliver:
            try:
                self._move_all(local, states, lambda: (deliver(), advance(1)))
            except BaseException as error:
                replace(self, shelves=_NO_SHELVES)._move_all(origins, states, lambda: None)
                if isinstance(error, torch.OutOfMemoryError):
                    message = f"Moving the weights ran out of memory. They are where they were. {error}"
                    raise DoesNotFitError(message) from None
                raise

    def _move_all(
        self, targets: Mapping[torch.Tensor, torch.device], states: States, before_each: Callable[[], object]
    ) -> None:
        owners: dict[torch.Tensor, nn.Module] = {
            tensor: module for module in self.model.modules() for tensor in module.parameters(recurse=False)
        }
        buffers = set(self.model.buffers())
        # The model's own calls take operands from any device, and an alias's class would pass on to their results.
        held = buffers.union(owners, reachable_tensors([vars(module) for module in self.model.modules()], _is_object))
        # A move that was interrupted may have left a tensor's gradient or state behind.
        arrived = [(tensor, target) for tensor, target in targets.items() if tensor.device == target]
        for first, device in (*arrived, *_itinerary({each: to for each, to in targets.items() if each.device != to})):
            before_each()
            with accumulator_hooks_kept(self._group(first)):
                self._move_values(first, device)
            for tensor in self._group(first):
                if tensor not in held:
                    mark_moved(tensor)
                elif tensor in buffers and not tensor.is_leaf:
                    tensor.detach_()
                self._move_gradient(tensor, device)
                for state, counts_on_device in states.get(tensor, ()):
                    align_state(tensor, state, counts_on_device)
                quantized.move_companions(owners.get(tensor, self.model), tensor, device)
        for module in dict.fromkeys(map(owners.get, targets)):
            # Flattening copies the weights to a new buffer, which would separate them from what shares their memory.
            if isinstance(module, nn.RNNBase) and self.groups.keys().isdisjoint(module.parameters()):
                module.flatten_parameters()

    def _move_values(self, weight: torch.Tensor, device: torch.device) -> None:
        is_shelved = device == CPU and (weight in self.shelves.chosen or is_in_file(weight))
        shelved = functools.partial(self.shelves.shelved, weight)
        if not quantized.is_wrapper(weight):
            return rebind(self._group(weight), shelved if is_shelved else lambda values: values.to(device))
        _become(weight, weight.to(device) if weight.device != device else weight)
        for inner in quantized.inner_tensors(weight) if is_shelved else ():
            rebind([inner], shelved)
        for alias in self._group(weight)[1:]:
            _become(alias, weight.detach())

    def _move_gradient(self, tensor: torch.Tensor, device: torch.device) -> None:
        if (gradient := _plain_gradient(tensor)) is not None:
            rebind(self._group(gradient), lambda values: values.to(device))
        elif tensor.is_leaf and tensor.grad is not None:
            tensor.grad = tensor.grad.to(device)

    def _group(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.groups.get(tensor, [tensor])


def _is_object(value: object) -> bool:
    return not isinstance(value, dict | list | tuple)


def _become(wrapper: torch.Tensor, other: torch.Tensor) -> None:
    """Assigning ``.data`` would leave the inner tensors of a wrapper subclass behind."""
    if other is not wrapper:
        vars(wrapper).update(vars(other))
        private.swap_contents(wrapper, other.requires_grad_(wrapper.requires_grad), type(other))


def held_memory(model: nn.Module, optimizers: Sequence[Optimizer]) -> defaultdict[torch.device, Memory]:
    """What the model's tensors, their gradients and their optimizer state hold on each device."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    gradients = [tensor.grad for tensor in model.parameters() if tensor.is_leaf and tensor.grad is not None]
    optimizer = state_tensors(tensors, optimizers)
    held = defaultdict[torch.device, Memory](Memory)
    in_memory = [tensor for tensor in tensors if not is_in_file(tensor)]
    for kind, group in (("weights", in_memory), ("gradients", gradients), ("optimizer", optimizer)):
        for device, size_bytes in _bytes_by_device((each, each.device) for each in group).items():
            held[device] += Memory(**{kind: size_bytes})
    return held


def _bytes_by_device(placed: Iterable[tuple[torch.Tensor, torch.device]]) -> Counter[torch.device]:
    sizes = Counter[torch.device]()
    for tensor, device in placed:
        sizes[device] += quantized.stored_bytes(tensor)
    return sizes


def _check_room(moving: Mapping[torch.Tensor, torch.device]) -> None:
    arriving = _bytes_by_device(moving.items()) - _bytes_by_device((each, each.device) for each in moving)
    for device, needed_bytes in arriving.items():
        if device.type == "cpu" or needed_bytes <= present(device).free_bytes():
            continue
        # Weights that have been replaced may be waiting for the collector, in the cycles of their graphs.
        gc.collect()
        if needed_bytes > (free_bytes := present(device).free_bytes()):
            raise DoesNotFitError(
                f"{device} would run out of memory. The weights that it gets need {needed_bytes / 2**20:.1f} MiB, and "
                f"it has {free_bytes / 2**20:.1f} MiB free. Add a device, or use a smaller dtype.",
                needed_bytes,
                free_bytes,
            )


def _itinerary(moving: Mapping[torch.Tensor, torch.device]) -> Iterator[tuple[torch.Tensor, torch.device]]:
    """An order of moves in which no device ever holds more than it does at the start or at the end.

    The host may be too small to hold all the tensors in between. One waits there only when two full devices must swap.
    """
    sizes = {tensor: quantized.stored_bytes(tensor) for tensor in moving}
    room = _bytes_by_device(moving.items()) - _bytes_by_device((each, each.device) for each in moving)
    waiting = dict(moving)
    while waiting:
        ready = (each for each, target in waiting.items() if target == CPU or room[target] >= sizes[each])
        if (next_tensor := next(ready, None)) is not None:
            device = waiting.pop(next_tensor)
        else:
            next_tensor, device = next(each for each in waiting if not each.is_cpu), CPU
        room[next_tensor.device] += sizes[next_tensor]
        room[device] -= sizes[next_tensor]
        yield next_tensor, device
