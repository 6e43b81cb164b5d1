"""Makes ``.cpu()`` copy a weight that is on the host, as it would if the model were on one accelerator.

Programs take snapshots that way, as in ``{k: v.cpu() for k, v in model.state_dict().items()}``. But a compiled model's
weight is on the host until the first call, and for good if it is streamed or its stage is on the CPU. torch would then
return the weight's own memory, and the snapshot would follow training.

``detach``, ``data`` and views give plain tensors that know nothing of their weight. So, while there are such models,
``Tensor`` itself gets methods that recognise the memory.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxsplit.capture.tracing import is_tracing, named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.integrations.quantized import inner_tensors, map_inner_tensors
from fxsplit.residency.ledger import Account
from fxsplit.residency.optimizer_state import state_tensors
from fxsplit.runtime.eager.autograd_patches import RUNNING
from fxsplit.runtime.optimizer_steps import Moment, at_every_step
from fxsplit.weights.sharing import by_storage

_ACCOUNTS: weakref.WeakSet[Account] = weakref.WeakSet()
_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()
#: Whether each storage that has been seen belongs to one of those models.
_IS_MODELS: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def protect_snapshots(account: Account, is_needed: bool = True) -> None:
    """Start or stop copying for one model. ``Tensor`` is as it was when no model needs that."""
    if is_needed and torch.accelerator.current_accelerator() is not None:
        _ACCOUNTS.add(account)
        at_every_step(Moment.START, _OPTIMIZERS.add)
    else:
        _ACCOUNTS.discard(account)
    _IS_MODELS.clear()
    for name in ("cpu", "to", "numpy"):
        if _ACCOUNTS and name not in vars(Tensor):
            setattr(Tensor, name, _CopyingMethod(getattr(Tensor, name)))
        elif not _ACCOUNTS and isinstance(vars(Tensor).get(name), _CopyingMethod):
            delattr(Tensor, name)


class _CopyingMethod:
    """A descriptor, so that ``Tensor.to`` remains the object that tensor subclasses and function modes compare with."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        # A call of the model makes its own copies.
        is_in_a_call = torch.compiler.is_compiling() or is_tracing() or RUNNING.call
        if tensor is not None and not is_in_a_call and tensor.is_cpu and not _is_plumbing(sys._getframe(1)):
            return functools.partial(self._call, tensor)
        return self._native.__get__(tensor, kind)

    def _call(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        devices = [str(each) for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)]
        if (self._native.__name__ == "cpu" or "cpu" in devices or kwargs.get("force")) and _belongs_to_a_model(tensor):
            tensor = map_inner_tensors(Tensor.clone, tensor)
        return self._native(tensor, *args, **kwargs)


def _is_plumbing(caller: FrameType) -> bool:
    """torch, fxsplit and the ops of tensor subclasses move weights for other reasons than to take snapshots."""
    module = str(caller.f_globals.get("__name__"))
    return module.startswith(("torch.", "fxsplit.")) or caller.f_code.co_name == "__torch_dispatch__"


def _belongs_to_a_model(tensor: Tensor) -> bool:
    storages = _storages([tensor])
    # Weights and gradients may get new memory at any time. Token ids and masks are too frequent to search for.
    if not _IS_MODELS or (tensor.is_floating_point() and not all(each in _IS_MODELS for each in storages)):
        _IS_MODELS.update(dict.fromkeys(storages, False))
        for account in list(_ACCOUNTS):
            _IS_MODELS.update(dict.fromkeys(_storages(_meant_for_an_accelerator(account)), True))
    return any(map(_IS_MODELS.get, storages))


def _meant_for_an_accelerator(account: Account) -> list[Tensor]:
    """The model's tensors, their gradients and their optimizer state, unless all its devices are CPUs."""
    with contextlib.suppress(FxsplitError):  # A decorated class may name devices that this machine lacks.
        if any(device.location.type != "cpu" for device in account.options.devices):
            tensors = [tensor for _, tensor in named_tensors(account.model)]
            gradients = [each.grad for each in tensors if each.is_leaf and each.grad is not None]
            return [*tensors, *gradients, *state_tensors(tensors, list(_OPTIMIZERS))]
    return []


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    on_host = (inner for tensor in tensors if tensor.is_cpu for inner in inner_tensors(tensor))
    return [users[0].untyped_storage() for users in by_storage(on_host).values()]
