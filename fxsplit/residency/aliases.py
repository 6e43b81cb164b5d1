"""Aliases: tensors outside a model that share a weight's memory, such as the values of a kept ``state_dict``.

An unsplit model's weights stay where ``.to(device)`` put them, so its aliases remain valid. Here weights move later
too, and their aliases move with them.
"""

from __future__ import annotations

import copy
import gc
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.capture.tracing import named_tensors
from fxsplit.integrations.quantized import inner_tensors, is_wrapper
from fxsplit.runtime.eager.copies import storage_of
from fxsplit.runtime.eager.operands import Colocate
from fxsplit.weights.origins import FileBacked
from fxsplit.weights.sharing import by_storage, overlapping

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
    on_host = dict.fromkeys(tensor for _, tensor in named_tensors(model) if tensor.is_cpu)
    aliases = [*_plain_aliases(on_host), *(each for group in _wrapper_groups(on_host) for each in group[1:])]
    _LEFT_BEHIND.update({id(alias): alias for alias in aliases})


def with_aliases_to_leave(tensors: Collection[Tensor]) -> list[Tensor]:
    """Those of ``tensors`` that still share memory with an alias that is to stay behind."""
    left = by_storage(_LEFT_BEHIND.values()).keys() if _LEFT_BEHIND else ()
    return [user for storage, users in by_storage(tensors).items() if storage in left for user in users]


def moving_together(tensors: Collection[Tensor]) -> dict[Tensor, Sequence[Tensor]]:
    """For each tensor that shares memory, all that must move with it. Aliases come last in each group."""
    wrappers = {each: group for group in _wrapper_groups(tensors) if len(group) > 1 for each in group}
    return overlapping([*tensors, *_plain_aliases(tensors)]) | wrappers


def _wrapper_groups(tensors: Collection[Tensor]) -> list[list[Tensor]]:
    """Each wrapper subclass among ``tensors``, followed by the other wrappers of the same values."""

    def identity(wrapper: Tensor) -> tuple[Any, ...]:
        return type(wrapper), wrapper.shape, wrapper.stride(), *map(storage_of, inner_tensors(wrapper))

    groups = {identity(each): [each] for each in tensors if is_wrapper(each) and hasattr(each, "__tensor_flatten__")}
    for other in _others_of_kinds({kind for kind, *_ in groups}, tensors) if groups else ():
        groups.get(identity(other), []).append(other)
    return list(groups.values())


def _plain_aliases(tensors: Collection[Tensor]) -> list[Tensor]:
    """The other tensors on the storages of ``tensors``. All objects are searched only if a storage has other users."""
    shared = set()
    for storage, users in by_storage(tensors).items():
        for user in users:
            # A view keeps its base alive, which would look like an alias that somebody holds.
            if private.is_view(user) and not user.requires_grad:
                private.swap_contents(user, user.data, type(user))
        if private.tensors_on_storage(users[0]) > len(users):
            shared.add(storage)
    found = by_storage(_others_of_kinds((Tensor, nn.Parameter, FileBacked, MovedAlias), tensors)) if shared else {}
    return [alias for storage in shared for alias in found.get(storage, ())]


def _others_of_kinds(kinds: Collection[type], tensors: Collection[Tensor]) -> list[Tensor]:
    known, wanted = {*map(id, tensors), *_LEFT_BEHIND}, set(map(id, kinds))
    return [each for each in gc.get_objects() if id(type(each)) in wanted and id(each) not in known]


def mark_moved(alias: Tensor) -> None:
    if type(alias) in (Tensor, FileBacked):
        alias.__class__ = MovedAlias
