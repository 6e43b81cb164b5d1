"""A device, and the backend that drives it. The rest of fxsplit knows backends only by the class ``Backend``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from cost_models.catalogue import Card
from fxsplit.devices import torch_copies
from fxsplit.devices.torch_copies import made_current as made_current
from fxsplit.weights import Source, Weights
from fxsplit.weights.origins import FileBacked

CPU = torch.device("cpu")

#: The share of free memory that plans leave for fragmentation, and for the pools of the streams that copy.
_RESERVE = 0.05
#: What CUDA may take after planning, however small the card: kernels that load at their first use, a cuBLAS workspace
#: for each thread and stream, and NCCL's buffers. At most a quarter of what is free is left for that.
_CUDA_RESERVE_BYTES = 512 << 20

#: For each parameter, its state in each optimizer, and whether that optimizer counts its steps on the device.
States = Mapping[torch.Tensor, Sequence[tuple[dict[str, Any], bool]]]


class Arriving(Protocol):
    """A tensor that may still be on its way."""

    def open(self) -> torch.Tensor:
        """The tensor, safe to use on its device."""


class Backend:
    """What differs between kinds of device. The defaults suit one that torch drives in this process.

    A backend whose device is not in this process also implements ``MeasuredElsewhere`` and ``GraphRunner``, which
    belong to the passes that use them.
    """

    #: Whether the device can run any Python of this process: the user's code, a closure, or ``torch.compile``'s output.
    #: If not, it runs only stage graphs of ATen ops.
    runs_python = True
    #: The classes of the device's ordinary tensors.
    tensor_types: tuple[type, ...] = (torch.Tensor, nn.Parameter, FileBacked)

    def free_bytes(self) -> int:
        """What could still be allocated."""
        raise NotImplementedError

    def total_bytes(self) -> int:
        """The memory of which ``max_memory`` can name a share. For some devices, only what is free is known."""
        return self.free_bytes()

    def open_weights(
        self, model: nn.Module, source: Source, allowed: Callable[[str], Sequence[Device]]
    ) -> contextlib.AbstractContextManager[Weights]:
        """``Weights.open`` for a model that uses this device. ``allowed`` gives the devices that a weight may go to."""
        return Weights.open(model, source)

    def send(self, tensor: torch.Tensor, location: torch.device) -> Arriving:
        """Start a copy to or from this device. No gradient flows back."""
        return torch_copies.send(tensor, location)

    def transfer(self, tensor: torch.Tensor, location: torch.device) -> torch.Tensor:
        """Copy to or from this device, differentiably."""
        return torch_copies.transfer(tensor, location)

    def relocate(self, model: nn.Module, targets: Mapping[torch.Tensor, torch.device], states: States) -> None:
        """Do the part of a move of weights that ``tensor.to`` cannot, after which that can finish it."""


_TORCH = Backend()
_REGISTERED: dict[torch.device, Backend] = {}


def register_location(location: torch.device, backend: Backend) -> None:
    """Have ``backend`` handle the tensors at a location that torch cannot copy to."""
    _REGISTERED[location] = backend


def backend_at(*locations: torch.device) -> Backend:
    """The backend that can copy, move and load tensors across all of ``locations``."""
    for location in locations if _REGISTERED else ():
        if location in _REGISTERED:
            return _REGISTERED[location]
    return _TORCH


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class gives it no behaviour of its own."""
    return type(tensor) in _TORCH.tensor_types or type(tensor) in backend_at(tensor.device).tensor_types


@dataclass(frozen=True)
class Device:
    """One entry of the option ``devices``.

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

    @property
    def is_cpu_worker(self) -> bool:
        """Whether it is a share of this machine's cores."""
        return self.threads > 0 and self.location == CPU

    @property
    def is_accelerator(self) -> bool:
        return self.location.type != "cpu"

    @property
    def takes_loads(self) -> bool:
        """Whether weights can be streamed to it. That needs memory of its own, on this machine."""
        return self.card is not None or self.location.type not in ("cpu", "mps")

    def free_bytes(self) -> int:
        return self.backend.free_bytes()

    def total_bytes(self) -> int:
        return self.backend.total_bytes()

    def less_reserve(self, free_bytes: float) -> float:
        """How much of ``free_bytes`` a plan may fill, whatever ``max_memory`` says."""
        is_cuda = self.card is not None or self.location.type == "cuda"
        return free_bytes - max(_RESERVE * free_bytes, min(_CUDA_RESERVE_BYTES, free_bytes / 4) if is_cuda else 0)


def trace_device(devices: Sequence[Device]) -> torch.device:
    """Where the unsplit model would run. Autocast and the model's own checks of the device follow it."""
    # Cards from the catalogue need no GPU, but under CUDA's autocast there is one.
    if devices[0].card and torch.is_autocast_enabled("cuda"):
        return torch.device("cuda", 0)
    return next((device.location for device in devices if device.is_accelerator), CPU)
