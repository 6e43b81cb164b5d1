"""Transformers models build a KV cache unless told not to. Where nothing generates, nobody wants one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def cache_switch(model: nn.Module) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context in which ``model`` builds a cache only if its caller asks. The configs are put back after it."""
    configs: list[Any] = [module.config for module in model.modules() if hasattr(module, "config_class")]

    @contextlib.contextmanager
    def without_caches() -> Iterator[None]:
        caching = [config for config in configs if getattr(config, "use_cache", None) is True]
        for config in caching:
            config.use_cache = False
        try:
            yield
        finally:
            for config in caching:
                config.use_cache = True

    return without_caches
