"""Fake tensors, symbolic sizes, and what a trace must know about torch's own code."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxsplit._compat.features import find
from fxsplit._compat.torch_private.dispatcher import GRAPHS, OpOverload

_FAKE, _SHAPES = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
else:
    FakeTensor = GRAPHS.needs(f"{_FAKE}:FakeTensor")
    ShapeEnv = GRAPHS.needs(f"{_SHAPES}:ShapeEnv")

FakeTensorMode = GRAPHS.needs(f"{_FAKE}:FakeTensorMode")
unset_fake_temporarily = GRAPHS.needs(f"{_FAKE}:unset_fake_temporarily")
_is_fake = GRAPHS.needs(f"{_FAKE}:is_fake")
_as_meta_tensors = GRAPHS.needs(f"{_FAKE}:in_kernel_invocation_manager")
#: Raised when an op's result, or its shape, depends on values that fake tensors lack.
NEEDS_VALUES = (
    GRAPHS.needs(f"{_FAKE}:DataDependentOutputException"),
    GRAPHS.needs(f"{_FAKE}:DynamicOutputShapeException"),
    GRAPHS.needs(f"{_SHAPES}:GuardOnDataDependentSymNode"),
)
#: Raised when an op or a tensor has no fake form.
NEEDS_REAL_TENSORS = (
    GRAPHS.needs(f"{_FAKE}:UnsupportedFakeTensorException"),
    GRAPHS.needs(f"{_FAKE}:UnsupportedOperatorException"),
    NotImplementedError,
)
SYMPY_INTERP = GRAPHS.needs(f"{_SHAPES}:SYMPY_INTERP")
PythonPrinter = GRAPHS.needs("torch.utils._sympy.printers:PythonPrinter")
#: Shape rules written in Python. Many of those in C++ would fix a symbolic size to its example.
symbolic_kernels = GRAPHS.needs("torch._dispatch.python:enable_python_dispatcher")
_ConstantSource = GRAPHS.needs("torch._dynamo.source:ConstantSource")
_DYNAMIC = GRAPHS.needs(f"{_SHAPES}:DimDynamic.DYNAMIC")


def symbolic_size(shape_env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    source = _ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, dynamic_dim=_DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=example, source=source)
    assert isinstance(size, torch.SymInt)
    return size


def fake_mode_for(shape_env: ShapeEnv | None) -> Any:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)
    # With symbolic sizes, an entry of torch's own cache takes longer to make than the result, and serves one trace.
    mode.cache_enabled = shape_env is None
    return mode


def device_of(fake: Any) -> torch.device:
    return fake.fake_device


def has_known_value(fake: FakeTensor) -> bool:
    """Whether it was made from a Python number, which torch goes on computing with."""
    return fake.constant is not None


def cloner_of(fake: Any) -> Callable[[], torch.Tensor]:
    """A quick way to make more fakes with this one's sizes, strides and storage, and with no history."""
    with _as_meta_tensors(fake.fake_mode), torch.no_grad():
        meta = torch.ops.aten.detach.default(fake)
    return functools.partial(FakeTensor, fake.fake_mode, meta, fake.device)


def reveals_tracing(value: Any) -> bool:
    """Whether ``value`` is a means to tell a fake tensor from a real one."""
    return value is FakeTensor or value is _is_fake


def pass_for(fake: torch.Tensor, real: torch.Tensor) -> None:
    """Give ``fake`` the attributes of an input, and let ``isinstance`` take it for a parameter if that is one."""
    if type(real) in (torch.Tensor, nn.Parameter):
        vars(fake).update(vars(real))
    if isinstance(real, nn.Parameter):
        vars(fake)["_is_param"] = True


def attributes_of(fake: torch.Tensor) -> dict[str, Any]:
    """The attributes of a fake tensor, less those that make it one, and hints for ``torch.compile``."""
    own = (*FakeTensor.__annotations__, "fake_device", "_fake_device", "_is_param", "_debug_trace")
    return {
        name: value
        for name, value in vars(fake).items()
        if name not in own and "_memo" not in name and not name.startswith("_dynamo")
    }


