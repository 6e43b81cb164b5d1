"""The planner's time limit, of which a share is reserved for the integer programme."""

from __future__ import annotations

import time

#: However long the sweeps took, the integer programme gets this share of the limit.
RESERVED = 0.4


class Deadline:
    """``timed_out`` says whether the limit has cut anything short."""

    def __init__(self, limit_s: float) -> None:
        self.timed_out = False
        self._reserved_s = RESERVED * limit_s
        self._end_s = time.monotonic() + limit_s
        self._ilp_end_s = self._end_s

    def ends_sweeps(self) -> bool:
        """Whether only the reserved time is left."""
        return self._has_passed(self._end_s - self._reserved_s)

    def begin_ilp(self) -> None:
        """A sweep is never interrupted, so it may have run into the reserved time. Give that back."""
        self._ilp_end_s = max(self._end_s, time.monotonic() + self._reserved_s)

    def ends_ilp(self) -> bool:
        return self._has_passed(self._ilp_end_s)

    @property
    def ilp_left_s(self) -> float:
        return max(self._ilp_end_s - time.monotonic(), 0.0)

    def _has_passed(self, moment_s: float) -> bool:
        passed = time.monotonic() >= moment_s
        self.timed_out |= passed
        return passed
