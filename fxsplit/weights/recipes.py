"""What a loader does to a checkpoint's tensors, as steps that can be repeated for one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsplit._compat.torch_private import pytree


@dataclass(frozen=True)
class View:
    """A tensor, as a part of the storage with the number ``storage``."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, storages: dict[int, Tensor]) -> Tensor:
        whole = storages[self.storage]
        flat = whole.as_strided((whole.numel(),), (1,)).view(self.dtype)
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)


@dataclass(frozen=True)
class RecipeStep:
    """An op with ``View``s for operands, and its results. Without ``op``, it reads the key that ``args`` holds."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]


@dataclass(frozen=True)
class Recipe:
    """How one of a model's tensors is made from a checkpoint's."""

    steps: tuple[RecipeStep, ...]
    result: View

    @property
    def keys(self) -> list[str]:
        return [step.args[0] for step in self.steps if step.op is None]

    @property
    def key(self) -> str | None:
        """The checkpoint's key, if the tensor is a copy or a cast of that. None if it is fused, cut or computed."""
        return self.keys[0] if self.keys and [step.results for step in self.steps] == [(self.result,)] else None

    def make(self, read: Callable[[str], Tensor]) -> Tensor:
        """The values, on the CPU. They may be a view of what ``read`` returned."""
        if self.key is not None:
            return read(self.key)
        storages: dict[int, Tensor] = {}
        for step in self.steps:
            args, kwargs = on_cpu(pytree.tree_map_only(View, lambda view: view.of(storages), (step.args, step.kwargs)))
            results = pytree.tree_leaves((step.op or read)(*args, **kwargs))
            for view, result in zip(step.results, results, strict=True):
                if view is not None and view.storage not in storages:
                    if result.stride() != view.stride:
                        result = result.new_empty_strided(view.shape, view.stride).copy_(result)
                    storages[view.storage] = result
        return self.result.of(storages)


def on_cpu(tree: Any) -> Any:
    return pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), tree)
