"""What an op computes, moves and keeps, read off a run on fake tensors. It needs no device and no memory."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from cost_models.compute import Kernel
from fxsplit._compat import torch_private as private
from fxsplit.devices import Device
from fxsplit.interrupts import signals_deferred
from fxsplit.measure.cases import Case
from fxsplit.measure.gpu_kernels import as_on
from fxsplit.trees import tensors_in

aten = torch.ops.aten

#: Ops that read only as much as they write, however large the table that they read from.
_GATHERS = {aten.embedding, aten.index_select, aten.index, aten.gather}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
#: For each type of device, the one whose footprints serve them all.
_LOCATIONS: dict[str, torch.device] = {}


@dataclass(frozen=True)
class Footprint:
    """The kernels of an op's forward and backward, and its memory.

    Attributes:
        saved_operands: The operands that backward needs, by position.
        saves_result: Whether it needs the result.
        saved_bytes: What else it keeps for backward.
        forward_bytes: The most that forward allocates at once, its result included, besides ``saved_bytes``.
        backward_bytes: The same for backward, the operands' gradients included.
    """

    forward: tuple[Kernel, ...] = ()
    backward: tuple[Kernel, ...] = ()
    saved_operands: frozenset[int] = frozenset()
    saves_result: bool = False
    saved_bytes: int = 0
    forward_bytes: int = 0
    backward_bytes: int = 0

    @functools.cached_property
    def flops(self) -> int:
        return sum(kernel.flops for kernel in (*self.forward, *self.backward))


def footprint(case: Case, device: Device) -> Footprint:
    if case.is_recurrent and (device.card or device.location.type == "cuda"):
        return _with_cudnn(case)
    if case.is_expert_product:
        return _of_experts(case)
    location = _LOCATIONS.setdefault(device.location.type, device.location)
    return _on_fakes(as_on(device.card, case) if device.card else case, location)


def _of_experts(case: Case) -> Footprint:
    """A product for each expert, on an equal share of the rows. Fake tensors cannot tell the groups' sizes."""
    rows, weights, _ = case.operands
    (experts, _, width), count = weights.shape, rows.shape[0]
    used, result_bytes = max(min(experts, count), 1), count * width * rows.dtype.itemsize
    moved_bytes = (rows.size_bytes + result_bytes) // used + weights.size_bytes // experts
    forward = (Kernel(2 * math.prod(rows.shape) * width // used, moved_bytes, _name(rows.dtype)),) * used
    trained = [each for each in (rows, weights) if each.requires_grad]
    return Footprint(
        forward=forward,
        backward=len(trained) * forward,
        saved_operands=frozenset(index for index, other in enumerate((weights, rows)) if other.requires_grad),
        forward_bytes=result_bytes,
        backward_bytes=sum(each.size_bytes for each in trained),
    )


def _with_cudnn(case: Case) -> Footprint:
    """A recurrent layer. Fake tensors give cuDNN's reserve for backward no size, though it is most of the memory."""
    named = case.arguments
    steps, states = named.get("input") or named["data"], named["hx"]
    layers, rows, width = (states[-1] if isinstance(states, list | tuple) else states).shape
    tokens, weights = math.prod(steps.shape[:-1]), sum(math.prod(each.shape) for each in named["params"])
    dtype, gates = case.autocast or steps.dtype, named["params"][0].shape[0] // width
    states_bytes, weight_bytes = tokens * layers * width * dtype.itemsize, weights * dtype.itemsize
    result_bytes = states_bytes // named["num_layers"]
    # Each layer takes one step at a time.
    step = Kernel(2 * rows * weights // layers, weight_bytes // layers, _cudnn_dtype(dtype))
    forward = (step,) * (layers * math.ceil(tokens / rows))
    forward_bytes = result_bytes + gates * states_bytes + weight_bytes
    if not any(operand.requires_grad for operand in case.operands):
        return Footprint(forward, forward_bytes=forward_bytes)
    return Footprint(
        forward=forward,
        backward=2 * forward,
        saved_operands=frozenset(range(len(case.operands))),
        saves_result=True,
        saved_bytes=(gates + 2) * states_bytes + weight_bytes,
        forward_bytes=forward_bytes,
        backward_bytes=forward_bytes + steps.size_bytes,
    )


def _cudnn_dtype(dtype: torch.dtype) -> str:
    """By default cuDNN multiplies float32 in TF32, on the cards that have it."""
    return "tensorfloat32" if dtype == torch.float32 else _name(dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=8192)
def _on_fakes(case: Case, device: torch.device) -> Footprint:
    with (
        signals_deferred(),
        _failures_unlogged(),
        private.FakeTensorMode(allow_non_fake_inputs=True),
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            return _observe(case, device)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            return _from_sizes(case, may_multiply=not isinstance(error, private.NEEDS_VALUES))


def _from_sizes(case: Case, *, may_multiply: bool) -> Footprint:
    """A guess for an op that fake tensors cannot run, which errs on the side of too much.

    An op whose result's shape depends on values selects elements. Any other may be a product of its largest operands.
    """
    moved_bytes = sum(each.size_bytes for each in case.operands)
    matrices = [each for each in case.operands if each.dtype.is_floating_point and len(each.shape) > 1]
    sizes = sorted(math.prod(each.shape) for each in matrices)
    flops = 2 * sizes[-1] * math.isqrt(sizes[-2]) if may_multiply and len(sizes) > 1 else 0
    forward = (Kernel(flops, 2 * moved_bytes, _name(matrices[0].dtype) if matrices else "float32"),)
    if not any(each.requires_grad for each in case.operands):
        return Footprint(forward, forward_bytes=moved_bytes)
    saved = frozenset(range(len(case.operands)))
    return Footprint(forward, 2 * forward, saved, forward_bytes=moved_bytes, backward_bytes=moved_bytes)


@contextlib.contextmanager
def _failures_unlogged() -> Iterator[None]:
    """Fake tensors log an error as well as raising it. Drop those records, and no other thread's."""
    logger, thread = logging.getLogger(private.FakeTensor.__module__), threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)


def _observe(case: Case, device: torch.device) -> Footprint:
    operands = [operand.make(device) for operand in case.operands]
    run = case.bound_to(operands, device)
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[private.storage_id(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with _Meter() as forward, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = run()
    differentiable = [result for result in results if result.grad_fn is not None]
    gradients = list(map(torch.empty_like, differentiable))
    with _Meter() as backward:
        if differentiable:
            wanted = [operand for operand in operands if operand.requires_grad]
            torch.autograd.grad(differentiable, wanted, gradients, allow_unused=True)

    inputs, outputs = ([private.storage_id(tensor) for tensor in each] for each in (operands, results))
    saved_bytes = sum(size for storage, size in saved.items() if storage not in (*inputs, *outputs))
    return Footprint(
        forward=tuple(forward.kernels),
        backward=tuple(backward.kernels),
        saved_operands=frozenset(index for index, storage in enumerate(inputs) if storage in saved),
        saves_result=any(storage in saved and storage not in inputs for storage in outputs),
        saved_bytes=saved_bytes,
        forward_bytes=max(forward.peak_bytes - saved_bytes, 0),
        backward_bytes=backward.peak_bytes,
    )


class _Meter(private.TorchDispatchMode):
    """Counts kernels, and the memory that they allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self.peak_bytes = 0
        self._live_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read, written = tensors_in([list(args), dict(kwargs or {})]), tensors_in(result)
        known = set(map(private.storage_id, read))
        fresh = [tensor for tensor in written if private.storage_id(tensor) not in known]
        for storage in (tensor.untyped_storage() for tensor in fresh):
            self._allocate(storage.nbytes())
            weakref.finalize(storage, self._allocate, -storage.nbytes())
        if func.overloadpacket is aten._safe_softmax:  # Its kernel makes a mask of booleans.
            self.peak_bytes = max(self.peak_bytes, self._live_bytes + written[0].numel())
        if (fresh or (written and private.schema(func).is_mutable)) and func.overloadpacket not in _ALLOCATIONS:
            touched = written + (written if func.overloadpacket in _GATHERS else read)
            moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)
            dtype = (_cudnn_dtype if func.overloadpacket in _CONVOLUTIONS else _name)(written[0].dtype)
            self.kernels.append(Kernel(_flops(func, args, kwargs or {}, result), moved, dtype))
        return result

    def _allocate(self, size_bytes: int) -> None:
        self._live_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _flops(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """torch's count, except where that is missing, or wrong for grouped convolutions or grouped heads."""
    if op.__name__.startswith("_scaled_dot_product"):
        is_backward = "backward" in op.__name__
        query, key, value = args[is_backward:][:3]
        pairs, width, value_width = math.prod(query.shape[:-1]) * key.shape[-2], query.shape[-1], value.shape[-1]
        return 2 * pairs * (3 * width + 2 * value_width if is_backward else width + value_width)
    match op.overloadpacket:
        case aten.convolution_backward:
            gradient, input, weight, *_, transposed, _, _, wanted = args
            return 2 * (input if transposed else gradient).numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])
        case aten.mkldnn_rnn_layer | aten.mkldnn_rnn_layer_backward:
            forward = 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
            return forward if op.overloadpacket is aten.mkldnn_rnn_layer else 2 * forward
    count = flop_registry.get(op.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0
