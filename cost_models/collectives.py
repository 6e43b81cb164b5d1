"""What it costs to combine a tensor over several ranks, as a ring does over its slowest link."""

from __future__ import annotations

import math

from cost_models.link import Link


def all_gather_s(link: Link, ranks: int, size_bytes: float, calls: float = 1) -> float:
    """Every rank receives all but its own share of ``size_bytes``, which is the total over ``calls``.

    A reduce-scatter costs the same. Libraries send small messages along a tree, so latency grows with its depth.
    """
    return calls * math.ceil(math.log2(ranks)) * link.latency_s + (ranks - 1) / ranks * size_bytes / link.bytes_per_s


def all_reduce_s(link: Link, ranks: int, size_bytes: float, calls: float = 1) -> float:
    """A reduce-scatter, and then an all-gather."""
    return 2 * all_gather_s(link, ranks, size_bytes, calls)
