"""Measures a remote device, by running the usual timers on its host, and the link to it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

from cost_models.compute import Kernel, Roofline
from cost_models.link import Link
from fxsplit.backends.local import present
from fxsplit.backends.ssh.stream import Stream, stream_at
from fxsplit.devices import Device
from fxsplit.measure.cases import Case
from fxsplit.measure.links import probe_links
from fxsplit.measure.timing import timers_for
from fxsplit.measure.timing_cache import Timing

_CASES_PER_CALL = 64
#: A slow link carries only the first probe. The large one is sent twice, since TCP starts slowly.
_PROBE_BYTES = (128 << 10, 2 << 20, 2 << 20)
_ENOUGH_S = 0.5
#: Each call that is in flight needs a connection, and opening one takes several round trips.
_CONNECTIONS = 16


class RemoteTimer:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._timer = stream.apply(_timer)
        self._roofline: Roofline = stream.evaluate(_roofline, held=[self._timer])

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        return self._roofline.time_s(kernels)

    def time(self, cases: Sequence[Case], advance: Callable[[], object]) -> dict[Case, Timing]:
        # A method would bring the user's layer with it.
        portable = [case for case in cases if not isinstance(case.target, MethodType)]
        timings = {}
        for start in range(0, len(portable), _CASES_PER_CALL):
            chunk = portable[start : start + _CASES_PER_CALL]
            for case, timing in zip(chunk, self._stream.evaluate(_time, chunk, held=[self._timer]), strict=True):
                if timing is not None:
                    timings[case] = timing
                advance()
        return timings


def link_between(source: Device, target: Device) -> Link:
    """For two different devices, of which at least one is remote."""
    start, end = stream_at(source.location), stream_at(target.location)
    if start and end and start.connection is end.connection:
        return start.evaluate(_link_within_host, end.address.device)
    legs = [_links(stream)[direction] for direction, stream in enumerate((end, start)) if stream]
    return Link(sum(leg.latency_s for leg in legs), 1 / sum(1 / leg.bytes_per_s for leg in legs))


@functools.cache
def _links(stream: Stream) -> tuple[Link, Link]:
    """To the host, and back."""
    for wait in [stream.echo(delay_s=0.05) for _ in range(_CONNECTIONS)]:
        wait()
    round_trip_s = min(_echo_s(stream) for _ in range(3))

    def one_way(echo_s: Callable[[int], float]) -> Link:
        rates = []
        for size_bytes in _PROBE_BYTES:
            extra_s = max(echo_s(size_bytes) - round_trip_s, round_trip_s / 10)
            rates.append(size_bytes / extra_s)
            if extra_s > _ENOUGH_S:
                break
        return Link(round_trip_s / 2, max(rates[1:] or rates))

    # Random bytes, in case ssh compresses.
    return one_way(lambda size: _echo_s(stream, os.urandom(size))), one_way(lambda size: _echo_s(stream, b"", size))


def _echo_s(stream: Stream, payload: bytes = b"", reply_bytes: int = 0) -> float:
    began = time.perf_counter()
    stream.echo(payload, reply_bytes)()
    return time.perf_counter() - began


# ---- on the host ---------------------------------------------------------------------------------


def _timer(device: Device) -> object:
    return timers_for([device])[0]


def _roofline(device: Device, timer: Any) -> Roofline:
    return timer.kind.roofline


def _time(device: Device, timer: Any, cases: Sequence[Case]) -> list[Timing | None]:
    measured = timer.time(cases, lambda: None)
    return [_with_launches(measured[case]) if case in measured else None for case in cases]


def _with_launches(timing: Timing) -> Timing:
    """Count the time to launch the kernels as the device's, since it is spent on the host and not here."""
    stretch = max(1.0, timing.host_s / max(timing.forward_s + timing.backward_s, 1e-9))
    return Timing(stretch * timing.forward_s, stretch * timing.backward_s)


def _link_within_host(device: Device, other: str) -> Link:
    return probe_links([device, present(other)])[0][1]
