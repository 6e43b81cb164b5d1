"""This machine's accelerators and CPU workers."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxsplit.backends import host_memory
from fxsplit.devices import CPU, Backend, Device
from fxsplit.errors import FxsplitError

_PASCAL = (
    "Maxwell, Pascal and Volta cards, such as the Titan Xp, need a CUDA 12.6 build of torch 2.14 or older: "
    'pip install "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


class HostMemory(Backend):
    """CPU workers, and accelerators that share the host's memory."""

    free_bytes = staticmethod(host_memory.free_bytes)
    total_bytes = staticmethod(host_memory.total_bytes)


@dataclass(frozen=True)
class Accelerator(Backend):
    location: torch.device

    def free_bytes(self) -> int:
        statistics = torch.accelerator.memory_stats(self.location)
        reserved, allocated = (statistics.get(f"{kind}_bytes.all.current", 0) for kind in ("reserved", "allocated"))
        return torch.accelerator.get_memory_info(self.location)[0] + reserved - allocated

    def total_bytes(self) -> int:
        return torch.accelerator.get_memory_info(self.location)[1]


#: This machine's own memory, where streamed weights live.
HOST = Device("cpu", CPU, HostMemory())


def present(name: Any) -> Device:
    """The device of this machine that ``name`` stands for."""
    if not is_torch_device(name):
        raise FxsplitError(
            f'{name!r} is not a device. Write devices as torch does, such as "cuda:0" or "cpu:1". '
            "To plan for cards that are not here, use fxsplit.plan or fxsplit explain."
        )
    device = torch.device(spelling(name))
    if device.type == "cpu":
        return Device(str(device), CPU, HostMemory(), threads=1)
    device = torch.device(device.type, device.index or 0)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.index >= count:
        hint = f" Check the driver with nvidia-smi. {_PASCAL}" if device.type == "cuda" and not count else ""
        raise FxsplitError(
            f"{device} is not available: torch {torch.__version__} finds {count} {device.type} devices. "
            f'Name others, or "cpu:0,cpu:1" for two CPU workers.{hint}'
        )
    if device.type == "cuda":
        _check_architecture(device)
    return Device(str(device), device, HostMemory() if device.type == "mps" else Accelerator(device))


def used_together(devices: Sequence[Device]) -> tuple[Device, ...]:
    """The devices of one model, with this machine's cores shared among its CPU workers."""
    names = [device.name for device in devices]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise FxsplitError(f"devices names {repeated} twice. List each once: the planner may give it several stages.")
    if len({device.card is None for device in devices}) > 1:
        raise FxsplitError(f"devices mixes real and catalogue hardware: {', '.join(names)}. Use one or the other.")
    workers = sum(device.is_cpu_worker for device in devices)
    share = max(1, min(torch.get_num_threads(), os.cpu_count() or 1) // max(workers, 1))
    return tuple(replace(device, threads=share) if device.threads else device for device in devices)


def spelling(name: Any) -> str:
    """``name`` as torch would write it. A number is the index of an accelerator."""
    if isinstance(name, int) or str(name).strip().isdigit():
        accelerator = torch.accelerator.current_accelerator()
        return f"{accelerator.type if accelerator else 'cuda'}:{int(name)}"
    return "".join(str(name).split()).lower()


def is_torch_device(name: Any) -> bool:
    """A number such as 3090 is a card, since no machine has it as an index."""
    with contextlib.suppress(RuntimeError):
        return not re.fullmatch(r"\d{4,}", str(name).strip()) and bool(torch.device(spelling(name)))
    return False


def _check_architecture(device: torch.device) -> None:
    """CUDA lists a card even if this build has no kernels for it, and fails only at the first launch."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in built
    ):
        fix = _PASCAL if (major, minor) < (7, 5) else "Install a build of torch for a newer CUDA."
        raise FxsplitError(
            f"torch {torch.__version__} cannot drive {device}, a {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}): it was built for {', '.join(torch.cuda.get_arch_list())}. {fix}"
        )
