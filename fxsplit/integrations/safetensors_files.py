"""Reads a safetensors file one tensor at a time. The library would map all of it, which fails if it exceeds memory."""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.errors import FxsplitError

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}


@dataclass(frozen=True)
class Stored:
    """One tensor's entry in a file's header. Formats that torch lacks count as bytes."""

    file: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def read_header(file: str) -> dict[str, Stored]:
    with _opened(file) as opened:
        parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        return {
            key: Stored(file, tuple(each.get_shape()), _DTYPES.get(each.get_dtype(), torch.uint8))
            for key, each in parts.items()
        }


def read_view(file: str, key: str) -> torch.Tensor:
    """A copy-on-write mapping of one tensor's bytes, whose pages are released with the tensor."""
    with _opened(file) as opened, open(file, "rb") as raw:
        dtype = _DTYPES.get(opened.get_slice(key).get_dtype())
        entry = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))[key]
        start, end = (raw.tell() + each for each in entry["data_offsets"])
        if dtype is None or start == end or start % dtype.itemsize:
            return opened.get_tensor(key)
        skipped = start % mmap.ALLOCATIONGRANULARITY
        pages = _mapped(raw.fileno(), start - skipped, end - start + skipped)
        return torch.frombuffer(pages, dtype=dtype, offset=skipped).view(entry["shape"])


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
