"""What it costs to move bytes between two devices."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One direction of a connection. It carries one copy at a time, beside compute."""

    latency_s: float
    bytes_per_s: float

    def time_s(self, size_bytes: float) -> float:
        return self.latency_s + size_bytes / self.bytes_per_s

    @classmethod
    def through(cls, small: tuple[int, float], large: tuple[int, float]) -> Link:
        """The link that explains two timed copies, each given as (bytes, seconds)."""
        (small_bytes, small_s), (large_bytes, large_s) = small, large
        s_per_byte = max(large_s - small_s, 0.01 * large_s, 1e-9) / (large_bytes - small_bytes)
        return cls(max(small_s - small_bytes * s_per_byte, 0.0), 1 / s_per_byte)


#: Between a device and itself, or two workers that share their memory.
SHARED_MEMORY = Link(latency_s=0.0, bytes_per_s=1e18)
