"""Completes the KV cache that a graph call leaves. ``capture/kv_caches.py`` has the graph's side."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxsplit import integrations
from fxsplit._compat import torch_private as private
from fxsplit.capture.packing import Packing
from fxsplit.devices import CPU
from fxsplit.errors import FxsplitError
from fxsplit.runtime.draws import drawing_from, random_state
from fxsplit.trees import flatten

#: The tensors of a cache that was computed late, each with its table of hooks. The first hook is fxsplit's.
_Cached = list[tuple[weakref.ref[Tensor], dict[int, Any]]]


def write_back(leaves: Sequence[Any], originals: Sequence[Tensor]) -> Sequence[Any]:
    """Give the caller's tensors their final values, the last ``leaves``, and put them in those leaves' place."""
    replaced = {}
    for original, final in zip(reversed(originals), reversed(leaves), strict=False):
        is_plain, has_moved = type(final) is type(original) is Tensor, final.device != original.device
        if has_moved and original.is_cpu and not original.dim():
            continue  # A new cache's length, which the unsplit model too replaces by one on its device.
        if has_moved and is_plain and not final.requires_grad and private.tensors_on_storage(original) == 1:
            # The tensor follows its layer, or every step would send it there and back. Its views could not follow.
            with torch.inference_mode(original.is_inference()):
                original.data = final.clone()
        elif has_moved or not is_plain or final.data_ptr() != original.data_ptr():
            original.copy_(final)
        replaced[id(final)] = original
    return [replaced.get(id(leaf), leaf) for leaf in leaves] if replaced else leaves


class Repetition:
    """Runs a call again to get its cache, with the same random numbers, and checks that nothing else has changed.

    Args:
        operands: The call's inputs and weights.
    """

    def __init__(self, run: Callable[[], Sequence[Any]], operands: Sequence[Tensor]) -> None:
        self._run, self._operands, self._stamps = run, operands, _stamps(operands)
        accelerators = {device for _, device in self._stamps if device.type != "cpu"}
        self._random_states = {device: random_state(device) for device in (CPU, *accelerators)}

    def expect(self, results: Sequence[Any]) -> None:
        """Keep a few of the first run's values. They reveal writes that no version counts, as to ``.data``."""
        self._sample, self._gaps = _sample(results).clone(), [at for at, leaf in enumerate(results) if leaf is ...]
        self._cached: _Cached = []
        for node in (each.grad_fn for each in results if isinstance(each, Tensor) and each.grad_fn):
            node.register_prehook(functools.partial(_refuse_if_watched, self._cached))

    def __call__(self) -> Sequence[Any]:
        if _stamps(self._operands) == self._stamps:
            with private.without_any_mode(), torch.inference_mode(False), torch.enable_grad():
                with drawing_from(self._random_states):
                    leaves = self._run()
                first, second = self._sample.nan_to_num(0, 0, 0), _sample(leaves).nan_to_num(0, 0, 0)
                if (first - second).abs().max() <= max(2 * torch.finfo(first.dtype).eps, 1e-5) * first.abs().max():
                    return self._guarded(leaves)
        raise FxsplitError(
            "The KV cache of a training call is computed when it is first read, but the call's weights or inputs "
            "have changed since. Pass use_cache=True to the model, or read the cache before the optimizer's step."
        )

    def _guarded(self, leaves: Sequence[Any]) -> list[Any]:
        """The first run's loss does not go through the cache's tensors, so nobody may look at their gradients."""
        trained = (leaves[at] for at in self._gaps if isinstance(leaves[at], Tensor) and leaves[at].requires_grad)
        views = {id(tensor): tensor.view_as(tensor) for tensor in trained}
        for view in views.values():
            view.register_hook(functools.partial(_refuse_if_watched, self._cached))
            self._cached.append((weakref.ref(view), private.hook_table(view)))
        return [views.get(id(leaf), leaf) for leaf in leaves]


def _refuse_if_watched(cached: _Cached, _gradient: Any) -> None:
    requested = set(private.requested_nodes()) if cached else set()
    for weak, hooks in cached:
        if len(hooks) > 1 or ((tensor := weak()) is not None and (tensor.retains_grad or tensor.grad_fn in requested)):
            raise FxsplitError(
                "The KV cache of a training call is computed when it is first read, so its tensors would miss the "
                "gradient of that call's results. Pass use_cache=True to the model to get their gradients."
            )


def _stamps(tensors: Sequence[Tensor]) -> list[tuple[int, torch.device]]:
    return [(private.version(tensor), tensor.device) for tensor in tensors]


def _sample(leaves: Sequence[Any]) -> Tensor:
    """The last values of the first result that has a gradient. Every layer has had a part in them."""
    results = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.numel()]
    result = min(results, key=lambda each: not each.dim(), default=torch.zeros(())).detach()
    return result[(-1,) * (result.dim() - 1)][-256:] if result.dim() else result


def with_lazy_cache(packing: Packing, leaves: Sequence[Any], compute: Callable[[], Sequence[Any]]) -> Any:
    """The result for ``leaves``, which have ``...`` for the cache's tensors. Reading one calls ``compute``."""
    result, caches = packing.build_with_caches(leaves)
    contents = (flatten(vars(cache))[0] for cache in caches)
    lazy = {at: weakref.ref(caches[at]) for at, held in enumerate(contents) if any(leaf is ... for leaf in held)}

    def fill() -> None:
        complete = compute()
        alive = {at: cache for at, weak in lazy.items() if (cache := weak()) is not None}
        for at, cache in alive.items():
            object.__setattr__(cache, "__class__", packing.kinds[at])
        given = [alive.get(at, object.__new__(kind)) for at, kind in enumerate(packing.kinds)]
        dataclasses.replace(packing, stores=()).build(complete, given)

    for at in lazy:
        integrations.fill_on_use(caches[at], fill)
    return result
