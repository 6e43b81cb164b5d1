"""What ``generate`` is about to do, and what it must not do to a split model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxsplit.cleanups import Patch
from fxsplit.integrations.pretrained import is_pretrained

#: What transformers generates when no length is given.
_DEFAULT_NEW_TOKENS = 20
_OTHER_LOOPS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate")


def can_generate(module: nn.Module) -> bool:
    """Whether ``module`` is a transformers model that generates, or PEFT's wrapper of one."""
    return hasattr(type(module), "generate") and any(map(is_pretrained, module.modules()))


def prompt_device(model: Any, kwargs: Mapping[str, Any]) -> torch.device | None:
    """Where ``generate`` needs its inputs. Its usual loops take them anywhere, but others assume the model's device."""
    if not is_pretrained(model):
        return None
    is_own = type(model).generate.__qualname__ != "GenerationMixin.generate"
    return model.device if is_own or any(_setting(model, kwargs, name) for name in _OTHER_LOOPS) else None


def cache_growth(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> float:
    """How many times larger than after the first step the KV cache can get."""
    setting = functools.partial(_setting, model, kwargs)
    prompt = [*args[:1], *map(kwargs.get, ("inputs_embeds", "input_ids", "inputs", "input_features"))]
    length = next((each.shape[1] for each in prompt if isinstance(each, torch.Tensor) and each.dim() > 1), 1) or 1
    new_tokens = setting("max_new_tokens") or (setting("max_length") or length + _DEFAULT_NEW_TOKENS) - length
    return 1 + max(new_tokens, 1) / length


def generation_patches(model: Any) -> list[Patch]:
    """What keeps ``generate`` from hooking the encoder for good, and from handing the model to ``torch.compile``."""
    if not is_pretrained(model):
        return []
    patches: list[Patch] = [(model, "_valid_auto_compile_criteria", lambda *_: False)]
    if model.config.is_encoder_decoder:
        encoder = model.get_encoder()
        patches.append((encoder, "_hf_hook", vars(encoder).get("_hf_hook", SimpleNamespace())))
    return patches


def _setting(model: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    configs = [kwargs.get("generation_config"), getattr(model, "generation_config", None)]
    return kwargs.get(name) or next(filter(None, (getattr(config, name, None) for config in configs)), None)
