"""Finds the files that ``from_pretrained`` would load from a folder or from the Hugging Face hub."""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from fxsplit.errors import FxsplitError

SETTINGS = ("config.json", "generation_config.json")
#: What transformers, timm and diffusers call the weights, in the order in which they look for them.
_USUAL_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
)


def locate(source: str) -> Path:
    """The file or folder that ``source`` names, which is downloaded if it is on the hub."""
    path = Path(source).expanduser()
    if source and os.path.exists(path):
        return path
    on_hub = re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)/?", source)
    if not on_hub or on_hub[1].endswith((".safetensors", ".json")):
        raise FxsplitError(f"weights names {source!r}, but there is no such file or folder.")
    return _download(on_hub[1], on_hub[2].lstrip("/"))


def library_files(path: Path) -> list[Path]:
    """The files that a library would load, of which later ones win. Empty for a folder that none would recognize."""
    main = _main_file(path) if path.is_dir() else path
    if main is None:
        return []
    folder, extra = (path, _named_by_config(path)[1]) if path.is_dir() else (path.parent, ())
    if path.is_dir() and (path / "adapter_config.json").is_file():
        raise FxsplitError(f"{path} holds an adapter too. Give weights= {main}, and add the adapter after compiling.")
    files = [folder / name for name in _shards(main)] if main.suffix.lower() == ".json" else [main]
    if missing := next((file for file in files if not os.path.isfile(file)), None):
        raise FxsplitError(f"The checkpoint in {folder} lists {missing.name}, which is missing. Fetch it again.")
    return files + [folder / name for name in extra if (folder / name).is_file()]


def _main_file(folder: Path) -> Path | None:
    """The file or the index that the config names, or else the usual one, or else the only index."""
    if (named := _named_by_config(folder)[0]) is not None:
        return folder / named
    usual = [folder / name for name in _USUAL_NAMES if (folder / name).is_file()]
    indexes = list(folder.glob("[!.]*.safetensors.*index*.json"))
    return usual[0] if usual else indexes[0] if len(indexes) == 1 else None


def _named_by_config(folder: Path) -> tuple[str | None, Sequence[str]]:
    """The file that a transformers config wants in place of the usual one, and those that its class loads as well."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return None, ()
    classes: Any = getattr(sys.modules.get("transformers"), "CONFIG_MAPPING", {})
    kind = classes[name] if (name := str(config.get("model_type"))) in classes else None
    named = config.get("transformers_weights")
    return None if named is None else _inside(str(named), folder / "config.json"), getattr(kind, "extra_files", ())


def _shards(index: Path) -> list[str]:
    try:
        return sorted({_inside(name, index) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FxsplitError(
            f"{index} is not an index of shards ({error!r}). Name the checkpoint's folder, or fetch it again."
        ) from None


def _inside(name: str, listed_in: Path) -> str:
    if os.path.isabs(name) or os.path.normpath(name).startswith(os.pardir + os.sep):
        raise FxsplitError(f"{listed_in} names {name}, which is outside its folder. Put that file beside it.")
    return name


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

    here = fetch([path.name, *SETTINGS] if is_file else SETTINGS) / path
    if not is_file:
        named, extra = _named_by_config(here)
        fetch([*([named] if named else _USUAL_NAMES), *extra])
    main = here if is_file else _main_file(here)
    if main is None or not main.is_file():
        raise FxsplitError(
            f"{repository} on the hub has no {path if is_file else folder / _USUAL_NAMES[0]}. "
            f"Name one of its safetensors files or folders, as in {repository}/unet."
        )
    if main.suffix == ".json":
        fetch(_shards(main))
    return here
