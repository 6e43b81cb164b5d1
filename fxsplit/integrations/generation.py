"""What ``generate`` is about to do, and what it must not do to a split model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxsplit.integrations.pretrained import is_pretrained

#: What transformers generates when no length is given.
_DEFAULT_NEW_TOKENS = 20


def can_generate(module: nn.Module) -> bool:
    """Whether ``module`` is a transformers model that generates, or PEFT's wrapper of one."""
    return hasattr(type(module), "generate") and any(map(is_pretrained, module.modules()))


def cache_growth(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> float:
    """How many times larger than after the first step the KV cache can get."""
    configs = [kwargs.get("generation_config"), getattr(model, "generation_config", None)]

    def setting(name: str) -> Any:
        return kwargs.get(name) or next(filter(None, (getattr(config, name, None) for config in configs)), None)

    prompt = [*args[:1], *map(kwargs.get, ("inputs_embeds", "input_ids", "inputs", "input_features"))]
    length = next((each.shape[1] for each in prompt if isinstance(each, torch.Tensor) and each.dim() > 1), 1) or 1
    new_tokens = setting("max_new_tokens") or (setting("max_length") or length + _DEFAULT_NEW_TOKENS) - length
    return 1 + max(new_tokens, 1) / length


@contextlib.contextmanager
def split_generation(model: Any) -> Iterator[None]:
    """Keep ``generate`` from hooking the encoder for good, and from handing the model to ``torch.compile``."""
    if not is_pretrained(model):
        yield
        return
    changes: list[tuple[nn.Module, str, Any]] = [(model, "_valid_auto_compile_criteria", lambda *_: False)]
    if model.config.is_encoder_decoder:
        changes.append((model.get_encoder(), "_hf_hook", SimpleNamespace()))
    with contextlib.ExitStack() as undo:
        for module, name, value in changes:
            if vars(module).setdefault(name, value) is value:
                undo.callback(vars(module).pop, name)
        yield
