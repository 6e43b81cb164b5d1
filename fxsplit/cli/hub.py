"""Hugging Face models, built from their config alone, and inputs that suit them."""

from __future__ import annotations

import copy
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxsplit.backends.names import listed
from fxsplit.cli.example_inputs import InputSpec
from fxsplit.cli.failures import failing_as
from fxsplit.cli.flags import Flags
from fxsplit.errors import FxsplitError, warn

DEFAULT_BATCH = 8
DEFAULT_SEQ = 512
AUDIO_SAMPLES = 160_000

_TASKS_LABELLED_BY_SAMPLE = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")
_GENERATING_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
_TASKS_LABELLED_BY_TOKEN = (*_GENERATING_TASKS, "MASKED_LM", "TOKEN_CLASSIFICATION")
_TASKS_BY_ENDING = {
    "CausalLM": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "LMHeadModel": ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "ConditionalGeneration": _GENERATING_TASKS,
    "MaskedLM": ("MASKED_LM",),
    "SequenceClassification": ("SEQUENCE_CLASSIFICATION",),
    "TokenClassification": ("TOKEN_CLASSIFICATION",),
    "ImageClassification": ("IMAGE_CLASSIFICATION",),
}


def builder(name: str, dtype: torch.dtype | None, generates: bool) -> Callable[[], nn.Module]:
    """Builds the model as ``from_pretrained`` would, by default in the config's dtype. No code from the hub is run."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        raise FxsplitError(f"The folder {name} has no config.json, so it is not a Hugging Face model.")
    if not os.path.exists(path) and (os.path.isabs(path) or path.startswith(".")):
        raise FxsplitError(f"There is no file or folder {name}.")
    with failing_as("Importing transformers", "Install it with: pip install transformers"):
        import transformers
    with failing_as(f"Reading the Hugging Face config of {name!r}", "For a model of your own, give file.py:name."):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    kind = _model_class(config, generates)

    def build() -> nn.Module:
        with failing_as(f"Building {name}"):
            usual = torch.bfloat16 if getattr(config, "quantization_config", None) else torch.float32
            own_dtype = dtype or config.dtype or config.get_text_config().dtype or usual
            # Flash attention, which a config may ask for, needs a package and a GPU, and costs what the default does.
            model = kind._from_config(copy.deepcopy(config), dtype=own_dtype, attn_implementation=None)
            for pattern, kept in model._get_dtype_plan(own_dtype).items():
                for path, parameter in model.named_parameters():
                    if re.search(pattern.replace("*", ".*"), path):
                        parameter.data = parameter.data.to(kept)
            return model

    return build


def _model_class(config: Any, generates: bool) -> Any:
    """The config's first architecture. One that transformers lacks gives the task, as it does for an ``AutoModel``."""
    import transformers
    from transformers.models.auto import modeling_auto

    architecture = str((config.architectures or [""])[0])
    named = getattr(transformers, architecture, None) if architecture else None
    if getattr(named, "config_class", None) is type(config) and (not generates or named.can_generate()):  # type: ignore[union-attr]
        return named
    ending = next((ending for ending in _TASKS_BY_ENDING if architecture.endswith(ending)), "")
    tasks = _GENERATING_TASKS if generates else _TASKS_BY_ENDING.get(ending, ())
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING") for task in tasks] + [modeling_auto.MODEL_MAPPING]
    found = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if found is None:
        raise FxsplitError("transformers has no model for this config. Build it in a file, and give file.py:name.")
    kind = found[0] if isinstance(found, tuple | list) else found
    if architecture and architecture != kind.__name__:
        warn(f"The config names {architecture}, which is planned as {kind.__name__}.")
    return kind


def enable_checkpointing(model: Any) -> bool:
    """Turn on the model's own gradient checkpointing, if it has that."""
    if is_supported := getattr(model, "supports_gradient_checkpointing", False):
        # The method was renamed during transformers 5.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return is_supported


def is_hub_model(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def example_inputs(model: Any, flags: Flags) -> list[InputSpec]:
    """The model's main input and, for training, labels: the loss can take more memory than a layer."""
    config, seq, new = model.config, flags.seq, flags.generate or 0
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    if seq and longest and seq > longest > 0:
        warn(f"--seq {seq} is more than the {longest} positions in the model's config.")
    seq = seq or (min(DEFAULT_SEQ, longest) if longest and longest > 0 else DEFAULT_SEQ)
    if longest and seq <= longest < new + seq * (not getattr(config, "is_encoder_decoder", False)):
        warn(f"--generate {new} after --seq {seq} goes past the {longest} positions in the model's config.")
    accepted = inspect.signature(model.forward).parameters
    shapes = {model.main_input_name: _sample_shape(model.main_input_name, config, seq)}
    if _does(model, ("ZERO_SHOT_IMAGE_CLASSIFICATION",)):
        shapes["pixel_values"] = _sample_shape("pixel_values", config.vision_config, seq)
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        shapes["decoder_input_ids"] = (seq,)
    if model.training and _does(model, _TASKS_LABELLED_BY_TOKEN):
        shapes["labels"] = (seq,)
    elif model.training and _does(model, _TASKS_LABELLED_BY_SAMPLE):
        shapes["labels"] = ()
    return [InputSpec(name, (flags.batch or (1 if new else DEFAULT_BATCH), *shape)) for name, shape in shapes.items()]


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

    mappings = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks]
    known = {name for each in mappings for names in each.values() for name in listed(names)}
    return any(each.__name__ in known for each in type(model).__mro__)
