"""Brings an eager call's results to the caller's device, also from inside objects of the user's classes.

Such an object may be an argument, or state that the model keeps, so it is never copied: its tensors are replaced.
A result that is the model's own state stays that, because the caller may write to it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.integrations import is_cache
from fxsplit.runtime.returned import as_copy_of, results_to
from fxsplit.trees import flatten, reachable_tensors, replace_tensors, tensors_in


class ResultMover:
    """Takes the results of one call, of ``module`` on ``arguments``, to ``home``. It is made before the call.

    Args:
        devices: The model's. Inside objects, only tensors on these move.
        holders: The modules in which the call may keep tensors.
    """

    def __init__(
        self,
        home: torch.device | None,
        devices: Collection[torch.device],
        holders: Collection[nn.Module],
        module: nn.Module,
        arguments: Any,
    ) -> None:
        self._home, self._devices, self._holders = home, devices, holders
        self._module, self._arguments = module, arguments
        self._given = reachable_tensors(_objects_in(arguments), is_cache)
        self._versions = {tensor: private.version(tensor) for _, _, tensor in _held_by(holders)}

    def bring(self, results: Any) -> Any:
        # A tensor that the call has stored as an attribute moves with the results. One that it has updated in place,
        # and a buffer that it has replaced, stay where they are.
        returned, attributes, state = set(tensors_in(results)), [], set()
        for holder, name, tensor in _held_by(self._holders):
            if tensor not in self._versions and (name in vars(holder) or tensor.requires_grad):
                if name in vars(holder) and (tensor in returned or self._is_stored_loss(tensor)):
                    attributes.append((holder, name, tensor))
            elif self._versions.get(tensor) != private.version(tensor):
                state |= {id(each) for each in returned if tensor is each or tensor is private.view_base(each)}
        objects = _objects_in(results)
        inside = reachable_tensors(objects, is_cache)
        away = [each for each in inside if each.device != self._home and each.device in self._devices]
        staying = _held_elsewhere(objects, self._module, self._arguments, self._given) if away else ()
        moving = [*(each for each in away if each not in staying), *(tensor for _, _, tensor in attributes)]
        originals = list(tensors_in((results, moving)))
        results, arrived = results_to(self._home, (results, moving), state)
        for original, copy in zip(originals, tensors_in((results, arrived)), strict=True):
            base = private.view_base(original)
            if copy is not original and (isinstance(base, nn.Parameter) or base in self._versions):
                as_copy_of(base, copy)
        if copies := dict(zip(moving, arrived, strict=True)):
            replace_tensors(lambda tensor: copies.get(tensor, tensor), objects, is_cache)
        for holder, name, tensor in attributes:
            vars(holder)[name] = copies[tensor]
        return results

    def _is_stored_loss(self, tensor: Tensor) -> bool:
        """Whether it is a scalar that the caller may add to a result, and whose gradient nobody watches."""
        is_watched = (tensor.requires_grad and tensor.is_leaf) or tensor.retains_grad or private.tensor_hooks(tensor)
        return type(tensor) is Tensor and not tensor.dim() and tensor.device in self._devices and not is_watched


def _held_by(modules: Collection[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in modules:
        members = (*vars(module).items(), *module.named_buffers(recurse=False))
        yield from ((module, name, each) for name, each in members if isinstance(each, Tensor))


def _objects_in(tree: Any) -> list[Any]:
    return [leaf for leaf in flatten(tree)[0] if not isinstance(leaf, Tensor)]


def _held_elsewhere(objects: Sequence[Any], module: nn.Module, arguments: Any, given: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that must not be replaced by copies: inputs, weights, and those that the model holds twice.

    An object that the call has made is nobody else's yet, so its tensors may be.
    """
    lasting: dict[int, Any] = {}

    def note(value: Any) -> bool:
        lasting[id(value)] = value
        return is_cache(value) or str(type(value).__module__).startswith("fxsplit.")

    references = Counter(reachable_tensors([vars(each) for each in module.modules()], note))
    reachable_tensors(_objects_in(arguments), note)
    shared = {tensor for tensor, count in references.items() if count > 1 or (tensor.is_leaf and tensor.requires_grad)}
    in_new_objects = reachable_tensors(objects, lambda value: id(value) in lasting or is_cache(value))
    return shared.union(given).difference(in_new_objects)
