"""Everything private to torch that fxsplit relies on, so that a new release has one file to break."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.utils._pytree as pytree
import torch.utils.checkpoint
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
    is_fake,
    unset_fake_temporarily,
)
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "SYMPY_INTERP",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "PythonPrinter",
    "ShapeEnv",
    "TorchDispatchMode",
    "pytree",
    "unset_fake_temporarily",
]

#: Raised when an op's result, or its shape, depends on values that fake tensors lack.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
#: Raised when an op or a tensor has no fake form.
NEEDS_REAL_TENSORS = (UnsupportedFakeTensorException, UnsupportedOperatorException, NotImplementedError)

# ---- the dispatcher ----------------------------------------------------------------------------

_Key: Any = torch._C.DispatchKey
_AUTOGRAD_KEYS = functools.reduce(
    torch._C.DispatchKeySet.__or__,
    map(torch._C.DispatchKeySet, (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView)),
)

without_function_modes = torch._C.DisableTorchFunction
#: Shape rules written in Python. Many of those in C++ would fix a symbolic size to its example.
symbolic_kernels = enable_python_dispatcher
without_autocast = torch._C._DisableAutocast
any_autocast_enabled = torch._C._is_any_autocast_enabled
has_storage = torch._C._has_storage
#: Unlike ``F.linear``, no library replaces it.
aten_linear = torch._C._nn.linear
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
function_mode_depth = torch._C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
#: Unlike entering a dispatch mode, these set no flag that other threads see.
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
pop_dispatch_mode = functools.partial(torch._C._pop_torch_dispatch_stack, None)
dispatch_mode_depth = torch._C._len_torch_dispatch_stack


def return_to_device(index: int) -> None:
    """Unlike ``set_device_index``, this creates no CUDA context on a GPU that has none."""
    torch._C._accelerator_maybeExchangeDevice(index)


def innermost_function_mode() -> Any:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def innermost_dispatch_mode() -> Any:
    depth = dispatch_mode_depth()
    return torch._C._get_dispatch_stack_at(depth - 1) if depth else None


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Let a dispatch mode see ops such as ``linear`` whole, before autograd decomposes them."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)


def remember_dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a context that dispatches as this thread does now."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return lambda: torch._C._ForceDispatchKeyGuard(*keys)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def autocasts_inside(op: OpOverload, device_type: str) -> bool:
    """Whether autocast passes over ``op`` itself, but may still act on the ops that it is made of."""
    suffix = "PrivateUse1" if device_type == torch._C._get_privateuse1_backend_name() else device_type.upper()
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel(f"Autocast{suffix}")


@functools.cache
def has_kernel(op: OpOverload, device_type: str) -> bool:
    """Whether the dispatcher has something to run for ``op`` on such a device. That may still refuse a dtype."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        op.name(), torch._C._dispatch_key_for_device(device_type)
    )


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among a call's arguments that ``op`` changes."""
    if not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def new_generator(device: torch.device) -> torch.Generator:
    """A generator that nothing else draws from. Not every backend can make one, but each can copy its default one."""
    try:
        return torch.Generator(device)
    except NotImplementedError:
        return torch._C._accelerator_getDefaultGenerator(device.index).clone_state()


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """A count of the writes to ``tensor``. Inference tensors keep none."""
    return -1 if tensor.is_inference() else tensor._version


def symbolic_size(shape_env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=example, source=source)
    assert isinstance(size, torch.SymInt)
    return size


def autocast_state() -> list[torch.dtype | None]:
    """Autocast's dtype on the CPU and on the accelerator, or None where it is off. Empty if it is off everywhere."""
    if not any_autocast_enabled():
        return []
    return [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _device_types()]


@contextlib.contextmanager
def autocast_restored() -> Iterator[None]:
    before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _device_types()]
    try:
        yield
    finally:
        for kind, enabled, dtype in before:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", *([accelerator.type] if accelerator and torch.amp.is_autocast_available(accelerator.type) else [])]


@contextlib.contextmanager
def without_any_mode() -> Iterator[None]:
    with without_function_modes(), torch.utils._python_dispatch._disable_current_modes():
        yield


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
PURE_CLASSES = (torch._C.TensorBase, torch._C._FunctionBase, torch._C._LegacyVariableBase, *torch._tensor_classes)
#: Ops as objects. The recorder sees their calls.
INERT_CLASSES = (
    *(OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace),
    *(torch.library.CustomOpDef, torch.jit.ScriptFunction),
)
#: The check of ``nn.TransformerEncoder``'s mask, to which fake tensors make up an answer.
IS_LEFT_ALIGNED = torch.ops.aten._nested_tensor_from_mask_left_aligned.default
_OP_MODULES = tuple(getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special"))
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


def is_function_holder(receiver: Any) -> bool:
    """Whether the ``__self__`` of a C function is just where it lives: a module, or pybind11's record of it."""
    return isinstance(receiver, ModuleType) or type(receiver).__name__.startswith(("PyCapsule", "pybind11"))


def reveals_tracing(value: Any) -> bool:
    """Whether ``value`` is a means to tell a fake tensor from a real one."""
    return value is FakeTensor or value is is_fake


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


# ---- CUDA's kernels ----------------------------------------------------------------------------

flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
plain_attention = torch.ops.aten._scaled_dot_product_attention_math


def pack_for_cudnn(op: Any, named: dict[str, Any]) -> None:
    """Put a recurrent op's weights in one buffer, as ``flatten_parameters`` does. cuDNN would copy them, and warn."""
    weights, layers, states = list(named["params"]), named["num_layers"], named["hx"]
    if not torch.backends.cudnn.is_acceptable(weights[0]):
        return
    widths = [each.shape[-1] for each in (states if isinstance(states, list | tuple) else [states])]
    mode = ["rnn_relu", "rnn_tanh", "lstm", "gru"].index(op.overloadpacket.__name__)
    sizes = weights[0].shape[1], mode, widths[-1], widths[0] if widths[0] != widths[-1] else 0, layers
    each_layer = len(weights) // (layers * (1 + named["bidirectional"]))
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(weights, each_layer, *sizes, named["batch_first"], named["bidirectional"])


# ---- autograd ----------------------------------------------------------------------------------

#: The class of a custom function's ``ctx``, which is also its node in the backward graph.
CustomFunctionNode = torch.autograd.function.BackwardCFunction
#: The methods of that node through which autograd calls the function's ``backward``.
CUSTOM_BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if hasattr(CustomFunctionNode, name)]
CheckpointFunction = torch.utils.checkpoint.CheckpointFunction
CheckpointFrame = torch.utils.checkpoint._CheckpointFrame
#: The context that a non-reentrant checkpoint runs its function in.
CheckpointScope = torch.utils.checkpoint._checkpoint_hook
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

