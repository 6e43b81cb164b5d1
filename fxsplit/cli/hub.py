"""Hugging Face models, built from their config alone, and inputs that suit them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxsplit.cli.failures import failing_as
from fxsplit.cli.inputs import InputSpec
from fxsplit.errors import FxsplitError, warn

DEFAULT_BATCH = 8
DEFAULT_SEQ = 512
AUDIO_SAMPLES = 160_000

_TASKS_LABELLED_BY_TOKEN = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "TOKEN_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
)
_TASKS_LABELLED_BY_SAMPLE = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")


def builder(name: str) -> Callable[[], nn.Module]:
    """Builds the config's first architecture, in the config's dtype. Code from the hub is never run."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        raise FxsplitError(f"The folder {name} has no config.json, so it is not a Hugging Face model.")
    if not os.path.exists(path) and (os.path.isabs(path) or path.startswith(".")):
        raise FxsplitError(f"There is no file or folder {name}.")
    with failing_as("Importing transformers", "Install it with: pip install transformers"):
        import transformers
    with failing_as(f"Reading the Hugging Face config of {name!r}", "For a model of your own, give file.py:name."):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    architecture = (config.architectures or [None])[0]
    if architecture and not hasattr(transformers, architecture):
        raise FxsplitError(f"transformers has no {architecture}. Build the model in a file, and give file.py:name.")
    if getattr(config, "quantization_config", None):
        warn(f"{name} is quantized, but is planned as if it were not.")

    def build() -> nn.Module:
        with failing_as(f"Building {name}"):
            model = (getattr(transformers, architecture) if architecture else transformers.AutoModel.from_config)(
                config
            )
            return model.to(config.dtype) if isinstance(config.dtype, torch.dtype) else model

    return build


def is_hub_model(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def example_inputs(model: Any, batch: int | None, seq: int | None, training: bool) -> list[InputSpec]:
    """The model's main input and, for training, labels: the loss can take more memory than a layer."""
    config, batch = model.config, batch or DEFAULT_BATCH
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if seq and longest and seq > longest > 0:
        warn(f"--seq {seq} is more than the {longest} positions in the model's config.")
    seq = seq or (min(DEFAULT_SEQ, longest) if longest and longest > 0 else DEFAULT_SEQ)
    accepted = inspect.signature(model.forward).parameters
    shapes = {model.main_input_name: _sample_shape(model.main_input_name, config, seq)}
    if _does(model, ("ZERO_SHOT_IMAGE_CLASSIFICATION",)):
        shapes["pixel_values"] = _sample_shape("pixel_values", config.vision_config, seq)
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        shapes["decoder_input_ids"] = (seq,)
    if training and _does(model, _TASKS_LABELLED_BY_TOKEN):
        shapes["labels"] = (seq,)
    elif training and _does(model, _TASKS_LABELLED_BY_SAMPLE):
        shapes["labels"] = ()
    return [InputSpec(name, (batch, *shape)) for name, shape in shapes.items()]


def _sample_shape(name: str, config: Any, seq: int) -> tuple[int, ...]:
    if name == "input_ids":
        return (seq,)
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        return (getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    if name == "input_values":
        return (AUDIO_SAMPLES,)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return (config.num_mel_bins, 2 * config.max_source_positions)
    raise FxsplitError(f"The config does not give the shape of {name}. Give it, as in --input {name}=8x80x3000.")


def _does(model: nn.Module, tasks: tuple[str, ...]) -> bool:
    from transformers.models.auto import modeling_auto

    classes = {each.__name__ for each in type(model).__mro__}
    for task in tasks:
        for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values():
            if classes.intersection([names] if isinstance(names, str) else names):
                return True
    return False
