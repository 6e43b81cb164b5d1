"""All that the rest of fxsplit sees of a device on another machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from fxsplit.devices import REMOTES, Device
from fxsplit.lower.partition import Place
from fxsplit.measure.timing import Timer
from fxsplit.remote import placement, probes, transfers, weights
from fxsplit.remote.address import Address
from fxsplit.remote.optimizers import watch_optimizers
from fxsplit.remote.stage import RemoteStage
from fxsplit.remote.stream import Stream, open_stream
from fxsplit.remote.worker import Worker
from fxsplit.runtime.stage import StageFunction, StageGraph


def open_remote(address: Address, neighbours: Sequence[Address]) -> Device:
    """Connect to a device. ``neighbours`` are all the remote devices of one model."""
    watch_optimizers()
    stream = open_stream(address, neighbours, Worker)
    REMOTES[stream.location] = backend = Ssh(stream)
    return Device(backend.address, stream.location, backend, threads=1)


@dataclass(frozen=True)
class Ssh:
    """A ``RemoteBackend``."""

    stream: Stream

    link = staticmethod(probes.link_between)
    send = staticmethod(transfers.send)
    transfer = staticmethod(transfers.transfer)
    relocate = staticmethod(placement.relocate)
    open_weights = staticmethod(weights.open_weights)

    @property
    def address(self) -> str:
        return str(self.stream.address)

    def free_bytes(self) -> int:
        return self.stream.ask("free_bytes")

    def total_bytes(self) -> int:
        """Only what is free is known."""
        return self.free_bytes()

    def timer(self, device: Device, earlier: Sequence[Timer]) -> Timer:
        return probes.RemoteTimer(self.stream)

    def runner(self, stage: StageGraph, places: Mapping[Node, Place]) -> StageFunction:
        return RemoteStage(stage, places, self.stream)
