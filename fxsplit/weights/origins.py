"""Weights that may stay in their files.

Such a weight is a private mapping of its file. The system reads its pages as they are needed, and drops them when
memory is short. A write goes to a copy of the page, never to the file. But a change to the file would show in the
weight, so whatever reads it first checks that there was none.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.trees import map_tensors, tensors_in


@dataclass(frozen=True)
class FileOrigin:
    """The file that a weight was loaded from, as it was then. ``read`` maps the weight's part of it."""

    file: str
    stamp: tuple[int, ...] | None
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, file: str, dtype: torch.dtype, read: Callable[[], Tensor]) -> FileOrigin:
        return cls(os.path.abspath(file), _stamp(file), dtype, read)

    def can_hold(self, weight: Tensor) -> bool:
        """Whether ``weight`` could be a view of the file, unless its values have been changed."""
        return weight.dtype == self.dtype and weight.is_contiguous() and _stamp(self.file) == self.stamp

    def view(self) -> Tensor:
        self.check()
        values = self.read()
        _MAPPED[values.untyped_storage()] = self
        return values

    def check(self) -> None:
        if (now := _stamp(self.file)) != self.stamp:
            raise FxsplitError(
                f"{self.file} has {'changed' if now else 'vanished'} since the model was loaded, and weights that did "
                'not fit in max_memory["cpu"] are still read from it. Load the model again, and leave its files alone.'
            )


#: By storage, so that a weight leaves the table when it gets other memory.
_MAPPED: weakref.WeakKeyDictionary[torch.UntypedStorage, FileOrigin] = weakref.WeakKeyDictionary()


def is_in_file(tensor: Tensor) -> bool:
    return bool(_MAPPED) and tensor.is_cpu and tensor.layout == torch.strided and tensor.untyped_storage() in _MAPPED


def check_file_of(tensor: Tensor) -> None:
    if is_in_file(tensor):
        _MAPPED[tensor.untyped_storage()].check()


def guard_state_dicts(model: nn.Module) -> None:
    """Have ``state_dict``, and the tensors that it returns, check the files of the weights that are in one now."""
    for module in model.modules():
        is_needed = any(map(is_in_file, module.parameters(recurse=False)))
        private.set_state_dict_pre_hook(module, "fxsplit", check_files if is_needed else None)
        private.remove_state_dict_hooks(module, [guard_entries])
        if is_needed:
            module.register_state_dict_post_hook(guard_entries)


def guard_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Pickled models name this function, so it must stay here."""
    for name, _weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if type(entry := state.get(prefix + name)) is Tensor and is_in_file(entry):
            state[prefix + name] = entry.as_subclass(FileBackedTensor)


class FileBackedTensor(Tensor):
    """A weight's entry in a ``state_dict``, or a view of one. Any use raises if its file has changed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            check_file_of(_plain(tensor))
        if func in (Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__):
            return func(_plain(args[0]), *args[1:], **(kwargs or {}))
        result = super().__torch_function__(func, (cls,), args, kwargs)
        return map_tensors(lambda each: each if is_in_file(_plain(each)) else _plain(each), result)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if type(tensor) is FileBackedTensor else tensor


def check_files(module: nn.Module, *_: Any) -> None:
    """Pickled models name this function, so it must stay here."""
    for parameter in module.parameters(recurse=False):
        check_file_of(parameter)


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
