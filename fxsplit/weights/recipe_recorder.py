"""Records a recipe for each meta tensor while a loader runs.

Each op on meta tensors becomes a step, and each storage remembers the steps that its values depend on. Keeping that for
storages, not tensors, means that views need no entry, and that a write through one is seen by all the others.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import pytree
from fxsplit.errors import FxsplitError
from fxsplit.weights.checkpoints import Checkpoint
from fxsplit.weights.recipes import Recipe, RecipeStep, View, on_cpu

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
_COPIES = {aten.copy_, aten.clone, aten._to_copy}


@dataclass
class _Storage:
    """What is known about the memory of a meta tensor.

    Attributes:
        steps: The indices of the steps that give it its present values.
        unwritten_bytes: How much of it holds no values yet.
        copy: A view of it that equals a checkpoint's tensor, and the index of the step that read that one.
    """

    number: int
    steps: set[int] = field(default_factory=set)
    unwritten_bytes: int = 0
    copy: tuple[View, int] | None = None


class RecipeRecorder(private.TorchDispatchMode):
    """Notes how each meta tensor gets its values. An op that needs the values themselves has them read."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[RecipeStep] = []
        self._read_from: dict[int, Checkpoint] = {}
        self._storages: dict[torch.UntypedStorage, _Storage] = {}

    def stand_in(self, checkpoint: Checkpoint, key: str) -> Tensor:
        """A meta tensor for one of the checkpoint's."""
        entry = checkpoint.tensors[key]
        with private.without_any_mode():
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
        index = len(self._steps)
        self._storages[tensor.untyped_storage()] = storage = _Storage(len(self._storages), {index})
        storage.copy, self._read_from[index] = (self._view(tensor), index), checkpoint
        self._steps.append(RecipeStep(None, (key,), {}, (self._view(tensor),)))
        return tensor

    def has_values(self, tensor: Tensor) -> bool:
        return self._storage(tensor).unwritten_bytes <= 0

    def revision(self, tensor: Tensor) -> int:
        """A number that changes whenever a meta tensor is written to."""
        return max(self._storage(tensor).steps, default=-1)

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether a checkpoint has a part in the tensor's values."""
        return any(index in self._read_from for index in self._storage(tensor).steps)

    def recipe(self, tensor: Tensor) -> tuple[Checkpoint | None, Recipe]:
        """How to make the present values of a meta tensor, and the checkpoint that they need."""
        storage, view = self._storage(tensor), self._view(tensor)
        if storage.copy is not None and storage.copy[0] == view:
            read = self._steps[storage.copy[1]]
            return self._read_from[storage.copy[1]], Recipe((read,), read.results[0] or view)
        checkpoints = {self._read_from[at].source: self._read_from[at] for at in storage.steps if at in self._read_from}
        if len(checkpoints) > 1:
            raise FxsplitError(f"The model makes one tensor from {' and '.join(checkpoints)}. Give it one checkpoint.")
        steps = tuple(self._steps[index] for index in sorted(storage.steps))
        return next(iter(checkpoints.values()), None), Recipe(steps, view)

    def values(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        checkpoint, recipe = self.recipe(tensor)
        with private.without_any_mode():
            return (checkpoint or Checkpoint("", {})).make(recipe).to(tensor.dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _tensors((args, kwargs))
        written = private.written_by(op, args, kwargs)
        try:
            if any(each.is_meta for each in operands) and not all(each.is_meta for each in written):
                raise NotImplementedError("A tensor that has memory is to get its values from one that has none.")
            result = op(*args, **kwargs)
        except RuntimeError:
            if any(each.is_meta for each in written) or not all(map(self.has_values, operands)):
                raise
            real_args, real_kwargs = on_cpu(pytree.tree_map_only(Tensor, self.values, (args, kwargs)))
            result = op(*real_args, **real_kwargs)
        if torch.Tag.inplace_view not in op.tags:
            self._record(op, args, kwargs, result, written)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        operands, kind = _tensors((args, kwargs)), op.overloadpacket
        known = {each.untyped_storage() for each in operands}
        made = [each for each in _tensors(result) if each.untyped_storage() not in known]
        read = [each for each in operands if not any(each is other for other in written)]
        is_factory = kind.__name__.endswith("_like") or kind.__name__.startswith("new_")
        is_defined = kind not in _ALLOCATIONS and (is_factory or all(map(self.has_values, read)))
        for tensor in made:
            self._storage(tensor).unwritten_bytes = 0 if is_defined else tensor.nbytes
        if is_defined and (kind in _OVERWRITES or torch.Tag.nondeterministic_seeded in op.tags or "out" in kwargs):
            for tensor in written:
                self._storage(tensor).unwritten_bytes -= tensor.nbytes
        if not (changed := [each for each in (*made, *written) if each.is_meta]):
            return
        if kind in _ALLOCATIONS:
            # Its operand gives only a shape, and need not be read for that.
            op, args, kwargs = (
                aten.empty_strided.default,
                (list(result.shape), result.stride()),
                {"dtype": result.dtype},
            )
            operands = []
        steps = {len(self._steps)}.union(*(self._storage(each).steps for each in operands if each.is_meta))
        copy = self._copy(read[0], changed[0]) if kind in _COPIES else None
        for tensor in changed:
            self._storage(tensor).steps, self._storage(tensor).copy = steps, copy
        args, kwargs = pytree.tree_map_only(Tensor, self._operand, (args, kwargs))
        results = (self._view(each) if torch.is_tensor(each) else None for each in pytree.tree_leaves(result))
        self._steps.append(RecipeStep(op, args, kwargs, tuple(results)))

    def _copy(self, source: Tensor, target: Tensor) -> tuple[View, int] | None:
        """``_Storage.copy`` for a ``target`` that was copied from ``source``. A second cast could round twice."""
        copy = self._storage(source).copy
        if copy is None or copy[0] != self._view(source) or source.shape != target.shape:
            return None
        stored = self._steps[copy[1]].results[0]
        return (self._view(target), copy[1]) if stored and source.dtype in (stored.dtype, target.dtype) else None

    def _operand(self, tensor: Tensor) -> View | Tensor:
        return self._view(tensor) if tensor.is_meta else tensor.detach()

    def _storage(self, tensor: Tensor) -> _Storage:
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = _Storage(len(self._storages), unwritten_bytes=storage.nbytes() * tensor.is_meta)
        return self._storages[storage]

    def _view(self, tensor: Tensor) -> View:
        number, offset = self._storage(tensor).number, int(tensor.storage_offset())
        return View(number, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
