"""Weights that stay on the host, and pass through a buffer on the device that uses them.

They are loaded in the order of their use, each as soon as the link is free and the buffer has room. With room for two::

    link     a... b... c...    d...
    device        a.... b...... c.. . d..        the device waits for a, and a little for d
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cost_models.actions import Load, Slot


class Use(NamedTuple):
    """A piece of work, and the load that it needs, if any."""

    compute_s: float
    load: Load | None = None
    size_bytes: int = 0
    load_s: float = 0.0


def timed_loads(uses: Iterable[Use], buffer_bytes: int, *, prefilled: bool) -> Iterator[Slot]:
    """Times count from the start of the work. A buffer is ``prefilled`` if it was loaded while other work ran."""
    held: deque[tuple[int, float]] = deque()
    now_s = link_s = 0.0
    room_bytes = buffer_bytes
    for compute_s, load, size_bytes, load_s in uses:
        if load is None or not size_bytes:
            now_s += compute_s
            continue
        while held and room_bytes < size_bytes:
            freed_bytes, freed_s = held.popleft()
            room_bytes, link_s, prefilled = room_bytes + freed_bytes, max(link_s, freed_s), False
        link_s += 0.0 if prefilled else load_s
        yield Slot(load, link_s - load_s, link_s, max(link_s - now_s, 0.0))
        now_s = max(now_s, link_s) + compute_s
        room_bytes -= size_bytes
        held.append((size_bytes, now_s))
