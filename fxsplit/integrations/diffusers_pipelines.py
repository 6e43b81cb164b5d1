"""diffusers' pipelines, which hold several models and call them in turn."""

from __future__ import annotations

import re
import weakref
from typing import Any

import torch
from torch import nn

from fxsplit.errors import FxsplitError
from fxsplit.integrations.model_device import override_device
from fxsplit.integrations.private_names import loaded_class, optional

_CLASSES = (
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline",
    "diffusers.modular_pipelines.modular_pipeline:ModularPipeline",
)
#: ``pipeline.device``, by model and not by pipeline, so that it also holds for those that ``from_pipe`` makes.
_DEVICES: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()


def is_pipeline(candidate: object) -> bool:
    return isinstance(candidate, tuple(map(loaded_class, _CLASSES)))


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    """The components that have weights, each under its first name."""
    names = {each: name for name, each in reversed(pipeline.components.items()) if isinstance(each, nn.Module)}
    return {name: model for model, name in reversed(names.items()) if next(model.parameters(), None) is not None}


def denoiser_of(pipeline: Any) -> nn.Module:
    """The model that is called at every step, and so takes most of the time."""
    models = models_of(pipeline)
    named = [model for name, model in models.items() if re.search("unet|transformer|prior", name)]
    return max(named or models.values(), key=lambda model: sum(map(torch.numel, model.parameters())))


def check_pipeline(pipeline: Any) -> None:
    if not (models := models_of(pipeline)):
        raise FxsplitError(f"This {type(pipeline).__name__} has no models. Load its components first.")
    has_groups = optional("diffusers.hooks.group_offloading:_is_group_offload_enabled", "refuse group offloading")
    for name, model in models.items():
        if has_groups and has_groups(model):
            raise FxsplitError(
                f"The pipeline's {name} has diffusers' group offloading, which cannot be turned off. "
                "Load the pipeline again without it, and pass offload=True."
            )


def take_over_pipeline(pipeline: Any) -> None:
    """Undo ``device_map``, ``enable_model_cpu_offload`` and ``enable_sequential_cpu_offload``."""
    if hasattr(pipeline, "remove_all_hooks"):
        pipeline.remove_all_hooks()
    vars(pipeline).pop("hf_device_map", None)


def hold_device(pipeline: Any, device: torch.device) -> None:
    """Fix ``pipeline.device``, where it makes its latents. It would follow the first weight, which planning moves."""
    override_device(next(kind for kind in map(loaded_class, _CLASSES) if isinstance(pipeline, kind)), _held_device)
    _DEVICES.update(dict.fromkeys(models_of(pipeline).values(), device))


def release_device(model: nn.Module) -> None:
    _DEVICES.pop(model, None)


def _held_device(pipeline: Any) -> torch.device | None:
    models = (each for each in vars(pipeline).values() if isinstance(each, nn.Module))
    return next(filter(None, map(_DEVICES.get, models)), None)
