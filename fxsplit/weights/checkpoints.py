"""Safetensors checkpoints: a file, a folder of shards, or a model on the Hugging Face hub."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fxsplit.errors import FxsplitError
from fxsplit.integrations.checkpoint_files import SETTINGS, library_files, locate
from fxsplit.weights.origins import FileOrigin, read_header
from fxsplit.weights.recipes import Recipe

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """The headers of a checkpoint, and the config files beside it. No tensor is read until asked for."""

    source: str
    tensors: Mapping[str, FileOrigin]
    settings: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def open(cls, source: Location) -> Checkpoint:
        path = locate(os.fspath(source).strip())
        chosen = library_files(path)
        files = chosen or sorted(each for each in path.glob("[!.]*") if each.suffix.lower() == ".safetensors")
        if not files:
            raise FxsplitError(f"{path} has no .safetensors file. Save the model with save_pretrained or safetensors.")
        tensors: dict[str, FileOrigin] = {}
        for file in files:
            header = read_header(file)
            if not chosen and (key := min(header.keys() & tensors.keys(), default=None)):
                raise FxsplitError(f"{tensors[key].file} and {file} both hold {key}. Give weights= one of them.")
            tensors |= header
        beside = [(path if path.is_dir() else path.parent) / name for name in SETTINGS]
        return cls(os.fspath(source), tensors, {file.name: file.read_bytes() for file in beside if file.is_file()})

    def make(self, recipe: Recipe) -> torch.Tensor:
        return recipe.make(lambda key: self.tensors[key].view())
