"""All that the rest of fxsplit sees of a device on another machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from fxsplit.backends.ssh import relocation, remote_copies, remote_timer, weights
from fxsplit.backends.ssh.address import Address
from fxsplit.backends.ssh.optimizer_hooks import watch_optimizers
from fxsplit.backends.ssh.remote_stage import RemoteStage
from fxsplit.backends.ssh.stream import Stream, open_stream
from fxsplit.backends.ssh.tensor import RemoteParameter, RemoteTensor
from fxsplit.backends.ssh.worker import Worker
from fxsplit.devices import Backend, Device, register_location
from fxsplit.lower.partition import Place
from fxsplit.lower.stage import GraphRunner
from fxsplit.measure.timing import MeasuredElsewhere, Timer
from fxsplit.runtime.stage_graph import StageFunction, StageGraph


def open_remote(address: Address, neighbours: Sequence[Address]) -> Device:
    """Connect to a device. ``neighbours`` are all the remote devices of one model."""
    watch_optimizers()
    stream = open_stream(address, neighbours, Worker)
    register_location(stream.location, backend := Ssh(stream))
    return Device(str(address), stream.location, backend, threads=1)


@dataclass(frozen=True)
class Ssh(Backend, MeasuredElsewhere, GraphRunner):
    """To the runtime, such a device is like a CPU worker with a location of its own."""

    stream: Stream

    runs_python = False
    tensor_types = (RemoteTensor, RemoteParameter)
    link = staticmethod(remote_timer.link_between)
    send = staticmethod(remote_copies.send)
    transfer = staticmethod(remote_copies.transfer)
    relocate = staticmethod(relocation.relocate)
    open_weights = staticmethod(weights.open_weights)

    def free_bytes(self) -> int:
        return self.stream.ask("free_bytes")

    def timer(self, device: Device) -> Timer:
        return remote_timer.RemoteTimer(device, self.stream)

    def runner(self, stage: StageGraph, places: Mapping[Node, Place]) -> StageFunction:
        return RemoteStage(stage, places, self.stream)
