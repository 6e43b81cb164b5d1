"""Example inputs, from shapes as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.errors import FxsplitError, suggestion

MAX_ELEMENTS = 1 << 40

_SPEC = re.compile(
    r"(?:(?P<name>[^\W\d][\w.]*)\s*[=:]\s*)?[(\[]?\s*"
    r"(?P<shape>\d{1,15}(?:\s*[x,*\N{MULTIPLICATION SIGN}]\s*\d{1,15})*)"
    r",?\s*[)\]]?(?:\s*:\s*(?P<dtype>[\w.]+))?",
    re.IGNORECASE,
)
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_HOLDS_INTEGERS = re.compile(r"(.*_)?(ids|labels|tokens|idx|attention_mask)")


@dataclass(frozen=True)
class InputSpec:
    """An input without its values. One with no name is positional, and one named ``a.b`` is an entry of a dict."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or math.prod(self.shape) > MAX_ELEMENTS:
            raise FxsplitError(f"An input of shape {list(self.shape)} is empty, or over the limit of 2**40 elements.")

    @classmethod
    def parse(cls, text: str) -> InputSpec:
        match = _SPEC.fullmatch(text.strip())
        if match is None:
            raise FxsplitError(f"Cannot read --input {text!r}. Write a shape as 8x3x224x224 or tokens=8x128:int64.")
        shape = tuple(int(length) for length in re.findall(r"\d+", match["shape"]))
        return cls(match["name"], shape, dtype_called(match["dtype"]) if match["dtype"] else None)

    def tensor(self, floating: torch.dtype, device: str) -> torch.Tensor:
        """Integers are 1, which is both a valid index and a mask that hides nothing."""
        dtype = self.dtype or (torch.int64 if _HOLDS_INTEGERS.fullmatch(self.name or "") else floating)
        return (torch.rand if dtype.is_floating_point else torch.ones)(self.shape, dtype=dtype, device=device)


def dtype_called(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = getattr(torch, _SHORT_DTYPES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        known = ("float32", "bfloat16", "float16", "float64", "int64", "int32", "bool")
        raise FxsplitError(f"{text!r} is not a dtype.{suggestion(name, known)}")
    return dtype


def arguments(
    specs: Sequence[InputSpec], floating: torch.dtype, device: str
) -> tuple[tuple[torch.Tensor, ...], dict[str, Any]]:
    """The positional and the keyword arguments of a call."""
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise FxsplitError(f"--input gives {repeated[0]} twice.")
    args = tuple(spec.tensor(floating, device) for spec in specs if not spec.name)
    kwargs: dict[str, Any] = {}
    for spec in filter(lambda each: each.name, specs):
        outer, _, inner = str(spec.name).rpartition(".")
        if outer in names:
            raise FxsplitError(f"--input gives {outer} both as a tensor and as a dict.")
        (kwargs.setdefault(outer, {}) if outer else kwargs)[inner] = spec.tensor(floating, device)
    return args, kwargs
