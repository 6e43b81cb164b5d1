"""Records a trace: the ops that a model runs on fake tensors, and what it does that no graph could repeat."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from fxsplit import devices, integrations
from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import FakeTensor, OpOverload
from fxsplit.capture import guesses, losses, ops
from fxsplit.capture.audit.auditor import Audit
from fxsplit.capture.audit.frames import Listener
from fxsplit.capture.audit.guards import SYMBOLIC
from fxsplit.capture.audit.owners import Owner, frame_owner
from fxsplit.capture.audit.provenance import Origin
from fxsplit.capture.constants import truth_of
from fxsplit.capture.graph_builder import GraphBuilder
from fxsplit.capture.inference import Inference
from fxsplit.capture.program import TensorInfo, base_of, bind, info, origin, written_bases

aten = torch.ops.aten

#: Tensor methods that bypass the dispatcher, so that no node can stand for them.
_UNRECORDABLE = {
    **dict.fromkeys(["register_hook", "register_post_accumulate_grad_hook", "retain_grad"], "hooks a tensor"),
    **dict.fromkeys(["backward", "grad", "grad_fn", "is_leaf"], "uses autograd inside forward"),
    **dict.fromkeys(["data_ptr", "untyped_storage", "storage", "__dlpack__"], "reads a tensor's memory"),
    **dict.fromkeys(["numpy", "__array__", "__repr__", "__format__"], "reads a tensor's values"),
}
#: The metadata that user code may read. A fake tensor answers as the real one would, and guards keep that true.
_QUESTIONS = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ dtype type element_size itemsize nbytes is_floating_point "
    "is_complex is_signed is_same_size requires_grad layout names device get_device is_contiguous is_nested is_sparse "
    "is_sparse_csr is_quantized is_mkldnn is_cpu is_cuda is_xpu is_mps is_xla is_meta is_conj is_neg".split()
)
_DEVICE_QUESTIONS = {"device", "get_device", "is_cpu", "is_cuda", "is_xpu", "is_mps"}
_LAYOUT_DEPENDENT = {aten.as_strided, aten.as_strided_, aten.resize_, aten.resize_as_, aten.set_}


def require_grad(tensor: torch.Tensor) -> torch.Tensor:
    """The node for ``tensor.requires_grad_()``."""
    return tensor.detach().requires_grad_()


class Recorder(GraphBuilder):
    """Builds a graph while ``recording()``. The model keeps its real tensors: fakes stand in op by op."""

    def __init__(
        self, device: torch.device, names: Mapping[int, str], audit: Audit, listener: Listener, guesser: guesses.Guesser
    ) -> None:
        super().__init__()
        self.constants: set[str] = set()
        self.failed_op: Exception | None = None
        self.has_raised = False
        self.device = device
        self._names = names
        self._audit, self._listener = audit, listener
        self._grad_enabled = torch.is_grad_enabled()
        self._saved_tensor_hooks = private.saved_tensor_hooks()
        self._guesser, self._inference = guesser, Inference()
        # By the ids of tensors. The values keep those tensors alive, so that no id is used twice.
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}
        self._fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._reals: dict[int, torch.Tensor] = {}
        # The fakes that the unsplit model has on the CPU: True if it sent them there, False if it made them there.
        self._on_cpu: dict[int, bool] = {}
        # The backward nodes of custom ops. Any other that is written in Python is the model's own.
        self._registered_backwards: set[Any] = set()
        self._op_count = 0
        self._has_gaps = False
        with private.without_autocast():
            self._plain_dispatch = private.remember_dispatch_keys()
        self._autocast: torch.dtype | None = None
        self._has_cpu_autocast = False
        self._cpu_tensor = torch.empty(0, device=devices.CPU)
        self._paused = False
        self._is_symbolic = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self, _Functions(self, self._audit), private.below_autograd():
            yield

    def add_input(self, name: str, like: torch.Tensor, shape: list[Any]) -> torch.Tensor:
        self._is_symbolic |= any(isinstance(size, torch.SymInt) for size in shape)
        fake = torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=self.device)
        self._has_gaps |= not like.permute(like.dim_order()).is_contiguous()
        private.pass_for(fake, like)
        self._bind(fake.requires_grad_(like.requires_grad), self.graph.placeholder(name))
        return fake

    def add_call(self, target: Callable[..., Any], stand_in: Callable[..., Any], *args: torch.Tensor) -> Any:
        """Record one opaque node, whose result is shaped like ``stand_in(*args)``."""
        return self._unrecorded(self._add_call, target, stand_in, args)

    def _add_call(self, target: Callable[..., Any], stand_in: Callable[..., Any], args: Sequence[Any]) -> Any:
        fakes = tuple(map(self._fake, args))
        self._note_autocast()
        operands = tuple(map(self._operand, fakes))

        def infer() -> torch.Tensor:
            with torch.autocast(self.device.type, self._autocast, self._autocast is not None):
                return stand_in(*fakes)

        with self._plain_dispatch():
            result = self._inference.run_function(target, fakes, self._autocast, infer)
        self._bind(result, _under(self._autocast, self._add(target, operands, {})))
        return result

    def result_node(self, tensor: torch.Tensor) -> Node:
        node = self.node_of(fake := self._fake(tensor))
        node.meta["tensor"] = replace(info(node), is_on_cpu=self._is_sent([fake]))
        return node

    def find(self, tensor: torch.Tensor) -> Node | None:
        return self._nodes.get(id(tensor), (None, None))[1]

    def counts_up(self, tensor: torch.Tensor) -> bool:
        """Whether the graph shows that the tensor's rows are consecutive integers."""
        node, written = self.find(tensor), written_bases(self.graph)
        while node and base_of(node) not in written and info(node).dtype in (torch.int32, torch.int64):
            if not ops.keeps_steps(node.target, node.args):
                return node.target in (aten.arange.default, aten.arange.start)
            node = next(iter(node.all_input_nodes), None)
        return False

    def node_of(self, fake: torch.Tensor) -> Node:
        node = self.find(fake)
        if node is None:
            self._audit.fall_back("makes a tensor in a way that cannot be recorded")
            return self._bind(fake, self._add(aten.empty.memory_format, (list(fake.shape),), {"dtype": fake.dtype}))
        if isinstance(fake.grad_fn, private.CustomFunctionNode) and fake.grad_fn not in self._registered_backwards:
            self._audit.fall_back(f"has a custom backward, {type(fake.grad_fn).__name__.removesuffix('Backward')}")
        elif fake.is_leaf and fake.requires_grad != info(node).requires_grad:
            if node.op != "call_function":
                self._audit.fall_back(f"changes requires_grad of {node.target}")
            node = self._add(require_grad if fake.requires_grad else aten.detach.default, (node,), {}, alias_of=node)
            self._bind(fake, node)
        return node

    # ---- what the function mode sees: the user's own calls ---------------------------------------

    def on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        function = private.really_called(function, caller)
        if self._paused:
            return function(*args, **kwargs)
        if any(type(each) is not FakeTensor for each in ops.tensors_of((args, kwargs))):
            args, kwargs = self._unrecorded(ops.map_operands, self._fake, (args, kwargs))
        self._note_autocast()
        name = getattr(function, "__name__", "")
        member = function.__self__.__name__ if name in ("__get__", "__set__") else name
        if member in _DEVICE_QUESTIONS and self._is_sent(args):
            return function(self._cpu_tensor)
        if name == "__set__" and member != "requires_grad":
            self._audit.fall_back(f"sets a tensor's .{member}")
            return None
        # Some versions of `checkpoint` look at autograd's graph.
        if member in _UNRECORDABLE and caller.f_globals is not vars(torch.utils.checkpoint):
            self._audit.fall_back(f"{_UNRECORDABLE[member]} with {member}")
        ops_before = self._op_count
        try:
            result = self._call(function, name, args, kwargs)
        except Exception:
            self.has_raised |= self._op_count > ops_before
            raise
        if str(kwargs.get("device")) == "cpu":
            self._on_cpu |= dict.fromkeys(map(id, ops.tensors_of(result)), True)
        if member == "data" and (node := self.find(result)) is not None:
            node.meta["is_data"] = args[0].requires_grad
        is_question = self._op_count == ops_before and ops.tensors_of(args) and not ops.tensors_of(result)
        if is_question and name != "__set__" and frame_owner(caller) is Owner.USER:
            self._check_question(member)
            self._audit.has_seen_symbols |= self._is_symbolic and any(
                isinstance(each, SYMBOLIC) for each in (result if isinstance(result, tuple) else [result])
            )
        # An op that had nothing to do, or that works in place, returns the very tensor that the model gave it.
        return self._reals.get(id(result), result)

    def _call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "contiguous":
            # Called even if it has nothing to do now: a micro-batch or a copy may be laid out otherwise.
            return aten.contiguous.default(*args, **kwargs)
        if self._autocast and self._are_on_cpu(ops.tensors_of((args, kwargs))):
            # The accelerator's autocast leaves ops on the CPU alone.
            with torch.autocast(self.device.type, enabled=False):
                self._autocast = None
                return self._call(function, name, args, kwargs)
        if losses.is_reduced_loss(function, args, kwargs):
            return losses.unfuse(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _check_question(self, member: str) -> None:
        is_known = member in _QUESTIONS and not (member == "is_contiguous" and self._has_gaps)
        if not is_known and member not in _UNRECORDABLE:
            self._audit.fall_back(f"asks for a tensor's {member}, which a trace may not know")

    def _note_autocast(self) -> None:
        kind = self.device.type
        enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self._autocast = torch.get_autocast_dtype(kind) if enabled else None
        self._has_cpu_autocast = torch.is_autocast_enabled("cpu")

    # ---- what the dispatch mode sees: ATen ops, after autocast and before autograd ---------------

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is ops.DEVICE and type(args[0]) is FakeTensor:
            return private.device_of(args[0])
        if self._paused or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        self._op_count += 1
        with self._plain_dispatch():
            return self._unrecorded(self._record, op, args, kwargs)

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if op is private.IS_LEFT_ALIGNED:
            return True  # See `integrations.finish_call`.
        self._listener.before_op(may_raise=ops.may_raise(op))
        if any(type(each) is not FakeTensor for each in ops.tensors_of((args, kwargs))):
            args, kwargs = ops.map_operands(self._fake, (args, kwargs))
        named = bind(op, args, kwargs)
        op, args, kwargs = self._on_device(*ops.by_size(op, args, kwargs))
        self._check(op, kwargs)
        operands = ops.map_operands(self._operand, (args, kwargs))
        autocast = self._autocast if self._autocast and ops.may_autocast(op, self.device.type) else None
        result, shared = self._run(op, args, kwargs, autocast)
        if self._needs_node(op, ops.tensors_of((args, kwargs)), result):
            _under(autocast, self._add_op(op, (args, kwargs), operands, result, shared))
        self._follow_to_cpu(op, named, result)
        return result

    def _check(self, op: OpOverload, kwargs: dict[str, Any]) -> None:
        if op.overloadpacket in _LAYOUT_DEPENDENT:
            self._audit.fall_back(f"depends on a tensor's memory layout, in {op.overloadpacket}")
        if kwargs.get("generator") is not None:
            self._audit.fall_back("draws from its own torch.Generator")
        if (torch.is_grad_enabled() and not self._grad_enabled) or torch.is_inference_mode_enabled():
            self._audit.fall_back("turns on gradients or inference mode")
        if private.saved_tensor_hooks() != self._saved_tensor_hooks:
            self._audit.fall_back("sets hooks on saved tensors")

    def _run(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], autocast: torch.dtype | None
    ) -> tuple[Any, list[torch.Tensor]]:
        """The op's result, and the operands whose memory that shares."""

        def infer() -> Any:
            with contextlib.ExitStack() as stack:
                if autocast:
                    stack.enter_context(torch.autocast(self.device.type, autocast))
                if self._is_symbolic and ops.is_substantial(op):
                    stack.enter_context(private.symbolic_kernels())
                return guesses.run_fake(op, args, kwargs, autocast=autocast is not None)

        try:
            return self._inference.run(op, args, kwargs, autocast, infer)
        except private.NEEDS_VALUES:
            constants = {name: self.tensors[name] for name in self.constants}
            if op is aten.is_nonzero.default and (truth := truth_of(self.node_of(args[0]), constants)) is not None:
                return truth, []
            self._audit.fall_back(f"depends on a tensor's values, in {op.overloadpacket}")
            return self._guesser.guess(op, args, kwargs, self._audit.fallback_reasons[-1]), []
        except private.NEEDS_REAL_TENSORS:
            raise
        except Exception as error:
            # Torch's rule for an op's shapes can be stricter than its kernel, or may want fixed sizes.
            self._audit.has_seen_symbols = True
            with contextlib.suppress(Exception):
                result = self._guesser.guess(op, args, kwargs)
                self._audit.fall_back(f"uses {op.overloadpacket} in a way that torch cannot trace")
                return result, []
            self.failed_op = error
            raise

    def _needs_node(self, op: OpOverload, inputs: list[torch.Tensor], result: Any) -> bool:
        is_own = any(result is tensor for tensor in inputs) and not private.schema(op).is_mutable
        if is_own and op is not aten.contiguous.default:
            return False  # Dropout in eval mode, or a cast to the same dtype.
        if op is aten.broadcast_tensors.default and all(map(operator.is_, result, inputs)):
            return False  # The shapes were equal, as in mse_loss. A node would keep the loss from being divided.
        if not inputs and isinstance(result, torch.dtype | int):
            return False  # A question about dtypes.
        if isinstance(result, int | float) and op.overloadpacket.__name__ not in _QUESTIONS | {"item", "is_nonzero"}:
            self._audit.fall_back(f"depends on a tensor's values, in {op.overloadpacket}")
        self._registered_backwards.update(each.grad_fn for each in ops.tensors_of(result) if op.namespace != "aten")
        return True

    def _follow_to_cpu(self, op: OpOverload, named: dict[str, Any], result: Any) -> None:
        """Note whether the unsplit model has the result on the CPU: it names that device, or all operands are there."""
        inputs, device = ops.tensors_of(named), named.get("device")
        is_on_cpu = device.type == "cpu" if device else all(id(each) in self._on_cpu for each in inputs)
        # A graph would run the op on an accelerator. That is as good only for views, copies and elementwise ops.
        is_cpu_work = self._are_on_cpu(inputs) and ops.is_substantial(op) and op is not aten._to_copy.default
        if is_cpu_work and (self._has_cpu_autocast or self._is_sent(inputs)):
            self._audit.fall_back(f"runs {op.overloadpacket} on the CPU")
        for tensor in ops.tensors_of(result):
            if is_on_cpu:
                self._on_cpu[id(tensor)] = bool(inputs) if device else self._is_sent(inputs)
            elif device:
                self._on_cpu.pop(id(tensor), None)

    def _are_on_cpu(self, fakes: Sequence[torch.Tensor]) -> bool:
        """Whether the unsplit model has all of them on the CPU, although it runs on an accelerator."""
        return bool(fakes) and self.device.type != "cpu" and all(id(each) in self._on_cpu for each in fakes)

    def _is_sent(self, fakes: Sequence[torch.Tensor]) -> bool:
        """Like ``_are_on_cpu``, and one of them is there because the model asked for it, as with ``.cpu()``."""
        return self._are_on_cpu(fakes) and any(self._on_cpu[id(each)] for each in fakes)

    def _operand(self, fake: torch.Tensor) -> Node:
        node = self.node_of(fake)
        if self._grad_enabled and fake.requires_grad and not torch.is_grad_enabled():
            # The graph has no grad mode of its own: what runs under no_grad reads detached tensors.
            node = self._add(aten.detach.default, (node,), {}, alias_of=node)
            node.meta["tensor"] = self._describe(fake.detach())
        return node

    def _on_device(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[OpOverload, tuple[Any, ...], dict[str, Any]]:
        """The whole trace is on one device, whichever devices the model names."""
        named = bind(op, args, kwargs) if op.overloadpacket is aten.to else {}
        if (
            named.get("device")
            and (named["device"].type == "cpu") != (is_cpu := self._is_sent(args[:1]))
            and (is_cpu or not args[0].is_cpu)
        ):
            # Going to the CPU or back makes a copy, which the model may go on to change.
            op, args, kwargs = aten._to_copy.default, args[:1], {"dtype": named["dtype"]}
        args = tuple(self.device if isinstance(arg, torch.device) else arg for arg in args)
        if ops.takes_device(op):
            kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": self.device}
        return op, args, kwargs

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._fakes:
            return self._fakes[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            return tensor
        name = self._names.get(id(tensor), f"_tensor{len(self.tensors)}")
        self._listener.watch.value(tensor, name)
        is_plain = devices.is_plain(tensor) or integrations.is_packed(tensor)
        if not is_plain or tensor.layout != torch.strided:
            self._audit.fall_back(f"uses {name}, a {type(tensor).__name__} with layout {tensor.layout}")
        with self._plain_dispatch():
            strides = tensor.stride() if tensor.layout == torch.strided else torch.empty(tensor.shape).stride()
            layout = tensor.shape, strides
            options: dict[str, Any] = {"dtype": tensor.dtype, "device": self.device}
            fake, _ = self._inference.run(
                aten.empty_strided.default, layout, options, None, lambda: torch.empty_strided(*layout, **options)
            )
        self._fakes[id(tensor)] = tensor, fake.requires_grad_(tensor.requires_grad)
        self.tensors[name] = self._reals[id(fake)] = tensor
        self._bind(fake, self.graph.create_node("get_attr", name))
        if tensor.is_cpu and id(tensor) not in self._names:
            self._on_cpu[id(fake)] = False
        return fake

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        """A tensor made from Python data, such as ``torch.tensor([1, 2])``."""
        if isinstance(real, FakeTensor):
            return real
        name = f"_constant{len(self.tensors)}"
        with private.unset_fake_temporarily():
            self.tensors[name] = real.clone()
        self.constants.add(name)
        # Left on the CPU, a scalar keeps its value and may be branched on.
        fake = aten.lift_fresh.default(real)
        fake = fake.to(self.device) if fake.dim() else fake
        if real.is_cpu:
            self._on_cpu[id(fake)] = False
        stored = self.graph.create_node("get_attr", name)
        stored.meta["tensor"] = self._describe(fake)
        copy = self._bind(fake, self._add(aten.clone.default, (stored,), {}))
        # A storage that cannot be resized belongs to a NumPy array.
        copy.meta["is_borrowed"] = not real.untyped_storage().resizable()
        return fake

    def _describe(self, tensor: torch.Tensor) -> TensorInfo:
        return self._inference.describe(tensor)

    def _origin(self) -> Origin:
        return self._audit.origin(None)

    def _remember(self, tensor: torch.Tensor, node: Node) -> None:
        # Under no_grad an op works on a detached alias, so a tensor that it writes to keeps the node with its history.
        keeps_history = tensor.requires_grad and not torch.is_grad_enabled() and node.target is not require_grad
        if not (keeps_history and id(tensor) in self._nodes):
            self._nodes[id(tensor)] = tensor, node

    def _unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        paused, self._paused = self._paused, True
        try:
            with private.without_function_modes():
                return self._audit.unaudited(function, *args)
        finally:
            self._paused = paused


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder, audit: Audit) -> None:
        self._recorder, self._audit = recorder, audit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._audit.unaudited(self._recorder.on_function, func, args, kwargs or {}, sys._getframe(1))


def _under(autocast: torch.dtype | None, node: Node) -> Node:
    """Note that autocast may act inside the node's op."""
    if autocast:
        node.meta["origin"] = replace(origin(node), autocast=autocast)
    return node
