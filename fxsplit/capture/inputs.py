"""The arguments of a call, and everything about them that a graph depends on."""

from __future__ import annotations

import types
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from fxsplit import devices, integrations
from fxsplit._compat.torch_private import FakeTensor, autocast_state
from fxsplit.capture.audit.guards import VALUES, is_value
from fxsplit.capture.packing import Packing, unpack
from fxsplit.capture.sizes import Shapes
from fxsplit.trees import flatten, reachable_tensors

_LOCAL_TYPES = (torch.Tensor, torch.nn.Parameter)
_FEW_TOKENS = 16


@dataclass(frozen=True)
class Inputs:
    """``(args, kwargs)``, flattened. A tensor that is passed twice is in ``tensors`` once.

    The contents of the KV ``caches`` and any counters come after the arguments' own leaves and tensors.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    packing: Packing
    tensors: list[torch.Tensor]
    caches: list[Any]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_counters: bool = False) -> Inputs:
        leaves, packing, caches = unpack((args, kwargs), with_counters=with_counters)
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
        return cls(args, kwargs, leaves, packing, list(tensors.values()), caches)

    @property
    def device(self) -> torch.device | None:
        """Where the results belong: with the first tensor, or else with those inside the arguments' objects."""
        if self.own_tensors:
            return self.own_tensors[0].device
        inside = reachable_tensors((self.args, self.kwargs), integrations.is_cache)
        return min((each.device for each in inside), key=lambda device: device.type == "cpu", default=None)

    @property
    def shapes(self) -> Shapes:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    @cached_property
    def own_tensors(self) -> list[torch.Tensor]:
        """Those that do not only come in a cache."""
        own = {id(leaf) for leaf in self.leaves[: self.packing.own_leaves] if isinstance(leaf, torch.Tensor)}
        return self.tensors[: len(own)]

    @property
    def most_elements(self) -> int:
        """The size of the largest of ``own_tensors``."""
        return max((each.numel() for each in self.own_tensors), default=0)

    @property
    def cached_tensors(self) -> list[torch.Tensor]:
        """Those that only come in a cache, and hold more than a size or a setting."""
        return [tensor for tensor in self.tensors[len(self.own_tensors) :] if tensor.dim() > 2]

    @property
    def is_decoding(self) -> bool:
        """Whether the call adds a few tokens to a cache. Each micro-batch of it would take as long as the whole."""
        if torch.is_grad_enabled() or not self.cached_tensors:
            return False
        return any(tensor.dim() in (2, 3) and tensor.shape[1] <= _FEW_TOKENS for tensor in self.own_tensors)

    @cached_property
    def opaque(self) -> str | None:
        """The type of an argument that a graph can neither take as an input nor treat as a constant."""
        return next((type(leaf).__name__ for leaf in self.leaves if not is_transparent(leaf)), None)

    def replace_tensors(self, tensors: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.replace_tensors_and_caches(tensors)[0]

    def replace_tensors_and_caches(self, tensors: list[Any]) -> tuple[Any, list[Any]]:
        """``(args, kwargs)`` with other tensors, and the copies of the caches that are in them."""
        by_id = dict(zip(map(id, self.tensors), tensors, strict=True))
        return self.packing.build_with_caches([by_id.get(id(leaf), leaf) for leaf in self.leaves])

    def names(self) -> list[str]:
        """For each tensor, the keyword or position that it came in."""
        named = [*((f"arg{index}", arg) for index, arg in enumerate(self.args)), *self.kwargs.items()]
        found = {id(leaf): name for name, arg in reversed(named) for leaf in flatten(arg)[0]}
        return [found.get(id(tensor), "state") for tensor in self.tensors]

    def signature(self) -> tuple[Any, ...]:
        """Equal for calls that can share a graph, given the same model state and fitting shapes."""
        position = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        return (
            self.packing,
            [position[id(leaf)] if id(leaf) in position else _constant(leaf) for leaf in self.leaves],
            list(map(_metadata, self.tensors)),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            autocast_state(),
        )


def is_transparent(leaf: Any) -> bool:
    """Whether a graph can take ``leaf`` as an input, or treat it as a constant."""
    if isinstance(leaf, torch.Tensor):
        is_plain = type(leaf) is FakeTensor or devices.is_plain(leaf)
        is_dense = leaf.layout == torch.strided and not leaf.is_nested and not leaf.is_quantized
        return is_plain and is_dense and (type(leaf) not in _LOCAL_TYPES or all(map(is_value, vars(leaf).values())))
    return isinstance(leaf, (*VALUES, slice, torch.SymInt, torch.SymFloat)) or callable(leaf)


def _metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a trace takes from an input, besides its sizes."""
    order = () if tensor.is_contiguous() else tensor.dim_order()
    layout = tensor.dim(), order, order and tensor.permute(order).is_contiguous()
    attributes = vars(tensor) if type(tensor) in _LOCAL_TYPES else {}
    held = [(name, _held(value)) for name, value in attributes.items()]
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, layout, held


def _constant(leaf: Any) -> Any:
    """What identifies an argument that is not a tensor. A lambda written in a loop is the same each time."""
    if isinstance(leaf, types.FunctionType):
        held = [*(cell.cell_contents for cell in leaf.__closure__ or ()), *(leaf.__defaults__ or ())]
        return leaf.__code__, [_held(each) for each in held], _held(leaf.__kwdefaults__)
    if isinstance(leaf, partial):
        keywords = {name: _held(each) for name, each in leaf.keywords.items()}
        return _constant(leaf.func), [*map(_held, leaf.args)], keywords
    return _held(leaf)


def _held(value: Any) -> Any:
    """Equal for equal plain values. Any other object is known by its id, and is kept so that no other gets that id."""
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
    by_value = isinstance(value, types.MethodType) or all(map(is_value, parts))
    return (type(value), value.hex() if isinstance(value, float) else value) if by_value else (id(value), value)
