"""Finds the optimizers of a model's parameters, and keeps their state on the parameters' devices."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxsplit._compat import torch_private as private
from fxsplit.devices import States
from fxsplit.errors import FxsplitError
from fxsplit.residency.grad_scaler import patch_grad_scaler
from fxsplit.runtime.optimizer_steps import Moment, at_every_step
from fxsplit.runtime.transfers import transfer
from fxsplit.trees import tensors_in

#: How deep inside a parameter's state a tensor is looked for.
_MAX_DEPTH = 8
#: The ids of each placed model's parameters. A weak reference to a tensor would keep torch from swapping it.
_PLACED: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def live_optimizers() -> list[Optimizer]:
    """Every optimizer of the process. Parameters do not know theirs, so this searches the whole heap."""
    found = gc.get_referrers(*_subclasses(Optimizer))
    return [each for each in found if issubclass(type(each), Optimizer) and "param_groups" in vars(each)]


def optimizer_states(tensors: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> States:
    wanted = set(tensors)
    states: dict[Tensor, list[tuple[dict[str, Any], bool]]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for tensor in wanted.intersection(group["params"], optimizer.state):
                states.setdefault(tensor, []).append((optimizer.state[tensor], _counts_on_device(group)))
    return states


def state_tensors(tensors: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> list[Tensor]:
    states = optimizer_states(tensors, optimizers).values()
    return [each for own in states for state, _ in own for each in tensors_in(dict(state))]


def align_state(parameter: Tensor, state: Any, counts_on_device: bool) -> Any:
    """``state`` with all its tensors on the parameter's device. Dicts, lists and objects change in place."""
    device, counts_on_host = parameter.device, parameter.is_cpu or not counts_on_device

    def aligned(value: Any, name: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            if value.device == device or isinstance(value, nn.Parameter):
                return value
            # Step counters stay on the host, where reading them is free. So does bitsandbytes' paged state.
            is_counter = counts_on_host and (name == "step" or value.dim() == 0 < parameter.dim())
            return value if value.is_cpu and (is_counter or hasattr(value, "is_paged")) else transfer(value, device)
        if depth == _MAX_DEPTH or callable(value) or isinstance(value, Optimizer):
            return value
        if isinstance(value, tuple):
            members = aligned(list(value), name, depth)
            is_same = all(new is old for new, old in zip(members, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(members)
        holder = value if isinstance(value, MutableMapping | list) else getattr(value, "__dict__", {})
        for key, member in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if (moved := aligned(member, key, depth + 1)) is not member:
                holder[key] = moved
        return value

    return aligned(state, None, 0)


def align_at_each_step(model: nn.Module) -> None:
    """Prepare optimizers and gradient scalers for a model on several devices.

    Trainers such as Lightning move an optimizer's whole state to one device when they resume, so each step undoes that.
    """
    at_every_step(Moment.START, _align_optimizer)
    patch_grad_scaler()
    _PLACED[model] = set(map(id, model.parameters()))


def _align_optimizer(optimizer: Optimizer) -> None:
    if torch.compiler.is_compiling():
        return
    state, placed = optimizer.state, set[int]().union(*_PLACED.values())
    for group in optimizer.param_groups:
        ours = [each for each in group["params"] if id(each) in placed]
        if any(each.is_cpu for each in ours):
            for setting in tensors_in([group.get("lr"), group.get("betas")]):
                _move_to_host(setting)
        for parameter in filter(state.__contains__, ours):
            state[parameter] = align_state(parameter, state[parameter], _counts_on_device(group))


def _move_to_host(setting: Tensor) -> None:
    """Parameters on any device can use a scalar on the host. It stays the same object, which its owner may update."""
    if setting.is_cpu:
        return
    if private.tensors_on_storage(setting) > 1:
        raise FxsplitError(
            f"The optimizer's lr or betas is a view of a tensor on {setting.device}, and some of its parameters are on "
            "the host. Use a number, a tensor of its own, or one on the CPU."
        )
    setting.data = setting.data.cpu()


def _counts_on_device(group: Mapping[str, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable"))


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
