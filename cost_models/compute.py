"""What it costs to run kernels on a device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """The work of one kernel launch. ``dtype`` is torch's name, such as ``"bfloat16"``."""

    flops: int
    moved_bytes: int
    dtype: str


@dataclass(frozen=True)
class Roofline:
    """A device on which each kernel is bound by either arithmetic or memory traffic."""

    flops_per_s: float
    bytes_per_s: float
    launch_s: float

    def time_s(self, kernels: Iterable[Kernel]) -> float:
        return sum(
            self.launch_s + max(kernel.flops / self.flops_per_s, kernel.moved_bytes / self.bytes_per_s)
            for kernel in kernels
        )