#: Whether torch warns when a parameter's gradient comes from a node that runs on another accelerator.
WARNS_OF_OTHER_DEVICES_STREAMS = torch.__version__ < "2.13"

running_backward_node = torch._C._current_autograd_node


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether ``torch.func`` has wrapped it."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_vmapped(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_as_soon_as_ready(node: Any) -> None:
    """Give a node of the backward graph priority over all but the accumulation of gradients."""
    node._set_sequence_nr(1 << 62)


def is_transforming() -> bool:
    """Whether ``torch.func``, forward-mode AD or a tracer is at work. They cannot see through a custom function."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def transforms_active() -> bool:
    """Whether ``vmap``, forward-mode AD, a tracer or somebody's mode is watching this call."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return (
        any(not type(mode).__module__.startswith(("fxsplit.", "torch.utils._device")) for mode in modes)
        or torch._C._len_torch_dispatch_stack() > 0
        or is_transforming()
    )


def only_accumulates(parameter: torch.Tensor) -> bool:
    """Whether the running backward will add to ``parameter.grad`` without showing the addend to a hook."""
    if tensor_hooks(parameter):
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # Under autograd.grad, which asks for this very gradient.
        return False


def gradient_devices(node: Any) -> list[torch.device | None]:
    """Where each tensor input of a backward node expects its gradient."""
    return [None if edge is None else edge._input_metadata[index].device for edge, index in node.next_functions]


# ---- modules -----------------------------------------------------------------------------------

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
#: All that a module's ``state_dict`` is made from.
STATE_TABLES = (*MEMBER_TABLES, "_non_persistent_buffers_set")
GLOBAL_HOOK_TABLES = tuple(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)
#: The method behind ``module(...)``, which runs the hooks and ``forward``.
CALL = "_call_impl"
#: An attribute that, when set, ``module(...)`` calls instead. Unlike a hook, copies do not inherit it.
CALL_OVERRIDE = "_compiled_call_impl"
#: The method behind ``to``, ``cuda``, ``half`` and the like.
CONVERT = "_apply"


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    tables = (*GLOBAL_HOOK_TABLES, *(vars(module)[table] for table in HOOK_TABLES))
    return [hook for table in tables for hook in table.values()]


def add_to_each(totals: Sequence[torch.Tensor], addends: Sequence[torch.Tensor]) -> None:
    torch._foreach_add_(list(totals), list(addends))


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class or a Python module for a while."""
    missing = object()
    original = vars(owner).get(name, missing)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


# ---- tensors whose values are elsewhere --------------------------------------------------------

no_torch_function: Any = torch._C._disabled_torch_function_impl
copy_on_write = torch._lazy_clone


def hollow_tensor(
    kind: Any, shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None, device: torch.device
) -> Any:
    """A tensor without memory, whose ops go to ``kind.__torch_dispatch__``."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)


def hollow_like(kind: Any, outline: torch.Tensor, device: torch.device) -> Any:
    """Likewise, with the dtype and the whole layout of ``outline``."""
    layout = outline.shape, outline.stride(), outline.storage_offset()
    return torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=outline.dtype, device=device)


def without_python_dispatch() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


def set_state_dict_pre_hook(module: nn.Module, key: Any, hook: Callable[..., Any] | None) -> None:
    """Unlike a handle, ``key`` finds the hook in a copy of the module too. None removes it."""
    if hook is None:
        module._state_dict_pre_hooks.pop(key, None)
    else:
        module._state_dict_pre_hooks[key] = hook


def swap_contents(tensor: torch.Tensor, other: torch.Tensor, kind: type[torch.Tensor]) -> None:
    """``torch.utils.swap_tensors`` that keeps ``tensor``'s attributes and hooks, and allows references to it."""
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    tensor.__class__, other.__class__ = kind, type(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    for name, table in hooks.items():
        if table is not None:
            setattr(tensor, name, table)


def restorer(module: nn.Module) -> Callable[[], None]:
    """A function that gives the module the attributes, parameters, buffers and children that it has now."""
    tables = [vars(module), module._parameters, module._buffers, module._modules]
    saved = [dict(table) for table in tables]

    def restore() -> None:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            table.update(contents)

    return restore


def remove_state_dict_hooks(module: nn.Module, unwanted: Sequence[Callable[..., Any]]) -> None:
    for key in [key for key, hook in module._state_dict_hooks.items() if hook in unwanted]:
        del module._state_dict_hooks[key]


#: The matrix product of a mixture of experts, with a group of rows for each expert.
GROUPED_MM = torch.ops.aten._grouped_mm.default
