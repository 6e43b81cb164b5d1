"""Probes each link's latency and bandwidth, and that a copy over it arrives intact."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import torch

from cost_models.catalogue import Catalogue, CatalogueError
from cost_models.link import SHARED_MEMORY, Link
from fxsplit.devices import Device, made_current
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import signals_deferred
from fxsplit.measure.probes import or_latest
from fxsplit.measure.timing import MeasuredElsewhere
from fxsplit.runtime.transfers import send

_SMALL_BYTES = 256
_MAX_BYTES = 16 << 20
_ENOUGH_S = 2e-3


def probe_links(
    devices: Sequence[Device], catalogue: Catalogue | None = None, link: str | None = None
) -> tuple[tuple[Link, ...], ...]:
    """``links[a][b]`` leads from device a to device b."""
    if link is not None and not devices[0].card:
        raise FxsplitError(f"link={link!r} describes catalogue devices. Real links are measured, so leave it out.")
    return tuple(tuple(_link(a, b, catalogue, link) for b in devices) for a in devices)


def probe_host_links(host: Device, devices: Sequence[Device], catalogue: Catalogue | None) -> tuple[Link | None, ...]:
    """From the host's pinned memory to each device that weights can be streamed to."""

    def link_to(device: Device) -> Link:
        if catalogue and device.card:
            return catalogue.link(None, device.card, device.card)
        return or_latest(lambda: _probe(host, device, pinned=True), host, device, pinned=True)

    return tuple(link_to(device) if device.takes_loads else None for device in devices)


def _link(source: Device, target: Device, catalogue: Catalogue | None, name: str | None) -> Link:
    if source is not target and catalogue and source.card and target.card:
        try:
            return catalogue.link(name, source.card, target.card)
        except CatalogueError as error:
            raise FxsplitError(str(error)) from None
    if source.location == target.location:
        return SHARED_MEMORY
    for backend in source.backend, target.backend:
        if isinstance(backend, MeasuredElsewhere):
            return backend.link(source, target)
    return or_latest(lambda: _probe(source, target, pinned=False), source, target)


def _probe(source: Device, target: Device, *, pinned: bool) -> Link:
    """Time copies between two devices of this process. With ``pinned``, they start in the host's pinned memory."""
    limit_bytes = min(_MAX_BYTES, source.free_bytes() // 4, target.free_bytes() // 4)
    small = large = _SMALL_BYTES, _copy_s(source, target, _SMALL_BYTES, pinned)
    while large is small or (large[1] - small[1] < _ENOUGH_S and 8 * large[0] <= limit_bytes):
        large = 8 * large[0], _copy_s(source, target, 8 * large[0], pinned)
    return Link.through(small, large)


def _copy_s(source: Device, target: Device, size_bytes: int, pinned: bool) -> float:
    pattern = torch.arange(1, size_bytes // 4 + 1, dtype=torch.int32, device="cpu")
    timed = source if source.is_accelerator else target
    best_s = float("inf")
    with signals_deferred(), made_current(target.location if target.is_accelerator else source.location):
        tensor = pattern.to(source.location)
        with contextlib.suppress(RuntimeError):  # The system may pin nothing.
            tensor = tensor.pin_memory() if pinned else tensor
        for _ in range(3):
            torch.accelerator.synchronize(timed.location)
            began = time.perf_counter()
            copy = tensor.to(target.location, non_blocking=True) if pinned else send(tensor, target.location).open()
            done = torch.accelerator.current_stream().record_event() if target.is_accelerator else None
            # Polling sees the end sooner than a wait, which may sleep.
            while done is not None and not done.query():
                pass
            best_s = min(best_s, time.perf_counter() - began)
    if not torch.equal(copy.cpu(), pattern):
        raise FxsplitError(
            f"A copy from {source.name} to {target.name} arrived damaged, so results would be wrong. "
            "Broken peer-to-peer copies are a known fault of some boards: turn off IOMMU or PCIe ACS in the "
            "BIOS, update the driver, or leave one of these devices out."
        )
    return best_s
