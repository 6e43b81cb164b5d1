"""Brings an eager call's results to the caller's device, also from inside objects of the user's classes.

Such an object may be an argument, or state that the model keeps, so it is never copied: its tensors are replaced.
A result that is the model's own state stays that, because the caller may write to it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.integrations import is_cache
from fxsplit.runtime.returned import results_to
from fxsplit.trees import flatten, reachable_tensors, replace_tensors, tensors_in


def with_results_on(
    home: torch.device | None,
    devices: Collection[torch.device],
    holders: Collection[nn.Module],
    module: nn.Module,
    arguments: Any,
    call: Callable[[], Any],
) -> Any:
    """Make the ``call``, of ``module`` on ``arguments``. In objects, only tensors on the model's ``devices`` move."""
    given = reachable_tensors(_objects_in(arguments), is_cache)
    versions = {tensor: private.version(tensor) for _, _, tensor in _held_by(holders)}
    results = call()
    # A new attribute can be replaced by the caller's copy. A buffer, or what was written in place, cannot move.
    returned, attributes, state = set(tensors_in(results)), [], set()
    for holder, name, tensor in _held_by(holders):
        if tensor not in versions and (name in vars(holder) or tensor.requires_grad):
            attributes += [(holder, name, tensor)] if tensor in returned and name in vars(holder) else []
        elif versions.get(tensor) != private.version(tensor):
            state |= {id(each) for each in returned if tensor is each or tensor is private.view_base(each)}
    objects = _objects_in(results)
    away = [each for each in reachable_tensors(objects, is_cache) if each.device != home and each.device in devices]
    staying = _held_elsewhere(objects, module, arguments, given) if away else ()
    moving = [*(each for each in away if each not in staying), *(tensor for _, _, tensor in attributes)]
    results, arrived = results_to(home, (results, moving), state)
    if copies := dict(zip(moving, arrived, strict=True)):
        replace_tensors(lambda tensor: copies.get(tensor, tensor), objects, is_cache)
    for holder, name, tensor in attributes:
        vars(holder)[name] = copies[tensor]
    return results


def _held_by(modules: Collection[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in modules:
        members = (*vars(module).items(), *module.named_buffers(recurse=False))
        yield from ((module, name, each) for name, each in members if isinstance(each, Tensor))


def _objects_in(tree: Any) -> list[Any]:
    return [leaf for leaf in flatten(tree)[0] if not isinstance(leaf, Tensor)]


def _held_elsewhere(objects: Sequence[Any], module: nn.Module, arguments: Any, given: Sequence[Tensor]) -> set[Tensor]:
    """Tensors whose replacement would be noticed: inputs, weights and shared state, in objects that others hold."""
    lasting: dict[int, Any] = {}

    def note(value: Any) -> bool:
        lasting[id(value)] = value
        return is_cache(value) or str(type(value).__module__).startswith("fxsplit.")

    references = Counter(reachable_tensors([vars(each) for each in module.modules()], note))
    reachable_tensors(_objects_in(arguments), note)
    shared = {tensor for tensor, count in references.items() if count > 1 or (tensor.is_leaf and tensor.requires_grad)}
    in_new_objects = reachable_tensors(objects, lambda value: id(value) in lasting or is_cache(value))
    return shared.union(given).difference(in_new_objects)
