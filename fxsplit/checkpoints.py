"""Safetensors checkpoints: a file, a folder of shards, or a model on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxsplit.errors import FxsplitError

Location = str | os.PathLike[str]

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
#: What transformers, timm and diffusers call the weights, in a folder that may hold other versions too.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    """One tensor's entry in a file's header."""

    file: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Checkpoint:
    """The headers of a checkpoint. No tensor is read until it is asked for."""

    source: str
    tensors: Mapping[str, Stored]

    @classmethod
    def open(cls, source: Location) -> Checkpoint:
        tensors: dict[str, Stored] = {}
        for file in map(str, _files(os.fspath(source).strip())):
            with _opened(file) as opened:
                headers = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                entries = [(key, tuple(each.get_shape()), each.get_dtype()) for key, each in headers.items()]
            for key, shape, dtype in entries:
                if key in tensors:
                    raise FxsplitError(f"{tensors[key].file} and {file} both hold {key}. Give weights= one of them.")
                # Formats that torch lacks are packed into bytes.
                tensors[key] = Stored(file, shape, _DTYPES.get(dtype, torch.uint8))
        return cls(os.fspath(source), tensors)

    def read(self, key: str) -> torch.Tensor:
        """A view of the file, which is mapped anew for each tensor so that its pages are let go with it."""
        with _opened(self.tensors[key].file) as opened:
            return opened.get_tensor(key)

    def describe(self, key: str) -> torch.Tensor:
        """What ``read`` would return, on the meta device."""
        return torch.empty(self.tensors[key].shape, dtype=self.tensors[key].dtype, device="meta")


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise FxsplitError("weights= needs safetensors. Install it with: pip install safetensors") from None
    try:
        with safetensors.safe_open(file, "pt") as opened:
            yield opened
    except (safetensors.SafetensorError, OSError) as error:
        raise FxsplitError(
            f"{file} is not a whole safetensors file ({error}). Fetch it again, or convert it to safetensors."
        ) from None


def _files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if not (source and os.path.exists(path)):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) or source.endswith((".safetensors", _INDEX)):
            raise FxsplitError(f"weights names {source!r}, but there is no such file or folder.")
        path = _download(source)
    if not path.is_dir():
        return _shards(path) if path.name.endswith(_INDEX) else [path]
    for stem in _USUAL_STEMS:
        for usual in (path / f"{stem}.safetensors", path / f"{stem}{_INDEX}"):
            if usual.is_file():
                return _files(str(usual))
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors" and file.name[0] != ".")
    if not files:
        raise FxsplitError(f"{source} has no .safetensors file. Save the model with save_pretrained or safetensors.")
    return files


def _shards(index: Path) -> list[Path]:
    try:
        shards = sorted({index.with_name(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FxsplitError(f"{index} is not an index of shards ({error!r}). Fetch it again.") from None
    if missing := next((shard for shard in shards if not os.path.isfile(shard)), None):
        raise FxsplitError(f"{index} lists {missing.name}, which is missing. Fetch it again.")
    return shards


def _download(name: str) -> Path:
    patterns = [stem + end for stem in _USUAL_STEMS for end in (".safetensors", _INDEX, "-*-of-*.safetensors")]
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FxsplitError(f"weights names {name!r}, which is neither a path nor on the hub: {reason}") from error
