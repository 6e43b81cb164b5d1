"""``--quantize`` and ``--lora``: changes a model as its user would before running it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxsplit.cli.failures import failing_as
from fxsplit.cli.flags import Flags
from fxsplit.cli.hub import is_hub_model
from fxsplit.errors import FxsplitError, warn
from fxsplit.integrations import WeightFormat, assume_packed, is_packed

USUAL_RANK = 16

_BIT_COUNTS = ("bits", "num_bits", "nbits", "w_bit")
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
#: Formats that have one width, with their scales' share.
_BITS_BY_METHOD = {"mxfp4": 4.25, "eetq": 8.0, "bitnet": 2.0}


def adapt(model: Any, flags: Flags) -> tuple[str, ...]:
    """Quantize the model, add adapters and set its mode. Returns the changes, in words."""
    is_training, changes = not (flags.inference or flags.generate), []
    settings = {f"load_in_{flags.quantize}": True} if flags.quantize else _configured(model)
    if bits := bits_per_weight(settings):
        _quantize(model, settings, bits)
        changes.append(f"{int(bits)}-bit weights")
        if is_training and not flags.lora:
            warn(f"Quantized weights cannot be trained, so inference is planned. To train, add --lora {USUAL_RANK}.")
            is_training = False
    elif settings:
        warn("The config's quantization does not give the width of a weight, so it is not counted. Try --quantize.")
    if flags.lora:
        _add_lora(model, flags.lora)
        changes.append(f"LoRA of rank {flags.lora}")
    model.train(is_training)
    return tuple(changes)


def bits_per_weight(settings: Mapping[str, Any]) -> float | None:
    """With its share of the scales, under a config's ``quantization_config``. None if that does not say."""
    if _bitsandbytes(settings, 4):
        # A float32 scale for each 64 weights, or a byte.
        return 4.127 if settings.get("bnb_4bit_use_double_quant") else 4.5
    if bits := 8 * _bitsandbytes(settings, 8) or _BITS_BY_METHOD.get(str(settings.get("quant_method")).lower()):
        return bits
    fields = dict(reversed(list(_fields(settings))))
    counts = [fields[key] for key in _BIT_COUNTS if type(fields.get(key)) in (int, float)]
    formats = re.findall(r"(?:int|fp|nf|float|w)([2-8])(?!\d)", " ".join(map(str, fields.values())).lower())
    if not (widths := [bits for bits in (*counts, *map(int, formats)) if 1 <= bits <= 16]):
        return None
    group = fields.get("group_size")
    # A 16-bit scale and a zero point for each group.
    return widths[0] + ((16 + widths[0]) / group if type(group) is int and group > 0 else 0)


def _bitsandbytes(settings: Mapping[str, Any], bits: int) -> bool:
    return bool(settings.get(f"load_in_{bits}bit") or settings.get(f"_load_in_{bits}bit"))


def _configured(model: Any) -> Mapping[str, Any]:
    """A transformers model's own ``quantization_config``, unless its layers are quantized already."""
    configs = [model.config, model.config.get_text_config()] if is_hub_model(model) else []
    settings = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
    return settings if isinstance(settings, Mapping) and not any(map(is_packed, model.parameters())) else {}


def _quantize(model: nn.Module, settings: Mapping[str, Any], bits: float) -> None:
    """Have the planner count the layers' weights as packed. Their values, if they have any, stay."""
    # LLM.int8() picks its outliers from the whole batch, and so mixes samples.
    format = WeightFormat(bits, _bitsandbytes(settings, 8) and settings.get("llm_int8_threshold") != 0)
    with failing_as("Reading the config's list of layers that are not quantized"):
        skipped = (str(name).removeprefix("re:") for key in _SKIP_LISTS for name in settings.get(key) or ())
        patterns = [re.compile(rf"(.*\.)?(?:{each})(\..*)?") for each in skipped]
    experts = [name for name, each in model.named_parameters() if each.dim() == 3 and "expert" in name]
    if experts and (_bitsandbytes(settings, 4) or _bitsandbytes(settings, 8)):
        warn("bitsandbytes does not quantize experts that are stacked in one tensor, so they count at their full size.")
        experts = []
    for name in [f"{path}.weight" for path in _linear_layers(model)] + experts:
        if not any(pattern.fullmatch(name) for pattern in patterns):
            assume_packed(model.get_parameter(name), format)


def _add_lora(model: Any, rank: int) -> None:
    """PEFT's adapters, in float32 as ``get_peft_model`` keeps them. All else is frozen."""
    with failing_as("Importing peft", "--lora needs it. Install it with: pip install peft"):
        import peft
    if not (layers := _linear_layers(model)):
        raise FxsplitError(f"--lora adapts linear layers other than the head, and {type(model).__name__} has none.")
    is_transposed = not isinstance(model.get_submodule(layers[0]), nn.Linear)
    with failing_as("Adding LoRA"), torch.device(next(model.parameters()).device):
        config = peft.LoraConfig(r=rank, target_modules=layers, fan_in_fan_out=is_transposed)
        peft.inject_adapter_in_model(config, model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def _linear_layers(model: Any) -> list[str]:
    """All but the head: the output embedding, or a linear layer that comes last and is no part of a base model."""
    layers = {
        path: module
        for path, module in model.named_modules()
        if path and (type(module) is nn.Linear or type(module).__name__ == "Conv1D") and ".lora_" not in path
    }
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None and layers and getattr(model, "base_model", None) is not model:
        head = list(layers.values())[-1]
    return [path for path, module in layers.items() if module is not head]


def _fields(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The plain values at any depth, but for those that describe activations or the cache."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and not re.search("activation|cache", key):
            yield from _fields(value)
        elif isinstance(value, str | int | float) and not re.search("activation|cache|dtype", key):
            yield key, value
