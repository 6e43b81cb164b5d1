"""This process among the others of its job."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cost_models.link import SHARED_MEMORY, Link
from fxsplit.devices import CPU
from fxsplit.errors import FxsplitError
from fxsplit.ranks.gpus import GpuView, assign_gpus

T = TypeVar("T")

_PROBE_BYTES = (256, 4 << 20)


@dataclass(frozen=True)
class World:
    """``control`` is the process group for Python objects. It is gloo's, so that it never waits for a GPU."""

    rank: int
    size: int
    device: torch.device
    control: Any

    @classmethod
    def join(cls) -> World:
        """Start the process group, unless the user has: NCCL where there are GPUs, and otherwise gloo."""
        if not dist.is_initialized() and "RANK" not in os.environ:
            raise FxsplitError(
                "fxsplit.distributed.compile runs under torchrun: torchrun --nproc-per-node=2 train.py. "
                "For several devices in one process, use fxsplit.compile."
            )
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kind = CPU if accelerator is None or accelerator.type == "mps" else accelerator
        if not dist.is_initialized():
            # NCCL touches no GPU before its first collective.
            dist.init_process_group(dist.get_default_backend_for_device(kind))
        is_gloo = dist.get_backend() == "gloo"
        world = cls(dist.get_rank(), dist.get_world_size(), CPU, None if is_gloo else dist.new_group(backend="gloo"))
        if is_gloo or kind == CPU:
            return world
        with world.together() as views:
            views.append(GpuView.here(kind))
        index = assign_gpus(views)[world.rank]
        torch.accelerator.set_device_index(index)
        return replace(world, device=torch.device(kind.type, index))

    def current(self) -> AbstractContextManager[Any]:
        """Make this rank's GPU current, as ``fully_shard`` assumes. A new thread, for one, starts on GPU 0."""
        return torch.accelerator.device_index(self.device.index)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    @contextmanager
    def together(self) -> Iterator[list[Any]]:
        """A block that must not communicate. If it raises on any rank it raises on all, so that none is left waiting.

        It yields a list to append to. After the block, that list has every rank's items, in the order of the ranks.
        """
        shared: list[Any] = []
        try:
            yield shared
        except Exception as error:
            described = FxsplitError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            self.gather([error if isinstance(error, FxsplitError) else described])
            raise
        shared[:] = [item for items in self.gather(shared) for item in items]
        if failure := next((item for item in shared if isinstance(item, FxsplitError)), None):
            raise failure

    def on_first(self, work: Callable[[list[Any]], T], contribution: Any) -> T:
        """Rank 0 does ``work`` on every rank's contribution, and all get the result."""
        contributions = [None] * self.size if self.rank == 0 else None
        dist.gather_object(contribution, contributions, dst=0, group=self.control)
        with self.together():
            result: list[Any] = [contributions and work(contributions)]
        dist.broadcast_object_list(result, src=0, group=self.control)
        return result[0]

    def nodes(self) -> list[int]:
        """The node of each rank, numbered from 0."""
        hosts = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        return list(map(list(dict.fromkeys(hosts)).index, hosts))

    def probe_group_bytes(self) -> int:
        """The GPU memory that a process group takes for its buffers, outside torch's allocator. 0 on CPUs."""
        if self.device == CPU:
            return 0
        # NCCL allocates as it needs to, so the message is large enough to use all its channels.
        tensor = torch.zeros(_PROBE_BYTES[-1], dtype=torch.uint8, device=self.device)
        before_bytes, _ = torch.accelerator.get_memory_info(self.device)
        group: Any = dist.new_group()
        dist.all_reduce(tensor, group=group)
        torch.accelerator.synchronize(self.device)
        after_bytes, _ = torch.accelerator.get_memory_info(self.device)
        dist.destroy_process_group(group)
        # The job's own group takes its buffers now, before the free memory is read.
        dist.all_reduce(tensor)
        torch.accelerator.synchronize(self.device)
        return max(before_bytes - after_bytes, 0)

    def probe_link(self, peer: int) -> Link:
        """The link from rank 0 to ``peer``. Only rank 0's result counts."""
        if peer == 0 or self.rank not in (0, peer):
            return SHARED_MEMORY
        return Link.through(*((size_bytes, self._copy_s(peer, size_bytes)) for size_bytes in _PROBE_BYTES))

    def _copy_s(self, peer: int, size_bytes: int) -> float:
        tensor = torch.zeros(size_bytes, dtype=torch.uint8, device=self.device)
        best_s = float("inf")
        for _ in range(5):
            began = time.perf_counter()
            for move in (dist.send, dist.recv) if self.rank == 0 else (dist.recv, dist.send):
                move(tensor, peer - self.rank)
            tensor[0].item()  # waits for a GPU
            best_s = min(best_s, (time.perf_counter() - began) / 2)
        return best_s
