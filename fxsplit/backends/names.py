"""The devices that users name, each with its backend."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cost_models.catalogue import Card, Catalogue, CatalogueError
from fxsplit.backends.local import is_torch_device, present, spelling, used_together
from fxsplit.backends.ssh.address import is_remote, parse_address
from fxsplit.backends.ssh.backend import open_remote
from fxsplit.devices import CPU, Backend, Device
from fxsplit.errors import FxsplitError

MAX_DEVICES = 64


@dataclass(frozen=True)
class Catalogued(Backend):
    """A card that is planned for, but is not here."""

    card: Card

    def free_bytes(self) -> int:
        return self.card.memory_bytes


def parse_devices(named: Any, catalogue: Catalogue | None = None) -> tuple[Device, ...]:
    """Devices from a list or a comma-separated string. With a ``catalogue``, they may be cards that are not here."""
    items = _visible() if named is None else listed(named)
    devices: list[Device] = []
    addresses = [parse_address(item) for item in items[: MAX_DEVICES + 1] if is_remote(item)]
    for item in items:
        if is_remote(item):
            devices.append(open_remote(parse_address(item), addresses))
        elif catalogue is not None and not is_torch_device(item):
            devices += _from_catalogue(str(item), catalogue, devices)
        else:
            devices.append(present(item))
    if not 0 < len(devices) <= MAX_DEVICES:
        raise FxsplitError(
            f'devices must name 1 to {MAX_DEVICES} devices, such as ["cuda:0", "cuda:1"]; got {len(devices)}.'
        )
    return used_together(devices)


def listed(value: Any) -> list[Any]:
    """An option that is one item, a collection, or a string of comma-separated items."""
    if isinstance(value, str):
        return [item.strip() for item in re.split("[,;]", value) if item.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, torch.nn.Module) else [value]


def find(name: Any, devices: Sequence[Device], option: str) -> list[Device]:
    """The devices that an option's ``name`` stands for. Without an index it is all of that type."""
    text = str(parse_address(name)) if is_remote(name) else spelling(name)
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


def _from_catalogue(text: str, catalogue: Catalogue, earlier: Sequence[Device]) -> list[Device]:
    """The cards that ``text`` names, such as ``"2x Titan Xp"``, numbered after the ``earlier`` devices."""
    try:
        cards = catalogue.cards(text)
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    first = sum(device.card == cards[0] for device in earlier)
    return [Device(f"{card.key}:{first + index}", CPU, Catalogued(card), card=card) for index, card in enumerate(cards)]


def _visible() -> list[Any]:
    return list(range(torch.accelerator.device_count() if torch.accelerator.is_available() else 0)) or ["cpu"]
