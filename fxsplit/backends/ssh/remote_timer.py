"""Measures a remote device, by running the usual timers on its host, and the link to it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from types import MethodType

from cost_models.catalogue import Card
from cost_models.compute import Roofline
from cost_models.link import Link
from fxsplit.backends.local import present
from fxsplit.backends.ssh.stream import Stream, stream_at
from fxsplit.devices import Device
from fxsplit.measure.cases import Case
from fxsplit.measure.links import probe_links
from fxsplit.measure.timing import Timer, timers_for
from fxsplit.measure.timing_cache import Timing

_CASES_PER_CALL = 64
#: A slow link carries only the first probe. The large one is sent twice, since TCP starts slowly.
_PROBE_BYTES = (128 << 10, 2 << 20, 2 << 20)
_ENOUGH_S = 0.5
#: Each call that is in flight needs a connection, and opening one takes several round trips.
_CONNECTIONS = 16


class RemoteTimer(Timer):
    def __init__(self, device: Device, stream: Stream) -> None:
        self._stream, self._timer = stream, stream.apply(_timer)
        super().__init__(device, stream.evaluate(_figures, held=[self._timer]))

    def time(self, cases: Sequence[Case]) -> Iterator[Timing | None]:
        for start in range(0, len(cases), _CASES_PER_CALL):
            chunk = cases[start : start + _CASES_PER_CALL]
            # A method would bring the user's layer with it.
            portable = [case for case in chunk if not isinstance(case.target, MethodType)]
            timings = dict(zip(portable, self._stream.evaluate(_time, portable, held=[self._timer]), strict=True))
            yield from map(timings.get, chunk)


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


def _timer(device: Device) -> Timer:
    return timers_for([device])[0]


def _figures(device: Device, timer: Timer) -> Card | Roofline:
    return timer.figures


def _time(device: Device, timer: Timer, cases: Sequence[Case]) -> list[Timing | None]:
    return [timing and _with_launches(timing) for timing in timer.time(cases)]


def _with_launches(timing: Timing) -> Timing:
    """Count the time to launch the kernels as the device's, since it is spent on the host and not here."""
    stretch = max(1.0, timing.host_s / max(timing.forward_s + timing.backward_s, 1e-9))
    return Timing(stretch * timing.forward_s, stretch * timing.backward_s)


def _link_within_host(device: Device, other: str) -> Link:
    return probe_links([device, present(other)])[0][1]
