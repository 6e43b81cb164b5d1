"""Remembers the tensors that a model itself has sent to the CPU. Other results go to the device of the inputs."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from fxsplit.trees import tensors_in

#: The ids of the living tensors that stay on the CPU.
_KEPT: set[int] = set()


def keep_on_cpu(tensor: Tensor) -> Tensor:
    if id(tensor) not in _KEPT:
        _KEPT.add(id(tensor))
        weakref.finalize(tensor, _KEPT.discard, id(tensor))
    return tensor


def is_kept_on_cpu(tensor: Tensor) -> bool:
    return id(tensor) in _KEPT


def follow_to_cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, *, is_shared: bool) -> Any:
    """Note whether an eager op's ``result`` is on the CPU because the model wants it there, and return it.

    The CPU ``is_shared`` if it has inputs or layers beside an accelerator. Then ``x.device`` may be the CPU only
    because the model is split, so a move counts only if it says ``.cpu()`` or ``"cpu"``.
    """
    if not (_KEPT or "device" in kwargs or func is Tensor.to or func is Tensor.cpu):
        return result
    on_cpu = [each for each in tensors_in(result) if each.is_cpu] if isinstance(result, Tensor | tuple) else []
    if not on_cpu:
        return result
    positional = args if func is Tensor.to else ["cpu"] if func is Tensor.cpu else []
    named = [each for each in (kwargs.get("device"), *positional) if isinstance(each, str | torch.device)]
    if named:
        is_wanted = isinstance(named[0], str) or not is_shared
        if is_shared and args and result is args[0] and is_wanted != is_kept_on_cpu(result):
            # The unsplit model would have two tensors here, on different devices.
            on_cpu = [result := result.clone()]
    else:
        operands = tensors_in((args, kwargs))
        is_mixed = is_shared and any(each.dim() and not is_kept_on_cpu(each) for each in operands)
        is_wanted = any(map(is_kept_on_cpu, operands)) and not is_mixed
    for tensor in on_cpu if is_wanted else ():
        keep_on_cpu(tensor)
    return result
