"""What ``generate`` is about to do, and what it must not do to a split model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxsplit.integrations.pretrained import is_pretrained
from fxsplit.integrations.private_names import optional
from fxsplit.interrupts import Patch

#: What transformers generates when no length is given.
_DEFAULT_NEW_TOKENS = 20
_MAY_COMPILE = "_valid_auto_compile_criteria"
_OTHER_LOOPS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate")
_REASONS_TO_STOP = ("eos_token_id", "stop_strings", "stopping_criteria", "max_time")
#: A length beyond which a limit says little about how long an answer will be.
_USUAL_NEW_TOKENS = 256


@dataclass(frozen=True)
class Lengths:
    """How many tokens a call of ``generate`` is given, and the fewest and the most that it will add.

    Attributes:
        device: Where the prompt is, and so where ``generate`` chooses each token.
        logits_bytes: The size of one token's logits for one sequence, in float32.
        logits_copies: How many copies of those it holds at once.
    """

    prompt: int
    fewest: int
    most: int
    is_cache_static: bool = False
    device: torch.device | None = None
    logits_bytes: int = 0
    logits_copies: float = 0

    @property
    def expected(self) -> int:
        return max(self.fewest, min(self.most, _USUAL_NEW_TOKENS))

    @property
    def cache_growth(self) -> float:
        """How many times larger than after the first step the KV cache can get."""
        return 1 + (1 if self.is_cache_static else self.most) / self.prompt

    def after_a_step(self) -> Lengths:
        return replace(self, prompt=self.prompt + 1, fewest=max(self.fewest - 1, 1), most=max(self.most - 1, 1))


def can_generate(module: nn.Module) -> bool:
    """Whether ``module`` is a transformers model that generates, or PEFT's wrapper of one."""
    return hasattr(type(module), "generate") and any(map(is_pretrained, module.modules()))


def prompt_device(model: Any, kwargs: Mapping[str, Any]) -> torch.device | None:
    """Where ``generate`` needs its inputs. Its usual loops take them anywhere, but others assume the model's device."""
    if not is_pretrained(model):
        return None
    is_own = type(model).generate.__qualname__ != "GenerationMixin.generate"
    return model.device if is_own or any(_setting(model, kwargs, name) for name in _OTHER_LOOPS) else None


def lengths_of(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Lengths:
    setting = functools.partial(_setting, model, kwargs)
    given = [*args[:1], *map(kwargs.get, ("inputs_embeds", "input_ids", "inputs", "input_features"))]
    prompt = [each for each in given if isinstance(each, torch.Tensor) and each.dim() > 1]
    length = next((each.shape[1] for each in prompt), 1) or 1
    most = max(setting("max_new_tokens") or (setting("max_length") or length + _DEFAULT_NEW_TOKENS) - length, 1)
    fewest = max(setting("min_new_tokens") or (setting("min_length") or 0) - length, 1)
    may_stop = any(setting(name) is not None for name in _REASONS_TO_STOP)
    config = next(filter(is_pretrained, model.modules())).config.get_text_config(decoder=True)
    return Lengths(
        prompt=length,
        fewest=min(fewest, most) if may_stop else most,
        most=most,
        is_cache_static="static" in str(setting("cache_implementation")),
        device=prompt_device(model, kwargs) or next((each.device for each in prompt), None),
        logits_bytes=torch.float32.itemsize * (getattr(config, "vocab_size", None) or 0),
        logits_copies=_logits_copies(setting, most),
    )


def _logits_copies(setting: Callable[[str], Any], steps: int) -> float:
    """The peaks of transformers' loops and logits processors. Those that sort the vocabulary take the most."""
    copies = 5.25 if (setting("num_beams") or 1) > 1 else 4.25
    if setting("do_sample"):
        copies = 13.6 if (setting("typical_p") or 1) < 1 else 9.6 if (setting("top_p") or 1) < 1 else 6.3
    kept = bool(setting("output_scores")) + bool(setting("output_logits"))
    return copies + steps * kept * bool(setting("return_dict_in_generate"))


def generation_patches(model: Any) -> list[Patch]:
    """What keeps ``generate`` from hooking the encoder for good, and from handing the model to ``torch.compile``."""
    if not is_pretrained(model):
        return []
    compiles = optional(f"transformers:GenerationMixin.{_MAY_COMPILE}", "keep generate from calling torch.compile")
    patches: list[Patch] = [(model, _MAY_COMPILE, lambda *_: False)] if compiles else []
    if model.config.is_encoder_decoder:
        encoder = model.get_encoder()
        patches.append((encoder, "_hf_hook", vars(encoder).get("_hf_hook", SimpleNamespace())))
    return patches


def _setting(model: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    configs = [kwargs.get("generation_config"), getattr(model, "generation_config", None)]
    values = [kwargs.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)
