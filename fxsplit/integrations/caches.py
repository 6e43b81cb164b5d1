"""Transformers' KV caches: how to recognize them, and what they need on a model that spans devices."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, has_torch_function

from fxsplit.integrations.private_names import optional
from fxsplit.trees import map_tensors

_MODULE = "transformers.cache_utils"
_FILL = "_fxsplit_fill"
_PATCHED = "_fxsplit_takes_any_device"


def is_library_cache(value: Any) -> bool:
    """Whether ``value`` is one of the library's own caches, or a layer of one, whose attributes are all its state."""
    kind: type = type(value)
    return _is_cache_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_cache_class(kind: type) -> bool:
    homes = [str(base.__module__) for base in kind.__mro__]
    is_container = issubclass(kind, Mapping)
    return homes[0].startswith("transformers.") and _MODULE in homes and not is_container


def is_cache(value: Any) -> bool:
    """Whether ``value`` is a cache of transformers or a layer of one, the user's subclasses included."""
    return any(base.__module__ == _MODULE for base in type(value).__mro__) and not isinstance(value, Mapping)


def asks_for_cache(kwargs: Mapping[str, Any]) -> bool:
    """Whether a caller shows that it will read the cache, as a loop does that starts with ``past_key_values=None``.

    A model that only passes its own defaults on to its decoder names ``use_cache`` too.
    """
    return kwargs.get("use_cache", "cache" in kwargs or "past_key_values" in kwargs) is True


def fill_on_use(cache: Any, fill: Callable[[], None]) -> None:
    """Have ``fill`` called before the state of ``cache`` is used. It must restore the class, and replace that state."""
    vars(cache)[_FILL] = fill
    cache.__class__ = _lazy_subclass(cache.__class__)


@functools.cache
def _lazy_subclass(kind: type) -> type:
    def get(cache: Any, name: str) -> Any:
        state = object.__getattribute__(cache, "__dict__")
        if name in state or name in ("__dict__", "__reduce_ex__"):
            state[_FILL]()
        return object.__getattribute__(cache, name)

    def set_(cache: Any, name: str, value: Any) -> None:
        vars(cache)[name] = value

    # transformers would register a subclass with a `_layer_type` as that type's class.
    members = {"__module__": kind.__module__, "_layer_type": None, "__getattribute__": get, "__setattr__": set_}
    return type(kind.__name__, (kind,), members)


def let_caches_take_any_device() -> None:
    """Let the caches' methods take tensors from any device. Each layer of a split model's cache is on its own."""
    members = vars(optional(f"{_MODULE}:", "let caches take tensors from any device") or object).values()
    kinds = [each for each in members if isinstance(each, type) and _is_cache_class(each)]
    while kinds:
        kind = kinds.pop()
        kinds += filter(_is_cache_class, kind.__subclasses__())
        for name, method in list(vars(kind).items()):
            if not name.startswith("_") and _takes_tensors(method) and not hasattr(method, _PATCHED):
                setattr(kind, name, _across_devices(method))


def _takes_tensors(method: Any) -> bool:
    parameters = list(inspect.signature(method).parameters.values())[1:] if inspect.isfunction(method) else []
    return any("Tensor" in str(each.annotation) or each.name in ("indices", "beam_idx") for each in parameters)


def _across_devices(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(cache, *args, **kwargs)
        given = _tensors([*args, *kwargs.values()])
        # A trace and an eager call have modes of their own, which look after devices.
        if has_torch_function(given) or len({each.device for each in (*given, *_tensors(vars(cache).values()))}) < 2:
            return method(cache, *args, **kwargs)
        with _OnFirstDevice():
            return method(cache, *args, **kwargs)

    setattr(wrapper, _PATCHED, True)
    return wrapper


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those with dimensions among ``values`` and in the lists and dicts among them."""
    groups = (
        each if type(each) in (list, tuple) else each.values() if type(each) is dict else (each,) for each in values
    )
    return [each for group in groups for each in group if isinstance(each, torch.Tensor) and each.dim()]


class _OnFirstDevice(TorchFunctionMode):
    """Runs each op on the device of its first operand, which in a cache's methods is the cache's own tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        devices = [each.device for each in _tensors(args)]
        if len(set(devices)) > 1:
            args = map_tensors(lambda each: each.to(devices[0]), args)
        return func(*args, **(kwargs or {}))
