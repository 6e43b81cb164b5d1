"""The user's options, checked before any work is done."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import nn

from cost_models.catalogue import Catalogue, CatalogueError
from fxsplit._compat.dynamo import WRAPPED
from fxsplit.backends.local import HOST
from fxsplit.backends.names import find, listed, parse_devices
from fxsplit.devices import Device
from fxsplit.errors import FxsplitError, suggestion
from fxsplit.measure.optimizers import OptimizerCost, optimizer_cost
from fxsplit.plans import Plan
from fxsplit.plans.paths import is_within
from fxsplit.weights import Source
from fxsplit.weights.origins import FileOrigin

MAX_MICROBATCHES = 1024

DeviceName = str | int | torch.device


class Settings(TypedDict, total=False):
    """The options of ``compile`` and ``plan`` as users write them."""

    devices: str | Sequence[DeviceName] | None
    objective: Literal["time", "memory"]
    max_memory: Mapping[Any, str | int] | None
    microbatches: int | Literal["auto"]
    split_at: str | Sequence[str | int] | None
    pin: Mapping[str, DeviceName | Sequence[DeviceName]] | None
    keep_together: Sequence[str | type[nn.Module]] | None
    optimizer: Any
    recompute: bool | Literal["auto"]
    mode: Literal["auto", "graph", "eager"]
    plan: Plan | str | os.PathLike[str] | None
    weights: Source | None
    offload: bool
    shard: bool | Literal["auto"]
    replay: bool


@dataclass(frozen=True)
class Options:
    """``Settings`` for one model. Modules are named by their paths, and devices by their names.

    Attributes:
        host_bytes: ``max_memory["cpu"]``, which limits the streamed weights too.
        origins: The weights that were given in files, and may stay there.
    """

    devices: tuple[Device, ...]
    objective: Literal["time", "memory"]
    max_memory: Mapping[str, int]
    microbatches: int | None
    split_at: tuple[str, ...] | None
    pin: Mapping[str, frozenset[str]]
    keep_together: frozenset[nn.Module]
    optimizer: OptimizerCost
    recompute: bool | Literal["auto"]
    mode: Literal["auto", "graph", "eager"]
    plan: Plan | None
    catalogue: Catalogue | None = None
    link: str | None = None
    offload: bool = False
    shard: bool | Literal["auto"] = "auto"
    replay: bool = True
    host_bytes: int | None = None
    origins: Mapping[torch.Tensor, FileOrigin] = field(default_factory=dict)

    @property
    def may_stream(self) -> bool:
        return self.offload or (self.plan is not None and self.plan.streams)

    def allowed(self, path: str) -> list[Device]:
        """The devices that a module or a tensor may use, by the innermost pin around it."""
        pin = max((pinned for pinned in self.pin if is_within(path, pinned)), key=len, default=None)
        return [device for device in self.devices if pin is None or device.name in self.pin[pin]]


def check_names(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() - Settings.__annotations__.keys():
        raise FxsplitError(f"There is no option {name}.{suggestion(name, Settings.__annotations__)}")


def parse_options(
    model: nn.Module, settings: Settings, catalogue: Catalogue | None = None, link: str | None = None
) -> Options:
    check_names(settings)
    plan = _plan(settings.get("plan"))
    named = settings.get("devices")
    devices = parse_devices(_devices_of(plan) if plan and named is None else named, catalogue)
    offload = choice("offload", settings.get("offload", False), (True, False))
    limits = dict(_mapping("max_memory", settings.get("max_memory")))
    host_bytes = _host_bytes(limits, devices) if offload or (plan and plan.streams) else None
    return Options(
        devices=devices,
        objective=choice("objective", settings.get("objective", "time"), ("time", "memory")),
        max_memory=_max_memory(limits, devices),
        microbatches=_microbatches(settings.get("microbatches", "auto")),
        split_at=_split_at(model, settings.get("split_at"), devices),
        pin=_pin(model, _mapping("pin", settings.get("pin")), devices),
        keep_together=frozenset(
            each for item in listed(settings.get("keep_together") or ()) for each in _kept(model, item)
        ),
        optimizer=optimizer_cost(settings.get("optimizer", torch.optim.AdamW)),
        recompute=choice("recompute", settings.get("recompute", "auto"), ("auto", True, False)),
        mode=choice("mode", settings.get("mode", "auto"), ("auto", "graph", "eager")),
        plan=plan and plan.renamed([device.name for device in devices]),
        catalogue=catalogue,
        link=link,
        offload=offload,
        shard=_shard(settings, devices),
        replay=choice("replay", settings.get("replay", True), (True, False)),
        host_bytes=host_bytes,
    )


def load_catalogue(extra: str | os.PathLike[str] | None) -> Catalogue:
    try:
        return Catalogue.load(extra)
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None


def choice(option: str, value: Any, choices: tuple[Any, ...]) -> Any:
    for each in choices:
        if str(value).strip().lower() == str(each).lower():
            return each
    raise FxsplitError(f"{option} must be {' or '.join(map(repr, choices))}; got {value!r}.")


def _mapping(option: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        example = '{"cuda:0": "10GiB"}' if option == "max_memory" else '{"encoder": "cuda:0"}'
        raise FxsplitError(f"{option} must be a dict, such as {example}; got {value!r}.")
    return value or {}


def _plan(value: Any) -> Plan | None:
    if value is None or isinstance(value, Plan):
        return value
    if not isinstance(value, str | os.PathLike):
        raise FxsplitError(f"plan must be a Plan or the path of one; got a {type(value).__name__}.")
    return Plan.load(value)


def _devices_of(plan: Plan) -> list[str]:
    devices = plan.solution.problem.devices
    if any(device.estimated for device in devices):
        names = ", ".join(device.name for device in devices)
        raise FxsplitError(f"The plan was made for {names}. Pass devices= with the real ones, in that order.")
    return [device.name for device in devices]


def _max_memory(limits: Mapping[Any, Any], devices: Sequence[Device]) -> dict[str, int]:
    found = ((device, size) for name, size in limits.items() for device in find(name, devices, "max_memory"))
    return {device.name: _size_bytes(size, device) for device, size in found}


def _host_bytes(limits: dict[Any, Any], devices: Sequence[Device]) -> int | None:
    """The limit for the host. It is taken out of ``limits``, unless it is also one for CPU workers."""
    name = next((name for name in limits if str(name).strip().lower() == HOST.name), None)
    if name is None:
        return None
    has_workers = any(device.is_cpu_worker for device in devices)
    return _size_bytes(limits[name] if has_workers else limits.pop(name), HOST)


def _size_bytes(size: Any, device: Device) -> int:
    # pydantic reads only as far as it understands, and would take "1GiB 500MiB" for 1 GiB.
    if match := re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?)\s*(%|[a-z]*)", str(size).strip().lower()):
        number, unit = float(match[1]), match[2]
        if unit == "%" and 0 < number <= 100:
            return int(number / 100 * device.total_bytes())
        with contextlib.suppress(ValidationError, OverflowError):
            is_fraction = not unit and "." in match[1] and number <= 1
            if unit != "%" and not is_fraction:
                return int(TypeAdapter(ByteSize).validate_python(f"{number:f}{unit}"))
    raise FxsplitError(
        f'max_memory for {device.name} is {size!r}. Give bytes, one size such as "1.5GiB", or a share such as "80%".'
    )


def _microbatches(value: Any) -> int | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_MICROBATCHES):
        raise FxsplitError(f'microbatches must be "auto" or a count from 1 to {MAX_MICROBATCHES}; got {value!r}.')
    return int(text)


def _shard(settings: Settings, devices: Sequence[Device]) -> bool | Literal["auto"]:
    shard = choice("shard", settings.get("shard", "auto"), ("auto", True, False))
    if shard is True:
        for option in (each for each in ("split_at", "pin") if settings.get(each)):
            raise FxsplitError(f"shard=True runs every layer on all devices, so it cannot follow {option}. Drop one.")
        for device in (each for each in devices if not each.backend.runs_python):
            raise FxsplitError(f'shard=True needs devices of this machine, and {device.name} is not. Use shard="auto".')
    return shard


def _split_at(model: nn.Module, value: Any, devices: Sequence[Device]) -> tuple[str, ...] | None:
    if value is None:
        return None
    cuts = [module_path(model, cut, "split_at") for cut in listed(value)]
    if len(cuts) >= len(devices):
        raise FxsplitError(
            f"split_at={value!r} makes {len(cuts) + 1} stages for {len(devices)} devices. Drop a cut or add a device."
        )
    for cut in cuts:
        if cuts.count(cut) > 1:
            raise FxsplitError(f"split_at names {cut} twice.")
        if not cut or (isinstance(model, nn.Sequential) and model.get_submodule(cut) is model[0]):
            raise FxsplitError(f"split_at names {cut!r}, where the first stage begins. Name where later ones begin.")
    return tuple(cuts)


def _pin(model: nn.Module, pins: Mapping[Any, Any], devices: Sequence[Device]) -> dict[str, frozenset[str]]:
    parsed = {}
    for module, names in pins.items():
        allowed = frozenset(device.name for name in listed(names) for device in find(name, devices, "pin"))
        if not allowed:
            raise FxsplitError(f"pin gives {module} no device.")
        parsed[module_path(model, module, "pin", parameters=True)] = allowed
    return parsed


def _kept(model: nn.Module, item: Any) -> list[nn.Module]:
    if isinstance(item, type):
        found = [module for module in model.modules() if isinstance(module, item)]
        if not found:
            raise FxsplitError(f"keep_together names the class {item.__name__}, but the model has no such module.")
        return found
    by_class = [module for module in model.modules() if type(module).__name__ == item]
    return by_class or [model.get_submodule(module_path(model, item, "keep_together"))]


def module_path(model: nn.Module, name: Any, option: str, *, parameters: bool = False) -> str:
    """The path that plans use for a module given by path, as an object, or by its index in a Sequential."""
    paths = {module: path for path, module in model.named_modules()}
    text = name.strip().removeprefix(f"{WRAPPED}.") if isinstance(name, str) else str(name)
    with contextlib.suppress(AttributeError, KeyError):
        return paths[name if isinstance(name, nn.Module) else model.get_submodule(text)]
    if isinstance(model, nn.Sequential):
        with contextlib.suppress(ValueError, IndexError, KeyError):
            return paths[model[int(text)]]
    if parameters and text in dict(model.named_parameters()):
        return text
    raise FxsplitError(
        f"{option} names {text!r}, which is not a submodule of {type(model).__name__}."
        + suggestion(text, paths.values(), dict(model.named_children()))
    )
