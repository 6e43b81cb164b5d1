"""Gives each rank a GPU of its own, whatever launched the job. Nothing here communicates."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxsplit.errors import FxsplitError


class GpuView(NamedTuple):
    """What one rank knows before it takes a GPU.

    Attributes:
        uuids: Those of the GPUs that it sees. Indices differ between processes that see different ones.
        current: The index of its current device, which is 0 unless the user has set it.
        local_rank: ``LOCAL_RANK``, which ``torchrun`` sets, and ``mp.spawn`` and ``srun`` do not.
    """

    uuids: tuple[str, ...]
    current: int = 0
    local_rank: int | None = None

    @classmethod
    def here(cls, accelerator: torch.device) -> GpuView:
        properties = torch.get_device_module(accelerator).get_device_properties
        uuids = tuple(str(properties(index).uuid) for index in range(torch.accelerator.device_count()))
        local_rank = os.environ.get("LOCAL_RANK")
        return cls(uuids, torch.accelerator.current_device_index(), int(local_rank) if local_rank else None)


def assign_gpus(views: Sequence[GpuView]) -> list[int]:
    """The index of each rank's GPU. Raises FxsplitError if two ranks would share one."""
    chosen = {seen: iter(_among_peers(views, seen)) for seen in {view.uuids for view in views}}
    indices = [next(chosen[view.uuids]) for view in views]
    owners: dict[str, int] = {}
    for rank, (view, index) in enumerate(zip(views, indices, strict=True)):
        if (owner := owners.setdefault(view.uuids[index], rank)) != rank:
            sharing = sum(view.uuids[index] in other.uuids for other in views)
            raise FxsplitError(
                f"Ranks {owner} and {rank} would share a GPU: {sharing} ranks see it, and rank {rank} sees "
                f'{len(view.uuids)} in all. Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES="" to run on CPUs.'
            )
    return indices


def _among_peers(views: Sequence[GpuView], seen: tuple[str, ...]) -> list[int]:
    """For the ranks that see the GPUs ``seen``: the user's choice, or else the launcher's, or else the ranks' order."""
    peers = [view for view in views if view.uuids == seen]
    by_user = [view.current for view in peers] if any(view.current for view in peers) else []
    by_launcher = [view.local_rank % len(seen) for view in peers if view.local_rank is not None]
    in_order = [position % len(seen) for position in range(len(peers))]
    return next((each for each in (by_user, by_launcher) if len(set(each)) == len(peers)), in_order)
