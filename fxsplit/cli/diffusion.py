"""diffusers models, built from their config alone, and inputs that suit them."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsplit.cli.example_inputs import InputSpec
from fxsplit.cli.failures import failing_as
from fxsplit.cli.flags import Flags
from fxsplit.errors import FxsplitError

#: The latents of a 1,024 x 1,024 image and of 49 frames at 480p, for configs that give no size.
_IMAGE_SIDE, _IMAGE_TOKENS, _VIDEO = 128, 4096, (13, 60, 104)
_PROMPT_TOKENS = {"unet": 77, "transformer": 512}
_PROMPT_WIDTHS = ("caption_channels", "joint_attention_dim", "text_dim", "text_embed_dim", "cross_attention_dim")
#: The sizes and the crop that Stable Diffusion XL is conditioned on.
_TIME_IDS = 6


def builder(name: str, dtype: torch.dtype | None) -> Callable[[], nn.Module] | None:
    """For a model's config, or for a pipeline's denoiser. None if ``name`` is not from diffusers."""
    config = _read(name, "config.json") or _read(name, "model_index.json")
    if "_class_name" not in config or "model_type" in config:
        return None
    if part := next((each for each in _PROMPT_TOKENS if each in config), None):
        folder = Path(name).expanduser()
        config = _read(str(folder.parent) if folder.is_file() else name, f"{part}/config.json")
    with failing_as("Importing diffusers", "Install it with: pip install diffusers"):
        import diffusers
    kind = getattr(diffusers, str(config.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise FxsplitError(f"diffusers has no model for the config of {name}. Build it, and give file.py:name.")

    def build() -> nn.Module:
        with failing_as(f"Building {name}"):
            return nn.Module.to(kind.from_config(config), dtype or torch.float32)  # type: ignore[attr-defined]

    return build


def _read(name: str, file: str) -> dict[str, Any]:
    """A config of a folder or of the hub, or the file ``name`` itself. Empty if there is none."""
    path = Path(name).expanduser()
    with contextlib.suppress(ImportError, OSError, ValueError):
        if not path.exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(name, file))
        config = json.loads((path / file if path.is_dir() else path).read_bytes())
        return config if isinstance(config, dict) else {}
    return {}


def is_diffusers_model(model: nn.Module) -> bool:
    return any(each.__module__.startswith("diffusers.") and each.__name__ == "ModelMixin" for each in type(model).mro())


def example_inputs(model: Any, given: list[InputSpec], flags: Flags) -> list[InputSpec]:
    """The inputs that are ``given``, and those of the others that the config has sizes for. Latents come first."""
    parameters = inspect.signature(model.forward).parameters
    accepted = list(parameters)
    specs = {spec.name or name: spec for spec, name in zip(given, [*accepted, *given], strict=False)}
    latents = specs.get(accepted[0]) or InputSpec(accepted[0], (flags.batch or 1, *_latent_shape(model, accepted)))
    shapes = _conditions(model.config, latents.shape, flags.seq)
    if (mask := parameters.get("encoder_attention_mask")) and mask.default is mask.empty:
        shapes[mask.name] = shapes["encoder_hidden_states"][:2]
    made = {name: InputSpec(name, shape) for name, shape in shapes.items() if name.partition(".")[0] in accepted}
    return [replace(spec, name=str(name)) for name, spec in ({accepted[0]: latents} | made | specs).items()]


def _latent_shape(model: Any, accepted: list[str]) -> tuple[int, ...]:
    if not (channels := model.config.get("in_channels")):
        raise FxsplitError(f"The config does not give the shape of {accepted[0]}. Give it, as in --input 1x4x64x64.")
    if "img_ids" in accepted:
        return _IMAGE_TOKENS, channels
    if frames := model.config.get("sample_frames"):
        frames = (frames - 1) // model.config.temporal_compression_ratio + 1
        frames += -frames % (model.config.get("patch_size_t") or 1)
        return frames, channels, model.config.sample_height, model.config.sample_width
    dims = next((len(each.kernel_size) for each in model.modules() if hasattr(each, "kernel_size")), 2)
    side = model.config.get("sample_size") or _IMAGE_SIDE
    return channels, *(_VIDEO if dims == 3 else [side] * dims if isinstance(side, int) else side)


def _conditions(config: Any, latents: tuple[int, ...], seq: int | None) -> dict[str, tuple[int, ...]]:
    batch, axes = latents[0], len(config.get("axes_dims_rope") or range(3))
    usual = _PROMPT_TOKENS["unet" if "down_block_types" in config else "transformer"]
    seq = seq or config.get("max_text_seq_length") or usual
    shapes = {"timestep": (batch,), "txt_ids": (seq, axes), "img_ids": (latents[1], axes)}
    if width := next(filter(None, map(config.get, _PROMPT_WIDTHS)), None):
        shapes["encoder_hidden_states"] = batch, seq, width if isinstance(width, int) else width[0]
    elif config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
        shapes["class_labels"] = (batch,)
    if pooled := config.get("pooled_projection_dim"):
        shapes["pooled_projections"] = batch, pooled
    if config.get("guidance_embeds"):
        shapes["guidance"] = (batch,)
    if config.get("norm_type") == "ada_norm_single":
        shapes |= {"added_cond_kwargs.resolution": (batch, 2), "added_cond_kwargs.aspect_ratio": (batch, 1)}
    if config.get("addition_embed_type") == "text_time":
        pooled = config["projection_class_embeddings_input_dim"] - _TIME_IDS * config["addition_time_embed_dim"]
        shapes |= {"added_cond_kwargs.text_embeds": (batch, pooled), "added_cond_kwargs.time_ids": (batch, _TIME_IDS)}
    return shapes
