"""Transformers' KV caches, which its models build unless told not to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn


def is_carrier(value: Any) -> bool:
    """Whether ``value`` is one of the library's own caches, or a layer of one, whose attributes are all its state."""
    kind: type = type(value)
    return _is_cache_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_cache_class(kind: type) -> bool:
    homes = [str(base.__module__) for base in kind.__mro__]
    is_container = issubclass(kind, Mapping)
    return homes[0].startswith("transformers.") and "transformers.cache_utils" in homes and not is_container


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
