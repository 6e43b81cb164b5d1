"""In an eager call, replaces each streamed weight among an op's operands by its unloaded tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxsplit._compat.torch_private import pytree
from fxsplit.runtime.streaming.loader import Loader

#: The attributes that are read from the unloaded tensor. The others, such as ``grad``, come from the parameter.
_GETTERS = {getattr(Tensor, name).__get__ for name in "data T H mT mH real device is_cpu is_cuda is_xpu is_mps".split()}
#: The functions that get the parameter itself, because they concern its identity or need none of its values.
_ABOUT_THE_PARAMETER = {
    *"backward grad requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook".split(),
    *"__delete__ __hash__ __deepcopy__ __reduce_ex__ __len__ size dim numel stride is_floating_point".split(),
}


def with_unloaded(loader: Loader, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments for a function that a function mode has intercepted."""
    name = getattr(func, "__name__", "")
    if name == "__set__":
        loader.forget(args[0])
        return args, kwargs
    if name in _ABOUT_THE_PARAMETER or (name == "__get__" and func not in _GETTERS):
        return args, kwargs
    streamed = loader.streamed.devices
    for value in (*args, *kwargs.values()):
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Tensor) and each in streamed:
                return pytree.tree_map_only(Tensor, loader.on_device, (args, kwargs))
    return args, kwargs
