"""A device, and the backend that drives it. The passes know the backends only by these protocols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch import nn

if TYPE_CHECKING:
    from torch.fx import Node

    from cost_models.catalogue import Card
    from cost_models.link import Link
    from fxsplit.lower.partition import Place
    from fxsplit.measure.timing import Timer
    from fxsplit.runtime.stage_graph import StageFunction, StageGraph
    from fxsplit.weights import Source, Weights

CPU = torch.device("cpu")

#: The share of free memory that plans leave for fragmentation, and for the pools of the streams that copy.
_RESERVE = 0.05
#: What CUDA may take after planning, however small the card: kernels that load at their first use, a cuBLAS workspace
#: for each thread and stream, and NCCL's buffers. At most a quarter of what is free is left for that.
_CUDA_RESERVE_BYTES = 512 << 20

#: For each parameter, its state in each optimizer, and whether that optimizer counts its steps on the device.
States = Mapping[torch.Tensor, Sequence[tuple[dict[str, Any], bool]]]


class Backend(Protocol):
    """What differs between accelerators, CPU workers, cards from the catalogue and devices of other machines."""

    def free_bytes(self) -> int:
        """What could still be allocated."""

    def total_bytes(self) -> int:
        """The memory of which ``max_memory`` can name a share."""

    def timer(self, device: Device, earlier: Sequence[Timer]) -> Timer:
        """What times ops on ``device``. It may be one of the ``earlier`` devices', if they are equally fast."""

    def runner(self, stage: StageGraph, places: Mapping[Node, Place]) -> StageFunction:
        """What runs a lowered stage. ``places`` are those of all the program's ops."""


class Arriving(Protocol):
    """A tensor that may still be on its way."""

    def open(self) -> torch.Tensor:
        """The tensor, safe to use on its device."""


@runtime_checkable
class RemoteBackend(Backend, Protocol):
    """A backend in another process, which torch cannot copy to, and which has none of the user's code."""

    @property
    def address(self) -> str:
        """The device's name."""

    def link(self, source: Device, target: Device) -> Link:
        """Measure a link with this device at one end."""

    def send(self, tensor: torch.Tensor, location: torch.device) -> Arriving:
        """Start a copy to or from this device. No gradient flows back."""

    def transfer(self, tensor: torch.Tensor, location: torch.device) -> torch.Tensor:
        """Copy to or from this device, differentiably."""

    def relocate(self, model: nn.Module, targets: Mapping[torch.Tensor, torch.device], states: States) -> None:
        """Do the part of a move that crosses machines. What comes back to this one is left on its CPU."""

    def open_weights(
        self, model: nn.Module, source: Source, allowed: Callable[[str], Sequence[Device]]
    ) -> contextlib.AbstractContextManager[Weights]:
        """``Weights.open``, where each machine reads what it will hold. ``allowed`` gives a weight's devices."""


#: The backend of each location that stands for a device of another machine.
REMOTES: dict[torch.device, RemoteBackend] = {}


class StandIn(torch.Tensor):
    """A tensor whose values a remote backend holds."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class gives it no behaviour of its own."""
    return type(tensor) in (torch.Tensor, nn.Parameter) or isinstance(tensor, StandIn)


@dataclass(frozen=True)
class Device:
    """
    Attributes:
        location: Where its tensors live. CPU workers all share the host's memory.
        threads: A CPU worker's share of the cores; 0 for an accelerator.
        card: Set for hardware from the catalogue, which is planned for but not present.
    """

    name: str
    location: torch.device
    backend: Backend = field(compare=False)
    threads: int = 0
    card: Card | None = None

    @cached_property
    def remote(self) -> RemoteBackend | None:
        """Set for a device of another machine. Here it is like a CPU worker with a location of its own."""
        return self.backend if isinstance(self.backend, RemoteBackend) else None

    @property
    def is_accelerator(self) -> bool:
        return self.location.type != "cpu"

    @property
    def takes_loads(self) -> bool:
        """Whether weights can be streamed to it. That needs memory of its own, on this machine."""
        return self.card is not None or self.location.type not in ("cpu", "mps")

    @property
    def label(self) -> str:
        """The hardware's name, which alone does not tell its speed."""
        if not self.is_accelerator:
            return f"{torch.backends.cpu.get_cpu_capability()} cpu, {self.threads} threads"
        name_of = getattr(torch.get_device_module(self.location), "get_device_name", None)
        return name_of(self.location) if name_of else self.location.type

    def free_bytes(self) -> int:
        return self.backend.free_bytes()

    def total_bytes(self) -> int:
        return self.backend.total_bytes()

    def less_reserve(self, free_bytes: float) -> float:
        """How much of ``free_bytes`` a plan may fill, whatever ``max_memory`` says."""
        is_cuda = self.card is not None or self.location.type == "cuda"
        return free_bytes - max(_RESERVE * free_bytes, min(_CUDA_RESERVE_BYTES, free_bytes / 4) if is_cuda else 0)


def made_current(location: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make an accelerator this thread's current device for a while. For the CPU, do nothing."""
    return torch.accelerator.device_index(None if location.type == "cpu" else location.index)


def trace_device(devices: Sequence[Device]) -> torch.device:
    """Where the unsplit model would run. Autocast and the model's own checks of the device follow it."""
    # Cards from the catalogue need no GPU, but under CUDA's autocast there is one.
    if devices[0].card and torch.is_autocast_enabled("cuda"):
        return torch.device("cuda", 0)
    return next((device.location for device in devices if device.is_accelerator), CPU)
