"""The flags of ``fxsplit explain``, and the options of ``fxsplit.plan`` that they stand for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.backends.names import parse_devices
from fxsplit.cli.example_inputs import dtype_called
from fxsplit.cli.failures import suggestion
from fxsplit.errors import FxsplitError
from fxsplit.options import load_catalogue


@dataclass(frozen=True)
class Flags:
    """The flags that affect planning, as they were typed."""

    devices: Sequence[str]
    inputs: Sequence[str]
    batch: int | None
    seq: int | None
    inference: bool
    generate: int | None
    lora: int | None
    quantize: str | None
    dtype: str | None
    objective: str
    max_memory: Sequence[str]
    microbatches: str
    split_at: Sequence[str]
    pin: Sequence[str]
    keep_together: Sequence[str]
    optimizer: str
    recompute: str
    offload: bool
    link: str | None
    catalogue: str | None
    nodes: int | None
    network: str | None
    mesh: str | None

    @property
    def is_for_a_job(self) -> bool:
        return bool(self.nodes or self.network or self.mesh)

    def __post_init__(self) -> None:
        if self.inputs and (self.batch or self.seq):
            raise FxsplitError("Give either --input, or --batch and --seq, not both.")
        if self.generate and self.is_for_a_job:
            raise FxsplitError("A job of many ranks does not generate. Leave out --nodes, --network and --mesh.")


def options_of(flags: Flags) -> dict[str, Any]:
    return _job_options(flags) if flags.is_for_a_job else _options(flags)


def in_terms_of_flags(advice: str) -> str:
    """Advice that names options of ``fxsplit.compile``, for the command line."""
    advice = re.sub(r"`(\w+)`", lambda match: f"--{match[1].replace('_', '-')}", advice)
    return re.sub(
        r'\b(\w+)=(?:True\b|"?(?:torch\.optim\.)?(\w+)"?)', lambda m: f"--{m[1]} {m[2] or ''}".strip(), advice
    )


def _options(flags: Flags) -> dict[str, Any]:
    named = ",".join(flags.devices) if flags.devices else None
    # A wrong name is refused now, not after the model has been built.
    devices = parse_devices(named, load_catalogue(flags.catalogue))
    if flags.link and not devices[0].card:
        raise FxsplitError("--link is for cards from the catalogue. The links between real devices are measured.")
    limits = flags.max_memory or ()
    for_all = {device.name: limit for limit in limits if "=" not in limit for device in devices}
    return {
        "devices": named,
        "objective": flags.objective,
        "max_memory": for_all | _pairs("--max-memory", "DEVICE=SIZE", [each for each in limits if "=" in each]),
        "microbatches": flags.microbatches,
        "split_at": ",".join(flags.split_at) if flags.split_at else None,
        "pin": _pairs("--pin", "MODULE=DEVICE", flags.pin or ()),
        "keep_together": ",".join(flags.keep_together or ()),
        "optimizer": _optimizer(flags.optimizer),
        "recompute": {"auto": "auto", "on": True, "off": False}[flags.recompute],
        "offload": flags.offload,
        "link": flags.link,
        "catalogue": flags.catalogue,
    }


def _job_options(flags: Flags) -> dict[str, Any]:
    if flags.pin or flags.offload or flags.objective != "time" or any("=" in each for each in flags.max_memory or ()):
        raise FxsplitError(
            "A job of many ranks takes no --pin, no --objective, no --offload, and one --max-memory for all ranks."
        )
    options = {name: value for name, value in _options(flags).items() if name not in ("pin", "objective", "offload")}
    job = {name: value for name in ("nodes", "network", "mesh") if (value := getattr(flags, name))}
    return options | job | {"max_memory": flags.max_memory[-1] if flags.max_memory else None}


def _pairs(flag: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    """Also reads ``a=x,b=y`` as two pairs, and ``a=x,y`` as one."""
    items = [item for text in texts for item in re.split(r",(?=[^,=]+=)", text)]
    pairs = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items)}
    if not all(key and value for key, value in pairs.items()):
        raise FxsplitError(f"Write each {flag} as {form}.")
    return pairs


def floating_dtype(name: str) -> torch.dtype:
    if not (dtype := dtype_called(name)).is_floating_point:
        raise FxsplitError(f"--dtype {name} is not a floating-point type. Try bfloat16.")
    return dtype


def _optimizer(name: str) -> type[torch.optim.Optimizer]:
    known = {each.__name__.lower(): each for each in vars(torch.optim).values() if _is_optimizer(each)}
    name = name.strip().lower().removeprefix("torch.optim.")
    if name not in known:
        raise FxsplitError(f"torch.optim has no optimizer called {name!r}.{suggestion(name, known)}")
    return known[name]


def _is_optimizer(candidate: object) -> bool:
    return isinstance(candidate, type) and torch.optim.Optimizer in candidate.__mro__[1:]