# ---- what the audit knows about torch's own code -----------------------------------------------

#: The modules that tracing is made of, or whose contexts a graph stands for. The audit does not look into them.
TRACING_MODULES = tuple(
    f"torch.{name}"
    for name in (
        "_compile _dynamo _guards _library _logging _ops _subclasses overrides fx.experimental amp cuda.amp cpu.amp "
        "autograd.function autograd.grad_mode autograd.graph autograd.profiler utils._contextlib utils._device "
        "utils._python_dispatch utils._pytree utils._stats utils._sympy utils.checkpoint"
    ).split()
)
#: Classes written in C whose methods are ops, or only describe tensors.
PURE_CLASSES = (
    *(GRAPHS.needs(f"torch._C:{name}") for name in ("TensorBase", "_FunctionBase", "_LegacyVariableBase")),
    *find("torch:_tensor_classes", otherwise=()),
)
#: Ops as objects. The recorder sees their calls.
INERT_CLASSES = (
    *(OpOverload, GRAPHS.needs("torch._ops:OpOverloadPacket"), GRAPHS.needs("torch._ops:_OpNamespace")),
    *(torch.library.CustomOpDef, torch.jit.ScriptFunction),
)
#: The check of ``nn.TransformerEncoder``'s mask, to which fake tensors make up an answer.
IS_LEFT_ALIGNED = find("torch:ops.aten._nested_tensor_from_mask_left_aligned.default", otherwise=object())
_OP_MODULES = [
    GRAPHS.needs(f"torch._C:{name}") for name in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special")
]
_RECORDED = re.compile(r"autocast|_grad_enabled|_has_torch_function|_log_api_usage|device_properties|_infer_size")


def is_recorded(function: Any) -> bool:
    """Whether a function of torch's that is written in C is an op, or else is part of the graph or has no effect."""
    name = getattr(function, "__name__", "")
    if any(getattr(module, name, None) is function for module in _OP_MODULES):
        return True
    return str(getattr(function, "__module__", "")).startswith("torch") and _RECORDED.search(name) is not None


def bindings_named(name: str) -> list[Callable[..., Any] | str]:
    """torch's functions in C that may call the op ``name``. A method of tensors is given by its name."""
    found = (vars(module).get(name) for module in (torch, *_OP_MODULES) if isinstance(module, ModuleType))
    functions = list(filter(inspect.isbuiltin, found))
    is_method = inspect.ismethoddescriptor(method := getattr(torch.Tensor, name, None)) and callable(method)
    return [*functions, *([name] if is_method else [])]


def really_called(function: Any, caller: FrameType) -> Any:
    """The function of torch's whose call has reached a function mode. ``caller`` is the frame that called the mode.

    torch finds ``function`` by name. If the user has put a wrapper under that name, a mode would run it a second time.
    """
    if type(function) is not FunctionType or function.__globals__.get("__name__", "").startswith("torch."):
        return function
    if caller.f_code is torch.overrides.handle_torch_function.__code__ and (original := caller.f_back):
        is_torchs = original.f_globals.get("__name__", "").startswith("torch.") and not original.f_code.co_freevars
        return FunctionType(original.f_code, original.f_globals) if is_torchs else function
    homes = (torch.Tensor, PURE_CLASSES[0]), (torch, _OP_MODULES[0])
    named = ((natives, name) for public, natives in homes for name, each in vars(public).items() if each is function)
    return next((getattr(natives, name, function) for natives, name in named), function)


def is_function_holder(receiver: Any) -> bool:
    """Whether the ``__self__`` of a C function is just where it lives: a module, or pybind11's record of it."""
    return isinstance(receiver, ModuleType) or type(receiver).__name__.startswith(("PyCapsule", "pybind11"))
