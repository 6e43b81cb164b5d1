"""From the flags of ``fxsplit explain`` to a call of ``fxsplit.plan``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import fxsplit
from fxsplit.cli import hub, models
from fxsplit.cli.failures import failing_as, suggestion
from fxsplit.cli.inputs import InputSpec, arguments, dtype_called
from fxsplit.errors import FxsplitError
from fxsplit.plans import Plan

#: A model that cannot be planned without values is given real ones, up to this size.
MAX_REAL_BYTES = 4 << 30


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


def plan_for(target: str, flags: Flags) -> Plan:
    """Plan on ``meta``, where a model of any size costs nothing, unless the model needs real values."""
    options = _options(flags)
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


def _plan(model: nn.Module, specs: list[InputSpec], flags: Flags, options: dict[str, Any]) -> Plan:
    with failing_as("Planning"):
        if flags.dtype:
            nn.Module.to(model, _floating_dtype(flags.dtype))
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        device = "meta" if any(weight.is_meta for weight in weights) else "cpu"
        floating = weights[0].dtype if weights else torch.get_default_dtype()
        args, kwargs = arguments(specs or _inputs_by_size(model, flags), floating, device)
        keep_together = [_class_or_name(model, name) for name in _items(flags.keep_together)]
        model.train(not flags.inference)
        with torch.set_grad_enabled(not flags.inference):
            return fxsplit.plan(model, example_args=args, example_kwargs=kwargs, keep_together=keep_together, **options)


def _inputs_by_size(model: nn.Module, flags: Flags) -> list[InputSpec]:
    if hub.is_hub_model(model):
        return hub.example_inputs(model, flags.batch, flags.seq, training=not flags.inference)
    if flags.batch and flags.seq:
        return [InputSpec(None, (flags.batch, flags.seq), torch.int64)]
    raise FxsplitError("Say what the model takes: a shape, as --input 8x3x224x224, or tokens, as --batch 8 --seq 128.")


def _options(flags: Flags) -> dict[str, Any]:
    options = {
        "devices": _items(flags.devices),
        "objective": flags.objective,
        "max_memory": _max_memory(flags),
        "microbatches": _microbatches(flags.microbatches),
        "split_at": ",".join(_items(flags.split_at)),
        "pin": {module: _items([devices]) for module, devices in _pairs("--pin", "MODULE=DEVICE", flags.pin)},
        "optimizer": _optimizer(flags.optimizer),
        "link": flags.link,
        "catalogue": flags.catalogue,
    }
    recompute = {"auto": "auto", "on": True, "off": False}[flags.recompute]
    return {name: value for name, value in options.items() if value} | {"recompute": recompute}


def _items(texts: Sequence[str] | None) -> list[str]:
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def _pairs(flag: str, form: str, texts: Sequence[str] | None) -> list[tuple[str, str]]:
    pairs = [(key.strip(), value.strip()) for key, _, value in (text.partition("=") for text in texts or ())]
    if not all(key and value for key, value in pairs):
        raise FxsplitError(f"Write each {flag} as {form}.")
    return pairs


def _max_memory(flags: Flags) -> dict[str, str] | str:
    if len(flags.max_memory or ()) == 1 and "=" not in flags.max_memory[0]:
        return flags.max_memory[0]
    return dict(_pairs("--max-memory", "DEVICE=SIZE, or give one SIZE for all", _items(flags.max_memory)))


def _microbatches(text: str) -> int | str:
    text = text.strip().lower()
    if text == "auto":
        return text
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise FxsplitError(f"--microbatches is {text!r}. Give a count of 1 or more, or auto.")
    return int(text)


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


def _class_or_name(model: nn.Module, name: str) -> type[nn.Module] | str:
    if name in dict(model.named_modules(remove_duplicate=False)):
        return name
    return next((type(module) for module in model.modules() if type(module).__name__ == name), name)
