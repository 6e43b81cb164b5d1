"""The devices that users name, and whether this machine can drive them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch

from cost_models.catalogue import Card, Catalogue, CatalogueError
from fxsplit.errors import FxsplitError
from fxsplit.remote.address import is_remote, parse_address
from fxsplit.remote.stream import Stream, open_stream

MAX_DEVICES = 64
CPU = torch.device("cpu")

#: The share of free memory that plans leave for fragmentation, and for the pools of the streams that copy.
_RESERVE = 0.05
#: What CUDA may take after planning, however small the card: kernels that load at their first use, a cuBLAS workspace
#: for each thread and stream, and NCCL's buffers. At most a quarter of what is free is left for that.
_CUDA_RESERVE_BYTES = 512 << 20

_PASCAL = (
    "Maxwell, Pascal and Volta cards, such as the Titan Xp, need a CUDA 12.6 build of torch 2.14 or older: "
    'pip install "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


@dataclass(frozen=True)
class Device:
    """
    Attributes:
        location: Where its tensors live. CPU workers all share the host's memory.
        threads: A CPU worker's share of the cores; 0 for an accelerator.
        card: Set for hardware from the catalogue, which is planned for but not present.
        remote: Set for a device of another machine. Here it is like a CPU worker with a location of its own.
    """

    name: str
    location: torch.device
    threads: int = 0
    card: Card | None = None
    remote: Stream | None = field(default=None, compare=False)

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
        if self.card is not None:
            return self.card.memory_bytes
        if self.remote is not None:
            return self.remote.ask("free_bytes")
        if self.location.type in ("cpu", "mps"):
            return int(psutil.virtual_memory().available)
        cached = torch.accelerator.memory_reserved(self.location) - torch.accelerator.memory_allocated(self.location)
        return torch.accelerator.get_memory_info(self.location)[0] + cached

    def total_bytes(self) -> int:
        """Of another machine's device, only what is free is known."""
        if self.card is not None or self.remote is not None:
            return self.free_bytes()
        if self.location.type in ("cpu", "mps"):
            return int(psutil.virtual_memory().total)
        return torch.accelerator.get_memory_info(self.location)[1]

    def less_reserve(self, free_bytes: float) -> float:
        """How much of ``free_bytes`` a plan may fill, whatever ``max_memory`` says."""
        is_cuda = self.card is not None or self.location.type == "cuda"
        return free_bytes - max(_RESERVE * free_bytes, min(_CUDA_RESERVE_BYTES, free_bytes / 4) if is_cuda else 0)


#: This machine's own memory, where streamed weights live.
HOST = Device("cpu", CPU)


def made_current(location: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make an accelerator this thread's current device for a while. For the CPU, do nothing."""
    return torch.accelerator.device_index(None if location.type == "cpu" else location.index)


def parse_devices(named: Any, catalogue: Catalogue | None = None) -> tuple[Device, ...]:
    """Devices from a list or a comma-separated string. With a ``catalogue``, they may be cards that are not here."""
    items = _visible() if named is None else listed(named)
    devices: list[Device] = []
    addresses = [parse_address(item) for item in items[: MAX_DEVICES + 1] if is_remote(item)]
    for item in items:
        if is_remote(item):
            stream = open_stream(parse_address(item), addresses)
            devices.append(Device(str(stream.address), stream.location, threads=1, remote=stream))
        elif catalogue is not None and (_is_card_number(item) or not _is_torch_device(item)):
            devices += _from_catalogue(str(item), catalogue, devices)
        else:
            devices.append(_present(item))
    if not 0 < len(devices) <= MAX_DEVICES:
        raise FxsplitError(
            f'devices must name 1 to {MAX_DEVICES} devices, such as ["cuda:0", "cuda:1"]; got {len(devices)}.'
        )
    names = [device.name for device in devices]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise FxsplitError(f"devices names {repeated} twice. List each once: the planner may give it several stages.")
    if len({device.card is None for device in devices}) > 1:
        raise FxsplitError(f"devices mixes real and catalogue hardware: {', '.join(names)}. Use one or the other.")
    workers = sum(device.threads for device in devices if not device.remote)
    share = max(1, min(torch.get_num_threads(), os.cpu_count() or 1) // max(workers, 1))
    return tuple(replace(device, threads=share) if device.threads else device for device in devices)


def listed(value: Any) -> list[Any]:
    """An option that is one item, a collection, or a string of comma-separated items."""
    if isinstance(value, str):
        return [item.strip() for item in re.split("[,;]", value) if item.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, torch.nn.Module) else [value]


def find(name: Any, devices: Sequence[Device], option: str) -> list[Device]:
    """The devices that an option's ``name`` stands for. Without an index it is all of that type."""
    text = _spelling(name)
    found = [device for device in devices if device.name == text]
    found = found or [device for device in devices if device.name.rpartition(":")[0] == text]
    card, _, index = (part.strip() for part in str(name).partition(":"))
    called = [device for device in devices if device.card and device.card.is_called(card)]
    found = found or [device for device in called if index in ("", device.name.rpartition(":")[2])]
    if not found:
        raise FxsplitError(
            f"{option} names {name}, which is not in devices: {', '.join(each.name for each in devices)}."
        )
    return found


def trace_device(devices: Sequence[Device]) -> torch.device:
    """Where the unsplit model would run. Autocast and the model's own checks of the device follow it."""
    # Cards from the catalogue need no GPU, but under CUDA's autocast there is one.
    if devices[0].card and torch.is_autocast_enabled("cuda"):
        return torch.device("cuda", 0)
    return next((device.location for device in devices if device.is_accelerator), CPU)


def _visible() -> list[Any]:
    return list(range(torch.accelerator.device_count() if torch.accelerator.is_available() else 0)) or ["cpu"]


def _spelling(name: Any) -> str:
    if is_remote(name):
        return str(parse_address(name))
    if isinstance(name, int) or str(name).strip().isdigit():
        accelerator = torch.accelerator.current_accelerator()
        return f"{accelerator.type if accelerator else 'cuda'}:{int(name)}"
    return "".join(str(name).split()).lower()


def _is_card_number(name: Any) -> bool:
    """Such as 3090, which no machine has as an index."""
    return re.fullmatch(r"\d{4,}", str(name).strip()) is not None


def _is_torch_device(name: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(torch.device(_spelling(name)))
    return False


def _present(name: Any) -> Device:
    if _is_card_number(name) or not _is_torch_device(name):
        raise FxsplitError(
            f'{name!r} is not a device. Write devices as torch does, such as "cuda:0" or "cpu:1". '
            "To plan for cards that are not here, use fxsplit.plan or fxsplit explain."
        )
    device = torch.device(_spelling(name))
    if device.type == "cpu":
        return Device(str(device), CPU, threads=1)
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
    return Device(str(device), device)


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


def _from_catalogue(text: str, catalogue: Catalogue, earlier: Sequence[Device]) -> list[Device]:
    try:
        cards = catalogue.cards(text)
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    first = sum(device.card == cards[0] for device in earlier)
    return [Device(f"{card.key}:{first + index}", CPU, card=card) for index, card in enumerate(cards)]
