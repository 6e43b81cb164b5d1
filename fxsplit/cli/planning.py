"""From the flags of ``fxsplit explain`` to a call of ``fxsplit.plan``."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import fxsplit
from fxsplit.cli import hub, models
from fxsplit.cli.failures import failing_as, suggestion
from fxsplit.cli.inputs import InputSpec, arguments, dtype_called
from fxsplit.devices import parse_devices
from fxsplit.errors import FxsplitError
from fxsplit.options import load_catalogue
from fxsplit.plans import Plan

if TYPE_CHECKING:
    from fxsplit.distributed.mesh_plan import MeshPlan


@dataclass(frozen=True)
class Flags:
    """The flags that affect planning, as they were typed."""

    devices: Sequence[str]
    inputs: Sequence[str]
    batch: int | None
    seq: int | None
    inference: bool
    dtype: str | None
    objective: str
    max_memory: Sequence[str]
    microbatches: str
    split_at: Sequence[str]
    pin: Sequence[str]
    keep_together: Sequence[str]
    optimizer: str
    recompute: str
    link: str | None
    catalogue: str | None
    nodes: int | None
    network: str | None
    mesh: str | None

    @property
    def is_for_a_job(self) -> bool:
        return bool(self.nodes or self.network or self.mesh)


def plan_for(target: str, flags: Flags) -> Plan | MeshPlan:
    """Plan on ``meta``, where a model of any size costs nothing, unless building it needs real values."""
    options = _job_options(flags) if flags.is_for_a_job else _options(flags)
    specs = [InputSpec.parse(text) for text in flags.inputs or ()]
    if specs and (flags.batch or flags.seq):
        raise FxsplitError("Give either --input, or --batch and --seq, not both.")
    build = models.builder(target)
    try:
        with torch.device("meta"):
            model = build()
    except FxsplitError:
        model = build()
    return _plan(model, specs, flags, options)


def _plan(model: nn.Module, specs: list[InputSpec], flags: Flags, options: dict[str, Any]) -> Plan | MeshPlan:
    with failing_as("Planning"):
        if flags.dtype:
            nn.Module.to(model, _floating_dtype(flags.dtype))
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        device = "meta" if any(weight.is_meta for weight in weights) else "cpu"
        floating = weights[0].dtype if weights else torch.get_default_dtype()
        args, kwargs = arguments(_inputs(model, specs, flags), floating, device)
        model.train(not flags.inference)
        planner = importlib.import_module("fxsplit.distributed") if flags.is_for_a_job else fxsplit
        with torch.set_grad_enabled(not flags.inference):
            try:
                return planner.plan(model, example_args=args, example_kwargs=kwargs, **options)
            except FxsplitError as error:
                if specs and re.search(r"\b(Long|long|int64)\b", str(error.__cause__)):
                    raise FxsplitError(f"{error}\nFor integers, add the dtype, as in --input 8x128:int64.") from error
                raise


def _inputs(model: nn.Module, specs: list[InputSpec], flags: Flags) -> list[InputSpec]:
    if hub.is_hub_model(model) and len(specs) == 1 and not specs[0].name:
        return [replace(specs[0], name=str(model.main_input_name))]
    if specs:
        return specs
    if hub.is_hub_model(model):
        return hub.example_inputs(model, flags.batch, flags.seq, training=not flags.inference)
    if flags.batch and flags.seq:
        return [InputSpec(None, (flags.batch, flags.seq), torch.int64)]
    raise FxsplitError("Say what the model takes: a shape, as --input 8x3x224x224, or tokens, as --batch 8 --seq 128.")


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
        "link": flags.link,
        "catalogue": flags.catalogue,
    }


def _job_options(flags: Flags) -> dict[str, Any]:
    if flags.pin or flags.objective != "time" or any("=" in limit for limit in flags.max_memory or ()):
        raise FxsplitError("A job of many ranks takes no --pin, no --objective, and one --max-memory for all ranks.")
    options = {name: value for name, value in _options(flags).items() if name not in ("pin", "objective")}
    job = {name: value for name in ("nodes", "network", "mesh") if (value := getattr(flags, name))}
    return options | job | {"max_memory": flags.max_memory[-1] if flags.max_memory else None}


def _pairs(flag: str, form: str, texts: Sequence[str]) -> dict[str, str]:
    """Also reads ``a=x,b=y`` as two pairs, and ``a=x,y`` as one."""
    items = [item for text in texts for item in re.split(r",(?=[^,=]+=)", text)]
    pairs = {key.strip(): value.strip() for key, _, value in (item.partition("=") for item in items)}
    if not all(key and value for key, value in pairs.items()):
        raise FxsplitError(f"Write each {flag} as {form}.")
    return pairs


def _floating_dtype(name: str) -> torch.dtype:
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
