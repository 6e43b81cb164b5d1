"""Tensors in safetensors files, mapped one at a time. The library would map a whole file, which may exceed memory.

A weight that the host has no room for stays such a mapping. The system reads its pages as they are needed, and drops
them when memory is short. A write goes to a copy of the page, never to the file. But a change to the file would show in
the weight, so whatever reads it first checks that there was none.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxsplit._compat import torch_private as private
from fxsplit.errors import FxsplitError
from fxsplit.trees import tensors_in

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
#: With those that begin with ``is_``, the methods of a tensor that do not read its values.
_METADATA = frozenset(
    "__get__ __set__ __len__ dim size numel stride storage_offset element_size untyped_storage data_ptr".split()
)
#: By storage, so that a weight leaves the table when it gets other memory.
_MAPPED: weakref.WeakKeyDictionary[torch.UntypedStorage, FileOrigin] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class FileOrigin:
    """One tensor's entry in a file's header. Formats that torch lacks count as bytes.

    Attributes:
        start: The position of its values in the file. None if they cannot be mapped as they are.
        stamp: The file's identity, size and times when the header was read.
    """

    file: str
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int | None
    stamp: tuple[int, ...] | None

    def can_hold(self, weight: Tensor) -> bool:
        """Whether ``weight`` could be a view of the file, unless its values have been changed."""
        is_alike = (weight.shape, weight.dtype) == (self.shape, self.dtype) and weight.is_contiguous()
        return is_alike and _stamp(self.file) == self.stamp

    def view(self) -> Tensor:
        """A copy-on-write mapping of the tensor, whose pages are released with it."""
        self.check()
        if self.start is None:
            with _opened(self.file) as opened:
                return opened.get_tensor(self.key)
        skipped = self.start % mmap.ALLOCATIONGRANULARITY
        with open(self.file, "rb") as raw:
            pages = _mapped(raw.fileno(), self.start - skipped, skipped + math.prod(self.shape) * self.dtype.itemsize)
        values = torch.frombuffer(pages, dtype=self.dtype, offset=skipped).view(self.shape)
        _MAPPED[values.untyped_storage()] = self
        return values

    def check(self) -> None:
        if (now := _stamp(self.file)) != self.stamp:
            raise FxsplitError(
                f"{self.file} has {'changed' if now else 'vanished'}, but the model still reads it, as it does for "
                'weights that do not fit in max_memory["cpu"]. Load the model again, and leave its files alone.'
            )


def read_header(file: str | os.PathLike[str]) -> dict[str, FileOrigin]:
    file, stamp, origins = os.path.abspath(file), _stamp(file), {}
    with _opened(file) as opened, open(file, "rb") as raw:
        entries = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        for key in opened.keys():  # noqa: SIM118
            start, end = (raw.tell() + each for each in entries[key]["data_offsets"])
            dtype, shape = _DTYPES.get(entries[key]["dtype"]), tuple(entries[key]["shape"])
            can_map = dtype is not None and start < end and start % dtype.itemsize == 0
            origins[key] = FileOrigin(file, key, shape, dtype or torch.uint8, start if can_map else None, stamp)
    return origins


def is_in_file(tensor: Tensor) -> bool:
    return bool(_MAPPED) and tensor.is_cpu and private.has_storage(tensor) and tensor.untyped_storage() in _MAPPED


def check_file_of(tensor: Tensor) -> None:
    if is_in_file(tensor):
        _MAPPED[tensor.untyped_storage()].check()


def check_files(*_: Any) -> None:
    """Does nothing. Pickled models may name it as a ``state_dict`` hook, so it must stay here."""


class FileBacked(Tensor):
    """The class of a weight while it is in its file, and of its views. Reading one raises if the file has changed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_function_subclasses():
            if (name := getattr(func, "__name__", "")) not in _METADATA and not name.startswith("is_"):
                for tensor in tensors_in((args, kwargs)):
                    check_file_of(tensor)
            if name == "__deepcopy__":
                return copy.deepcopy(_plain(args[0]), args[1])
            if name in ("__reduce_ex__", "__repr__"):
                return getattr(_plain(args[0]), name)(*args[1:])
            result = func(*args, **(kwargs or {}))
            for tensor in tensors_in(result):
                if type(tensor) is Tensor and is_in_file(tensor):
                    tensor.__class__ = cls
            return result


def _plain(tensor: Tensor) -> Tensor:
    plain = tensor.as_subclass(Tensor)
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain


def mark_file_backed(model: nn.Module) -> None:
    """Give the weights that are in their files the class ``FileBacked``, and the others their own again."""
    for weight in model.parameters():
        if type(weight) is nn.Parameter and is_in_file(weight):
            vars(weight)[private.PARAMETER_MARK], weight.__class__ = True, FileBacked  # type: ignore[assignment]
        elif type(weight) is FileBacked and not is_in_file(weight):
            weight.__class__ = nn.Parameter
            del vars(weight)[private.PARAMETER_MARK]


def _stamp(file: str | os.PathLike[str]) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped(descriptor: int, offset: int, size: int) -> Any:
    if os.name == "nt":
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=offset)
    # Python's mmap holds a file descriptor for each mapping, and a model may have more weights than the limit allows.
    libc, length = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_ssize_t
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if (address := libc.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, ctypes.c_int64(offset))) == -1:
        raise MemoryError(f"{size:,} bytes of a checkpoint cannot be mapped: {os.strerror(ctypes.get_errno())}")
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return pages


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise FxsplitError("weights= needs safetensors. Install it with: pip install safetensors") from None
    try:
        with safetensors.safe_open(file, "pt", backend="pread") as opened:
            yield opened
    except (safetensors.SafetensorError, OSError) as error:
        raise FxsplitError(
            f"{file} is not a whole safetensors file ({error}). Fetch it again, or convert it to safetensors."
        ) from None
