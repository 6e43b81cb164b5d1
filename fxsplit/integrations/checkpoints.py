"""Safetensors checkpoints: a file, a folder of shards, or a model on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch

from fxsplit.errors import FxsplitError

if TYPE_CHECKING:
    from fxsplit.weights.recipes import Recipe

Location = str | os.PathLike[str]

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
#: What transformers, timm and diffusers call the weights, in a folder that may hold other versions too.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")
_USUAL_NAMES = [stem + end for stem in _USUAL_STEMS for end in (".safetensors", ".safetensors.index.json")]
_SETTINGS = ("config.json", "generation_config.json")


@dataclass(frozen=True)
class Stored:
    """One tensor's entry in a file's header."""

    file: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Checkpoint:
    """The headers of a checkpoint, and the config files beside it. No tensor is read until asked for."""

    source: str
    tensors: Mapping[str, Stored]
    settings: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def open(cls, source: Location) -> Checkpoint:
        tensors: dict[str, Stored] = {}
        path = _located(os.fspath(source).strip())
        files, listed = _files(path)
        for file in map(str, files):
            with _opened(file) as opened:
                headers = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                entries = [(key, tuple(each.get_shape()), each.get_dtype()) for key, each in headers.items()]
            for key, shape, dtype in entries:
                if key in tensors and key in listed:
                    if str(listed[key]) != file:
                        continue
                elif key in tensors:
                    raise FxsplitError(f"{tensors[key].file} and {file} both hold {key}. Give weights= one of them.")
                # Formats that torch lacks are packed into bytes.
                tensors[key] = Stored(file, shape, _DTYPES.get(dtype, torch.uint8))
        beside = [(path if path.is_dir() else path.parent) / name for name in _SETTINGS]
        return cls(os.fspath(source), tensors, {file.name: file.read_bytes() for file in beside if file.is_file()})

    def read(self, key: str) -> torch.Tensor:
        return read_view(self.tensors[key].file, key)

    def make(self, recipe: Recipe) -> torch.Tensor:
        return recipe.make(self.read)


def read_view(file: str, key: str) -> torch.Tensor:
    """A private view of the file, which is mapped anew for each tensor so that its pages are let go with it."""
    with _opened(file) as opened:
        return opened.get_tensor(key)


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


def _located(source: str) -> Path:
    path = Path(source).expanduser()
    if source and os.path.exists(path):
        return path
    on_hub = re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)/?", source)
    if not on_hub or on_hub[1].endswith((".safetensors", ".json")):
        raise FxsplitError(f"weights names {source!r}, but there is no such file or folder.")
    return _download(on_hub[1], on_hub[2].lstrip("/"))


def _files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files of a checkpoint and, if it has an index, the one that each key is listed in."""
    if not path.is_dir():
        listed = _index(path) if path.suffix.lower() == ".json" else {}
        if missing := next((shard for shard in set(listed.values()) if not os.path.isfile(shard)), None):
            raise FxsplitError(f"{path} lists {missing.name}, which is missing. Fetch it again.")
        return sorted(set(listed.values())) or [path], listed
    if main := _main_file(path):
        return _files(main)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors" and file.name[0] != ".")
    if not files:
        raise FxsplitError(f"{path} has no .safetensors file. Save the model with save_pretrained or safetensors.")
    return files, {}


def _main_file(folder: Path) -> Path | None:
    """The file or the index with the usual name, or else the only index, such as that of a variant."""
    usual = [folder / name for name in _USUAL_NAMES if (folder / name).is_file()]
    indexes = list(folder.glob("[!.]*.safetensors.*index*.json"))
    return usual[0] if usual else indexes[0] if len(indexes) == 1 else None


def _index(index: Path) -> dict[str, Path]:
    try:
        return {key: index.parent / name for key, name in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FxsplitError(
            f"{index} is not an index of shards ({error!r}). Name the checkpoint's folder, or fetch it again."
        ) from None


def _download(repository: str, inside: str) -> Path:
    """Fetch the file or the folder ``inside`` a repository, without the other versions that may lie beside it."""
    path = PurePosixPath(inside)
    is_file = path.suffix in (".safetensors", ".json")
    folder = path.parent if is_file else path

    def fetch(names: Iterable[str]) -> Path:
        try:
            from huggingface_hub import snapshot_download

            return Path(
                snapshot_download(repository, allow_patterns=[glob.escape(str(folder / each)) for each in names])
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise FxsplitError(
                f"weights names {str(repository / path)!r}, which is neither a path nor on the hub: {reason}"
            ) from error

    here = fetch([*([path.name] if is_file else _USUAL_NAMES), *_SETTINGS]) / path
    main = here if is_file else _main_file(here)
    if main is None or not main.is_file():
        raise FxsplitError(
            f"{repository} on the hub has no {path if is_file else folder / _USUAL_NAMES[0]}. "
            f"Name one of its safetensors files or folders, as in {repository}/unet."
        )
    if main.suffix == ".json":
        fetch({os.path.relpath(shard, main.parent) for shard in _index(main).values()})
    return main
