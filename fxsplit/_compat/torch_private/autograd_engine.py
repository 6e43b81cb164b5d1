"""The backward graph, the engine that runs it, checkpoints, and ``torch.func``'s transforms."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from fxsplit._compat.features import Feature, find
from fxsplit._compat.torch_private.dispatcher import CALLS, dispatch_mode_depth, function_modes

#: The class of a custom function's ``ctx``, which is also its node in the backward graph.
CustomFunctionNode = torch.autograd.function.BackwardCFunction
#: The methods of that node through which autograd calls the function's ``backward``.
CUSTOM_BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if hasattr(CustomFunctionNode, name)]
#: Whether torch warns when a parameter's gradient comes from a node that runs on another accelerator.
WARNS_OF_OTHER_DEVICES_STREAMS = torch.__version__ < "2.13"

#: Keeping a graph that is not needed again only costs memory, until the results are dropped.
backward_retains_graph = find("torch._C:_autograd._get_current_graph_task_keep_graph", otherwise=lambda: True)
_top_saved_tensor_hooks = CALLS.needs("torch._C:_autograd._top_saved_tensors_default_hooks")
_will_run = find("torch._C:_will_engine_execute_node", otherwise=None)
#: A number for the running backward pass; -1 outside any.
backward_pass_id = CALLS.needs("torch._C:_current_graph_task_id")
#: Call a function when the running backward pass has ended without an error.
after_backward = CALLS.needs("torch.autograd:Variable._execution_engine.queue_callback")
_start_engine = CALLS.needs("torch.autograd:_engine_run_backward")


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def hook_table(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The dict that ``register_hook`` adds to. It belongs to the tensor's present node, and outlives the tensor."""
    tensor.register_hook(lambda _: None).remove()
    return tensor._backward_hooks  # type: ignore[return-value]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hook_tables(parameter: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before a gradient is added to ``.grad``, and those that run afterwards."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def saved_tensor_hooks() -> Any:
    return _top_saved_tensor_hooks(True)


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def run_as_soon_as_ready(node: Any) -> None:
    """Give a node of the backward graph priority over all but the accumulation of gradients."""
    node._set_sequence_nr(1 << 62)


def creation_order(node: Any) -> int:
    """A number that grows with each node of the backward graph that a thread makes."""
    return node._sequence_nr()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one for a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def may_reach(node: Any) -> bool:
    """Whether the running backward pass may bring a gradient to ``node``, which is not a leaf's."""
    return _will_run is None or _will_run(node)


def requested_nodes() -> Iterator[Any]:
    """The nodes of the ``inputs`` of every running ``autograd.grad`` and ``backward``.

    The engine does not tell these from the nodes on the way to them, so they are read from its callers' frames.
    """
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is _start_engine.__code__:
                _gradients, _retains_graph, _creates_graph, inputs, *_ = frame.f_locals["args"]
                yield from (each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in inputs)


def only_accumulates(parameter: torch.Tensor) -> bool:
    """Whether the running backward will add to ``parameter.grad`` without showing the addend to a hook."""
    if _will_run is None or tensor_hooks(parameter):
        return False
    try:
        return _will_run(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # Under autograd.grad, which asks for this very gradient.
        return False


def gradient_devices(node: Any) -> list[torch.device | None]:
    """Where each tensor input of a backward node expects its gradient."""
    return [None if edge is None else edge._input_metadata[index].device for edge, index in node.next_functions]


# ---- checkpoints -------------------------------------------------------------------------------

CheckpointFunction = torch.utils.checkpoint.CheckpointFunction
TRACED_CHECKPOINTS = Feature("trace a checkpoint")
#: The context that a non-reentrant checkpoint runs its function in.
CheckpointScope = TRACED_CHECKPOINTS.needs("torch.utils.checkpoint:_checkpoint_hook")
EAGER_CHECKPOINTS = Feature("run a checkpoint eagerly across devices, unless it has use_reentrant=True")
CheckpointFrame = EAGER_CHECKPOINTS.needs("torch.utils.checkpoint:_CheckpointFrame")


def refusing_checkpoints(feature: Feature, applies: Callable[[], object]) -> tuple[Any, str, Any]:
    """A patch that makes a non-reentrant checkpoint raise ``feature``'s error, on a thread where it ``applies``."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    enter = hooks.__enter__

    def checked(self: Any) -> None:
        if type(self).__module__ == torch.utils.checkpoint.__name__ and applies():
            feature.refuse()
        enter(self)

    return hooks, "__enter__", checked


@functools.cache
def before_clipping(hook: Callable[[Any], None]) -> None:
    """From now on, ``torch.nn.utils.clip_grad_norm_`` passes its parameters to ``hook`` before it scales anything."""

    def checked(parameters: Any, *args: Any, **kwargs: Any) -> None:
        hook(parameters)
        scale(parameters, *args, **kwargs)

    if scale := find("torch.nn.utils.clip_grad:_clip_grads_with_norm_", otherwise=None):
        vars(torch.nn.utils.clip_grad)["_clip_grads_with_norm_"] = checked


# ---- transforms --------------------------------------------------------------------------------

#: Whether ``torch.func`` has wrapped a tensor.
is_transformed = CALLS.needs("torch._C:_functorch.is_functorch_wrapped_tensor")
_is_batched = CALLS.needs("torch._C:_functorch.is_batchedtensor")
_is_legacy_batched = find("torch._C:_functorch.is_legacy_batchedtensor", otherwise=lambda _: False)
_is_in_functorch = CALLS.needs("torch._C:_are_functorch_transforms_active")


def is_vmapped(tensor: torch.Tensor) -> bool:
    return _is_legacy_batched(tensor) or _is_batched(tensor)


def is_transforming() -> bool:
    """Whether ``torch.func``, forward-mode AD or a tracer is at work. They cannot see through a custom function."""
    return _is_in_functorch() or torch.autograd.forward_ad._current_level >= 0 or torch.jit.is_tracing()


def transforms_active() -> bool:
    """Whether ``vmap``, forward-mode AD, a tracer or somebody's mode is watching this call."""
    return (
        any(not type(mode).__module__.startswith(("fxsplit.", "torch.utils._device")) for mode in function_modes())
        or dispatch_mode_depth() > 0
        or is_transforming()
    )
