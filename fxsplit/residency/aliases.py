"""Aliases: tensors outside a model that share a weight's memory, such as the values of a kept ``state_dict``.

An unsplit model's weights stay where ``.to(device)`` put them, so its aliases remain valid. Here weights move later
too, and their aliases move with them.
"""

from __future__ import annotations

import copy
import gc
import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.tracing import named_tensors
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.weights.origins import FileBacked
from fxsplit.weights.sharing import by_storage

#: The aliases that do not move with their weights, by id.
_LEFT_BEHIND: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class MovedAlias(Tensor):
    """An alias that has changed device with its weight, or a result computed from one.

    Its owner's other tensors, such as a moving average, are still on the old device. So ops accept operands anywhere.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def colocated(*args: Any, **kwargs: Any) -> Any:
            return Colocate(()).__torch_function__(func, types, args, kwargs)

        return super().__torch_function__(colocated, types, args, kwargs)

    # Saving, copying and formatting are those of a plain tensor.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __setattr__(self, name: str, value: Any) -> None:
        """``nn.Parameter(alias)`` would keep this class and only set a mark. Make it a plain parameter instead."""
        if name == private.PARAMETER_MARK:
            name, value = "__class__", nn.Parameter
        object.__setattr__(self, name, value)


def leave_host_aliases(model: nn.Module) -> None:
    """As under ``.to(accelerator)``, the aliases that host weights have now, such as a checkpoint, will not move."""
    on_host = [tensor for _, tensor in named_tensors(model) if tensor.is_cpu]
    _LEFT_BEHIND.update({id(alias): alias for alias in aliases_of(on_host)})


def aliases_of(tensors: Collection[Tensor]) -> list[Tensor]:
    """The other tensors on the storages of ``tensors``. All objects are searched only if a storage has other users."""
    shared = set()
    for storage, users in by_storage(tensors).items():
        for user in users:
            # A view keeps its base alive, which would look like an alias that somebody holds.
            if private.is_view(user) and not user.requires_grad:
                private.swap_contents(user, user.data, type(user))
        if private.tensors_on_storage(users[0]) > len(users):
            shared.add(storage)
    if not shared:
        return []
    known, kinds = {*map(id, tensors), *_LEFT_BEHIND}, set(map(id, (Tensor, nn.Parameter, FileBacked, MovedAlias)))
    found = by_storage(each for each in gc.get_objects() if id(type(each)) in kinds and id(each) not in known)
    return [alias for storage in shared for alias in found.get(storage, ())]


def mark_moved(alias: Tensor) -> None:
    if type(alias) in (Tensor, FileBacked):
        alias.__class__ = MovedAlias
