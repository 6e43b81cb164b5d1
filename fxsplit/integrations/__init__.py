"""All that fxsplit knows about other libraries. Nothing here imports one that the user has not."""

# ruff: noqa: F401
from __future__ import annotations

from fxsplit.integrations.adapters import is_adapted_layer, methods_across_layers
from fxsplit.integrations.caches import asks_for_cache, fill_on_use, is_cache, is_library_cache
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
    check_not_offloaded,
    drop_repeated_hooks,
    is_collecting,
    take_over,
    tracing_patches,
    withdraw,
)
from fxsplit.integrations.quantized import (
    OpaqueLayer,
    WeightFormat,
    assume_packed,
    is_packed,
    opaque_layer,
    stored_bytes,
)
from fxsplit.integrations.torch_layers import finish_call

#: Packages whose globals are only caches and registries, and whose layers keep to their own device.
TRUSTED_PACKAGES = frozenset(
    "transformers peft accelerate diffusers trl bitsandbytes einops kernels huggingface_hub packaging".split()
)
