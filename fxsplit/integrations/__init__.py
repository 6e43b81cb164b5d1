"""All that fxsplit knows about other libraries. Nothing here imports one that the user has not."""

from __future__ import annotations

from fxsplit.integrations.adapters import is_adapted_layer, methods_across_layers
from fxsplit.integrations.caches import asks_for_cache, fill_on_use, is_cache, is_carrier
from fxsplit.integrations.diffusers_pipelines import (
    check_pipeline,
    denoiser_of,
    hold_device,
    is_pipeline,
    models_of,
    take_over_pipeline,
)
from fxsplit.integrations.generation import Lengths, can_generate, generation_patches, lengths_of, prompt_device
from fxsplit.integrations.huggingface import (
    announce,
    is_collecting,
    prepare_call,
    remove_hooks,
    take_over,
    tracing,
    withdraw,
)
from fxsplit.integrations.offloaded import check_not_offloaded, declared_ties, offloaded_tensors, stop_offloading
from fxsplit.integrations.pretrained import initialize, load_state
from fxsplit.integrations.quantized import (
    OpaqueLayer,
    WeightFormat,
    assume_packed,
    has_4_bits,
    is_packed,
    move_companions,
    opaque_layer,
    stored_bytes,
)
from fxsplit.integrations.torch_layers import finish_call

__all__ = [
    "TRUSTED_PACKAGES",
    "Lengths",
    "OpaqueLayer",
    "WeightFormat",
    "announce",
    "asks_for_cache",
    "assume_packed",
    "can_generate",
    "check_not_offloaded",
    "check_pipeline",
    "declared_ties",
    "denoiser_of",
    "fill_on_use",
    "finish_call",
    "generation_patches",
    "has_4_bits",
    "hold_device",
    "initialize",
    "is_adapted_layer",
    "is_cache",
    "is_carrier",
    "is_collecting",
    "is_packed",
    "is_pipeline",
    "lengths_of",
    "load_state",
    "methods_across_layers",
    "models_of",
    "move_companions",
    "offloaded_tensors",
    "opaque_layer",
    "prepare_call",
    "prompt_device",
    "remove_hooks",
    "stop_offloading",
    "stored_bytes",
    "take_over",
    "take_over_pipeline",
    "tracing",
    "withdraw",
]

#: Packages whose globals are only caches and registries, and whose layers keep to their own device.
TRUSTED_PACKAGES = frozenset(
    "transformers peft accelerate diffusers trl bitsandbytes einops kernels huggingface_hub packaging".split()
)
