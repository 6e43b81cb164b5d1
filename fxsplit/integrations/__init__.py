"""All that fxsplit knows about other libraries. Nothing here imports one that the user has not."""

from __future__ import annotations

from fxsplit.integrations.huggingface import announce, prepare_call, take_over, tracing, withdraw
from fxsplit.integrations.quantized import OpaqueLayer, move_companions, opaque_layer, stored_bytes

__all__ = [
    "TRUSTED_PACKAGES",
    "OpaqueLayer",
    "announce",
    "move_companions",
    "opaque_layer",
    "prepare_call",
    "stored_bytes",
    "take_over",
    "tracing",
    "withdraw",
]

#: Packages whose globals are only caches and registries, and whose layers keep to their own device.
TRUSTED_PACKAGES = frozenset(
    {"transformers", "peft", "accelerate", "diffusers", "trl", "bitsandbytes", "einops", "kernels"}
)
