"""Times a group's events: each device computes in order, and each direction of a link carries one copy at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from torch.fx import Node

from cost_models.link import Link
from fxsplit.capture.program import Program, origin
from fxsplit.measure.profile import DeviceProfile
from fxsplit.measure.shards.events import Begin, End, Event, Op, Transit
from fxsplit.measure.timing_cache import Timing
from fxsplit.passes.placements import Joint
from fxsplit.passes.shards.sharding import Sharding

#: What Python takes in one direction: for an op's part, for a copy on side streams, and for a joint op on each device.
_PART_S, _PIECE_S, _JOINT_S = 2e-6, 7e-5, 1.2e-4
#: A joint op launches this many small kernels in each direction, and its backward moves this much more memory.
_JOINT_KERNELS, _JOINT_BACKWARD = 10, 1.6
#: An empty kernel takes no longer than moving this much. That bounds its time in a model that has only large ops.
_LAUNCH_BYTES = 2 << 20


class Times(NamedTuple):
    """By op: by how much it lengthens each pass, the Python thread's time, and how long each device is busy."""

    forward_s: Mapping[Node, float]
    backward_s: Mapping[Node, float]
    host_s: Mapping[Node, float]
    busy_s: Mapping[Node, Array]


class Timeline:
    """``profiles``, ``links`` and ``is_synchronous`` are those of the group's devices, in its order."""

    def __init__(
        self,
        program: Program,
        sharding: Sharding,
        profiles: Sequence[DeviceProfile],
        links: Sequence[Sequence[Link]],
        is_synchronous: Sequence[bool],
        count: int,
    ) -> None:
        self._program, self._sharding, self._links = program, sharding, links
        self._timings, self._is_synchronous = (
            [each.timings.get(count, {}) for each in profiles],
            np.array(is_synchronous),
        )
        self._launch_s, self._s_per_byte = np.array(list(map(_speeds, profiles))).T
        self._host_s: dict[Node, float] = Counter()  # type: ignore[assignment]
        self._busy_s: dict[Node, Array] = defaultdict(lambda: np.zeros(len(profiles)))

    def times(self, events: Sequence[Event]) -> Times:
        forward_s = self._pass(events, is_backward=False)
        backward_s = self._pass(events[::-1], is_backward=True) if self._program.training else Counter()
        return Times(forward_s, backward_s, self._host_s, self._busy_s)

    def _pass(self, events: Sequence[Event], *, is_backward: bool) -> Mapping[Node, float]:
        """Copies count towards the latest op."""
        clocks, end_s, added_s = np.zeros(len(self._links)), 0.0, defaultdict[Node, float](float)
        link_s, arrivals = defaultdict[tuple[int, int], float](float), dict[Transit, Array]()
        node = next((each.node for each in events if isinstance(each, Op)), None)
        for event in events if node else ():
            if isinstance(event, Op):
                node = event.node
                work_s, host_s = self._work(event, is_backward)
            elif is_backward and not event.copies.has_gradient:
                continue
            elif isinstance(event, End if is_backward else Begin):
                arrivals[event.copies] = arrival = np.zeros_like(clocks)
                for ends, size_bytes in event.copies.pieces.items():
                    source, target = ends = ends[::-1] if is_backward else ends
                    link_s[ends] = max(link_s[ends], clocks[source]) + self._links[source][target].time_s(size_bytes)
                    arrival[target] = max(arrival[target], link_s[ends])
                work_s, host_s = 0 * clocks, _PIECE_S * len(event.copies.pieces) * (event.copies.kind != "statistics")
            else:
                clocks = np.maximum(clocks, arrivals.pop(event.copies))
                work_s, host_s = self._assembly_s(event.copies, is_backward), 0.0
            assert node is not None
            clocks = clocks + work_s
            self._busy_s[node] += work_s
            self._host_s[node] += host_s + work_s @ self._is_synchronous
            added_s[node] += (now_s := clocks.max()) - end_s
            end_s = now_s
        return added_s

    def _work(self, op: Op, is_backward: bool) -> tuple[Array, float]:
        """Each device's time for its part of an op, and the Python thread's."""
        forward_s, backward_s, host_s = np.array([each.get(op.node, Timing()) for each in self._timings]).T
        division, is_active = self._sharding.divisions.get(op.node), op.fractions > 0
        repeats = self._program.training and origin(op.node).checkpoint is not None
        is_joint = isinstance(division, Joint)
        whole_s = backward_s * (_JOINT_BACKWARD if is_joint else 1) + repeats * forward_s if is_backward else forward_s
        fixed_s = np.minimum(self._launch_s, whole_s)
        work_s = is_active * (fixed_s * (1 + is_joint * _JOINT_KERNELS)) + op.fractions * (whole_s - fixed_s)
        each_s = _JOINT_S if is_joint else _PART_S * (division is not None)
        return work_s, is_active @ (host_s * (1 + repeats / 2) * (not is_backward) + each_s)

    def _assembly_s(self, copies: Transit, is_backward: bool) -> Array:
        """Forward joins the pieces. Backward copies each one's gradient, and adds it at the source."""
        moved_bytes, kernels = 2 * copies.joined * (not is_backward), (copies.joined > 0) * 1.0
        for (source, target), size_bytes in copies.pieces.items() if is_backward else ():
            moved_bytes[[source, target]] += 3 * size_bytes, 2 * size_bytes
            kernels[[source, target]] += 1
        return moved_bytes * self._s_per_byte + kernels * self._launch_s


def _speeds(profile: DeviceProfile) -> tuple[float, float]:
    """A device's time for the smallest kernel, and for each byte that one moves, from the quickest of its ops."""
    works = (
        (timing.forward_s, profile.footprints[node].forward) for node, timing in profile.timings.get(1, {}).items()
    )
    timed = [(time_s, max(sum(each.moved_bytes for each in kernels), 1)) for time_s, kernels in works if kernels]
    s_per_byte = min((time_s / size_bytes for time_s, size_bytes in timed), default=0.0)
    launch_s = min((time_s - s_per_byte * size_bytes / 2 for time_s, size_bytes in timed), default=0.0)
    return min(launch_s, s_per_byte * _LAUNCH_BYTES), s_per_byte
