"""The options of ``fxsplit.plan`` or ``fxsplit.distributed.plan`` that the flags stand for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from fxsplit.backends.names import parse_devices
from fxsplit.cli.flags import Flags
from fxsplit.errors import FxsplitError, suggestion
from fxsplit.options import load_catalogue


def settings_of(flags: Flags) -> dict[str, Any]:
    """All but ``link`` and ``catalogue``, which are passed as they are."""
    named, limits = ",".join(flags.devices) if flags.devices else None, flags.max_memory or ()
    devices = parse_devices(named, load_catalogue(flags.catalogue))
    if flags.link and not devices[0].card:
        raise FxsplitError("--link is for cards from the catalogue. The links between real devices are measured.")
    shared = {
        "devices": named,
        "microbatches": flags.microbatches,
        "split_at": ",".join(flags.split_at) if flags.split_at else None,
        "keep_together": ",".join(flags.keep_together or ()),
        "optimizer": _optimizer(flags.optimizer),
        "recompute": {"auto": "auto", "on": True, "off": False}[flags.recompute],
    }
    if flags.job:
        return shared | flags.job | {"max_memory": limits[-1] if limits else None}
    for_all = {device.name: limit for limit in limits if "=" not in limit for device in devices}
    return shared | {
        "objective": flags.objective,
        "max_memory": for_all | _pairs("--max-memory", "DEVICE=SIZE", [each for each in limits if "=" in each]),
        "pin": _pairs("--pin", "MODULE=DEVICE", flags.pin or ()),
        "offload": flags.offload,
        "shard": {"on": True, "off": False}.get(flags.shard, "auto"),
    }


def _pairs(flag: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    """Also reads ``a=x,b=y`` as two pairs, and ``a=x,y`` as one."""
    items = [item for text in texts for item in re.split(r",(?=[^,=]+=)", text)]
    pairs = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items)}
    if not all(key and value for key, value in pairs.items()):
        raise FxsplitError(f"Write each {flag} as {form}.")
    return pairs


def _optimizer(name: str) -> type[torch.optim.Optimizer]:
    known = {key.lower(): each for key, each in vars(torch.optim).items() if key[0].isupper() and key != "Optimizer"}
    name = name.strip().lower().removeprefix("torch.optim.")
    if name not in known:
        raise FxsplitError(f"torch.optim has no optimizer called {name!r}.{suggestion(name, known)}")
    return known[name]
