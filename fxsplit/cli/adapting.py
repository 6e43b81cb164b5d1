"""``--quantize`` and ``--lora``: changes a model as its user would before running it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsplit.cli.failures import failing_as
from fxsplit.errors import FxsplitError, warn
from fxsplit.integrations import WeightFormat, assume_packed

_BIT_COUNTS = ("bits", "num_bits", "nbits", "w_bit")
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
#: Formats that have one width, with their scales' share.
_BITS_BY_METHOD = {"mxfp4": 4.25, "eetq": 8.0, "bitnet": 2.0}


@dataclass(frozen=True)
class Quantization:
    """
    Attributes:
        bits: For each weight, with its share of the scales.
        skipped: Patterns of the modules that stay as they are, besides the head.
        packs_experts: Whether it reaches experts that are stacked in one tensor, which bitsandbytes does not.
        mixes_samples: Set for LLM.int8(), which picks its outliers from the whole batch.
    """

    bits: float
    skipped: tuple[str, ...] = ()
    packs_experts: bool = True
    mixes_samples: bool = False

    @classmethod
    def named(cls, width: str) -> Quantization:
        """bitsandbytes with its defaults, for ``"4bit"`` or ``"8bit"``."""
        found = cls.of({f"load_in_{width}": True})
        assert found is not None
        return found

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Quantization | None:
        """That of a config's ``quantization_config``; None if it does not say how wide a weight is."""
        listed = (name for key in _SKIP_LISTS for name in settings.get(key) or ())
        skipped = tuple(str(name).removeprefix("re:") for name in listed)
        if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
            # A float32 scale for each 64 weights, or a byte.
            return cls(4.127 if settings.get("bnb_4bit_use_double_quant") else 4.5, skipped, packs_experts=False)
        if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
            return cls(8, skipped, packs_experts=False, mixes_samples=settings.get("llm_int8_threshold") != 0)
        if bits := _BITS_BY_METHOD.get(str(settings.get("quant_method")).lower()):
            return cls(bits, skipped)
        fields = dict(reversed(list(_fields(settings))))
        counts = [fields[key] for key in _BIT_COUNTS if type(fields.get(key)) in (int, float)]
        formats = re.findall(r"(?:int|fp|nf|float|w)([2-8])(?!\d)", " ".join(map(str, fields.values())).lower())
        if not (widths := [bits for bits in (*counts, *map(int, formats)) if 1 <= bits <= 16]):
            return None
        group = fields.get("group_size")
        # A 16-bit scale and a zero point for each group.
        return cls(widths[0] + ((16 + widths[0]) / group if type(group) is int and group > 0 else 0), skipped)

    def __str__(self) -> str:
        return f"{int(self.bits)}-bit weights"


def quantize(model: nn.Module, quantization: Quantization) -> None:
    """Have the planner count the layers' weights as packed. Their values, if they have any, stay."""
    format = WeightFormat(quantization.bits, quantization.mixes_samples)
    with failing_as("Reading the config's list of layers that are not quantized"):
        patterns = [re.compile(rf"(.*\.)?(?:{each})(\..*)?") for each in quantization.skipped]
    experts = [name for name, each in model.named_parameters() if each.dim() == 3 and "expert" in name]
    if experts and not quantization.packs_experts:
        warn("bitsandbytes does not quantize experts that are stacked in one tensor, so they count at their full size.")
    for name in [f"{path}.weight" for path in _linear_layers(model)] + experts * quantization.packs_experts:
        if not any(pattern.fullmatch(name) for pattern in patterns):
            assume_packed(model.get_parameter(name), format)


def add_lora(model: Any, rank: int) -> None:
    """PEFT's adapters, in float32 as ``get_peft_model`` keeps them. All else is frozen."""
    with failing_as("Importing peft", "--lora needs it. Install it with: pip install peft"):
        import peft
    if not (layers := _linear_layers(model)):
        raise FxsplitError(f"--lora adapts linear layers other than the head, and {type(model).__name__} has none.")
    is_transposed = not isinstance(model.get_submodule(layers[0]), nn.Linear)
    with failing_as("Adding LoRA"), torch.device(next(model.parameters()).device):
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, target_modules=layers, fan_in_fan_out=is_transposed), model
        )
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
