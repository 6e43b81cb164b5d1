"""Brings an eager call's results to the caller's device, also from inside objects of the user's classes.

Such an object may be an argument, or state that the model keeps, so it is never copied: its tensors are replaced.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit.integrations import is_cache
from fxsplit.runtime.returned import results_to
from fxsplit.trees import flatten, reachable_tensors, replace_tensors


def with_results_on(
    home: torch.device | None,
    devices: Collection[torch.device],
    module: nn.Module,
    arguments: Any,
    call: Callable[[], Any],
) -> Any:
    """Make the ``call``, of ``module`` on ``arguments``. In objects, only tensors on the model's ``devices`` move."""
    given = reachable_tensors(_objects_in(arguments), is_cache)
    results = call()
    objects = _objects_in(results)
    away = [each for each in reachable_tensors(objects, is_cache) if each.device != home and each.device in devices]
    if not away:
        return results_to(home, results)
    staying = _held_elsewhere(objects, module, arguments, given)
    away = [each for each in away if each not in staying]
    results, arrived = results_to(home, (results, away))
    copies = dict(zip(away, arrived, strict=True))
    replace_tensors(lambda tensor: copies.get(tensor, tensor), objects, is_cache)
    return results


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
