"""This process among the others of its job."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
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
    """``control`` carries what the ranks must agree on. It is gloo's, so that it never waits for a GPU."""

    rank: int
    size: int
    device: torch.device
    control: dist.ProcessGroup | None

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
        if dist.get_backend() == "gloo":
            return cls(dist.get_rank(), dist.get_world_size(), CPU, None)
        control: Any = dist.new_group(backend="gloo")
        world = cls(dist.get_rank(), dist.get_world_size(), CPU, control)
        if kind == CPU:
            return world
        index = assign_gpus(world.gather(world.together(lambda: GpuView.here(kind))))[world.rank]
        torch.accelerator.set_device_index(index)
        return replace(world, device=torch.device(kind.type, index))

    def current(self) -> AbstractContextManager[Any]:
        """Make this rank's GPU current, as ``fully_shard`` assumes. A new thread, for one, starts on GPU 0."""
        return torch.accelerator.device_index(self.device.index)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def gather_numbers(self, *numbers: int) -> list[list[int]]:
        rows = torch.empty(self.size, len(numbers), dtype=torch.int64, device="cpu")
        dist.all_gather(list(rows), torch.tensor(numbers, device="cpu"), self.control)
        return rows.tolist()

    def together(self, work: Callable[[], T]) -> T:
        """Do ``work``, which must not communicate. If it fails on any rank, it raises on all, so that none waits."""
        try:
            result = work()
        except Exception as error:
            self.share_failure(error)
            raise
        self.share_failure(None)
        return result

    def share_failure(self, error: Exception | None) -> None:
        """Tell the others of this rank's ``error``. A rank without one raises another's, if there is any."""
        if error is not None and not isinstance(error, FxsplitError):
            error = FxsplitError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
        reported = next(filter(None, self.gather(error)), None)
        if reported and error is None:
            raise reported

    def on_first(self, work: Callable[[list[Any]], T], contribution: Any = None) -> T:
        """Rank 0 does ``work`` on every rank's contribution, and all get the result."""
        contributions = [None] * self.size if self.rank == 0 else None
        dist.gather_object(contribution, contributions, dst=0, group=self.control)
        result: list[Any] = [self.together(lambda: contributions and work(contributions))]
        dist.broadcast_object_list(result, src=0, group=self.control)
        return result[0]

    def nodes(self) -> list[int]:
        """The node of each rank, numbered from 0."""
        hosts = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
        return [numbers[host] for host in hosts]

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

    def probe_link(self, peer: int | None) -> Link:
        """The link from rank 0 to ``peer``. Only rank 0's result counts."""
        if peer is None or self.rank not in (0, peer):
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
