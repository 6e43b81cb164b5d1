"""Compiles the models of a diffusers pipeline as one ensemble."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxsplit import integrations
from fxsplit.capture.tracing import named_tensors
from fxsplit.devices import CPU
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.frontend.split import Split, split_of
from fxsplit.options import Options, Settings, parse_options
from fxsplit.plans.paths import is_within
from fxsplit.report.quantities import size
from fxsplit.residency.capacity import Situation, device_limits
from fxsplit.residency.relatives import place_provisionally, weights_bytes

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
    if not options.offload:
        _check_weights_fit(whole, options)
    integrations.take_over_pipeline(pipeline)
    if empty := next((name for name, tensor in named_tensors(whole) if tensor.is_meta), None):
        raise FxsplitError(f"{empty} is on the meta device and has no values. Load the pipeline without device_map.")

    splits = [
        Split(model, _settings_of(name, model, settings, options), origins=getattr(split_of(model), "origins", None))
        for name, model in models.items()
    ]
    denoiser = integrations.denoiser_of(pipeline)
    for split in splits:
        split.patcher.attach()
        split.relatives.join([each for each in splits if each is not split], has_precedence=split.model is denoiser)
    home = next((device.location for device in options.devices if device.is_accelerator), CPU)
    integrations.hold_device(pipeline, home)
    place_provisionally(sorted(splits, key=lambda split: split.model is not denoiser))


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
    available_bytes = sum(capacity for _, capacity in device_limits(options, Situation(None, weights_bytes([models]))))
    if needed_bytes > available_bytes:
        sizes = ", ".join(f"{name} {size(weights_bytes([model]).total())}" for name, model in models.items())
        raise DoesNotFitError(
            f"The pipeline would run out of memory. Its weights take {size(needed_bytes)} ({sizes}), and the devices "
            f"have {size(available_bytes)} available. Pass offload=True, add a device, or use a smaller dtype.",
            needed_bytes,
            available_bytes,
        )
