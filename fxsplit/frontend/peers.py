"""Compiles the models of a diffusers pipeline as peers, which take turns on the same devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxsplit import integrations
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.frontend.split import Split, split_of
from fxsplit.interrupts import with_lock
from fxsplit.options import Options, Settings, parse_options
from fxsplit.plans.paths import is_within
from fxsplit.report.quantities import size
from fxsplit.residency.capacity import capacities
from fxsplit.residency.ledger import LEDGER, weights_bytes
from fxsplit.residency.placing import check_has_values, place_provisionally

_FOR_ONE_MODEL = ("split_at", "plan", "weights")


def compile_pipeline(pipeline: Any, settings: Settings) -> None:
    """The weights are spread at once, and each model is planned at its first call."""
    for name in _FOR_ONE_MODEL:
        if settings.get(name) is not None:
            raise FxsplitError(
                f"{name} is for one model, not for a pipeline. Leave it out, or compile only that model."
            )
    integrations.check_pipeline(pipeline)
    models = integrations.models_of(pipeline)
    whole = nn.ModuleDict(models)
    options = parse_options(whole, settings)
    LEDGER.collect_garbage(whole, options.devices)
    if not options.offload:
        _check_weights_fit(whole, options)
    integrations.take_over_pipeline(pipeline)
    check_has_values(whole, "Load the pipeline without device_map.")

    denoiser, accounts = integrations.denoiser_of(pipeline), []
    for name, model in models.items():
        origins = earlier.account.origins if (earlier := split_of(model)) else None
        split = Split(model, _settings_of(name, model, settings, options), origins=origins)
        split.patcher.attach()
        accounts.append(split.account)
    for account in accounts:
        account.peers.update(each for each in accounts if each is not account)
        account.has_precedence = account.model is denoiser
    home = next((device.location for device in options.devices if device.is_accelerator), CPU)
    integrations.hold_device(pipeline, home)
    with_lock(LEDGER.lock, lambda: place_provisionally(sorted(accounts, key=lambda each: not each.has_precedence)))


def compiled_models(pipeline: Any) -> list[nn.Module]:
    if not (models := [model for model in integrations.models_of(pipeline).values() if split_of(model)]):
        raise FxsplitError(f"This {type(pipeline).__name__} is not compiled. Call fxsplit.compile on it first.")
    return models


def _settings_of(name: str, model: nn.Module, settings: Settings, options: Options) -> Settings:
    """Paths begin with the name of a model, which is not a part of the paths inside it."""
    pins: Mapping[str, list[str]] = {
        path.partition(".")[2]: sorted(devices) for path, devices in options.pin.items() if is_within(path, name)
    }
    kept = [path for path, module in model.named_modules() if module in options.keep_together]
    return settings | {"optimizer": options.optimizer, "pin": pins, "keep_together": kept}


def _check_weights_fit(models: nn.ModuleDict, options: Options) -> None:
    needed_bytes = sum(integrations.stored_bytes(tensor) for _, tensor in named_tensors(models))
    available_bytes = sum(capacities(options, weights_bytes([models]), {}, {}))
    if needed_bytes > available_bytes:
        sizes = ", ".join(f"{name} {size(weights_bytes([model]).total())}" for name, model in models.items())
        raise DoesNotFitError(
            f"The pipeline would run out of memory. Its weights take {size(needed_bytes)} ({sizes}), and the devices "
            f"have {size(available_bytes)} available. Pass offload=True, add a device, or use a smaller dtype.",
            needed_bytes,
            available_bytes,
        )
