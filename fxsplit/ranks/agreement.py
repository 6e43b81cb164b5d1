"""Checks that the ranks compile the same model and make the same calls. Otherwise results would be wrong."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.ranks.mesh_options import MeshOptions
from fxsplit.ranks.world import World

#: A prime, so that samples do not line up with the rows that a checksum sums.
_ROW_WORDS = 1021


class Announcement(NamedTuple):
    """What each rank tells the others before a call. ``work`` and ``batch`` are checksums."""

    work: int
    batch: int
    seed: int
    needs_engine: bool


def agreed_example(world: World, model: nn.Module, options: MeshOptions, inputs: Inputs) -> Inputs:
    """``inputs`` at the sizes of rank 0's. In all else, the ranks must have the same model, inputs and options."""
    tensors = [(name, each.shape, each.dtype, each.requires_grad) for name, each in named_tensors(model)]
    settings = options.meshes, options.tensor_parallel, options.own.microbatches, options.own.split_at
    summary = checksum(tensors, settings, model.training, inputs.names())
    summaries, shapes = zip(*world.gather((summary, inputs.shapes)), strict=True)
    if other := next((rank for rank, each in enumerate(summaries) if each != summaries[0]), None):
        raise FxsplitError(f"Ranks 0 and {other} have different models, inputs or options. Compile the same on all.")
    pairs = zip(inputs.tensors, shapes[0], strict=True)
    alike = [each if each.shape == shape else each.new_empty(shape, device="meta") for each, shape in pairs]
    return Inputs.of(*inputs.replace_tensors(alike))


def check_calls(announced: Sequence[Announcement], replicas: Sequence[Sequence[int]]) -> None:
    """``replicas`` has the ranks of each ``dp_rank``."""
    if other := next((rank for rank, each in enumerate(announced) if each.work != announced[0].work), None):
        raise FxsplitError(
            f"Ranks 0 and {other} made different calls, or their calls train different parameters. "
            "Every rank must make the same calls, in the same order and mode."
        )
    for dp_rank, (first, *others) in enumerate(replicas):
        if other := next((rank for rank in others if announced[rank].batch != announced[first].batch), None):
            raise FxsplitError(
                f"Ranks {first} and {other} both have dp_rank {dp_rank}, but were given different batches. Divide the "
                "data by model.dp_rank and model.dp_size, and seed any random augmentation by model.dp_rank."
            )


def checksum(*values: Any) -> int:
    return zlib.crc32(str(values).encode())


def batch_checksum(inputs: Inputs, device: torch.device) -> int:
    """Covers every element and number. ``device`` reduces each tensor to the sums of its rows and its columns."""
    crc = checksum(inputs.shapes, [leaf for leaf in inputs.leaves if isinstance(leaf, int | float | str | None)])
    for tensor in filter(torch.numel, inputs.tensors):
        data = torch.cat([tensor.detach().to(device).flatten()]).view(torch.uint8)
        words = F.pad(data, (0, -len(data) % (8 * _ROW_WORDS))).view(torch.int64).view(-1, _ROW_WORDS)
        crc = zlib.crc32(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().data, crc)
    return crc
