"""Works out an op's results on fake tensors once for each kind of call.

torch takes up to milliseconds for an op with symbolic sizes, and a model repeats a few dozen calls in every layer. A
repeated call gets new fakes that are laid out like the first one's. Only torch's rule for the shapes is skipped: the
model's Python runs for every layer, so layers that differ in any way still get their own ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxsplit._compat import torch_private as private
from fxsplit._compat.torch_private import FakeTensor, OpOverload
from fxsplit.capture import ops
from fxsplit.capture.audit.guards import SYMBOLIC
from fxsplit.capture.program import TensorInfo, describe_tensor

aten = torch.ops.aten


class _Geometry:
    """All that an op's results can depend on, of one operand, besides ``requires_grad``. Equal ones are one object."""

    def __init__(self, fake: torch.Tensor) -> None:
        described = describe_tensor(fake)
        self.infos = replace(described, requires_grad=False), replace(described, requires_grad=True)
        self.clone = private.cloner_of(fake)


@dataclass(frozen=True)
class _Outcome:
    """
    Attributes:
        kind: ``tuple`` or ``list`` if the op has several results.
        geometries: Those of its results. Empty if it returns an operand.
        base: The index of the operand that it returns, or that its results are views of.
        view: The op that makes those views, and its other arguments.
        requires_grad: For each result that is no view.
    """

    kind: type | None
    geometries: Sequence[_Geometry]
    base: int | None = None
    view: tuple[OpOverload, tuple[Any, ...], dict[str, Any]] | None = None
    requires_grad: Sequence[bool] = ()


class Inference:
    """The outcomes of one trace's ops. They hold only within it, since the first call also guards its sizes."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._geometries: dict[Hashable, _Geometry] = {}
        # By the ids of fakes, which the values keep alive.
        self._known: dict[int, tuple[torch.Tensor, _Geometry]] = {}
        self._kernels = _Kernels()

    def describe(self, fake: torch.Tensor) -> TensorInfo:
        geometry = self._geometry(fake)
        return geometry.infos[fake.requires_grad] if geometry else describe_tensor(fake)

    def run(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], context: Hashable, infer: Callable[[], Any]
    ) -> tuple[Any, list[torch.Tensor]]:
        """The op's result, and the operands whose memory that shares.

        ``infer`` runs the op, and ``context`` is what else its result depends on.
        """
        inputs = ops.tensors_of((args, kwargs))
        key = None
        # Another library's op may have a backward that is written in Python, which the recorder must see.
        if op.namespace == "aten" and all(map(self._geometry, inputs)):
            key = op, context, torch.is_grad_enabled(), self._key(args), *kwargs, self._key([*kwargs.values()])
        is_mutable = private.schema(op).is_mutable
        if (outcome := self._outcomes.get(key)) is not None:
            result = self._repeat(outcome, inputs)
            if is_mutable:
                self._kernels.giving(result, op, *args, **kwargs)
            return result, [] if outcome.base is None else [inputs[outcome.base]]
        calls = self._kernels.calls = []
        # An operand may be resized or transposed in place.
        before = [self._known.pop(id(each), (None, None))[1] for each in inputs if is_mutable]
        result = infer() if key is None else self._kernels.around(infer)
        shared = ops.sharing_memory(inputs, result)
        if is_mutable:
            is_simple = [each[0] for each in calls] == [op] and any(result is each for each in inputs)
            key = key if is_simple and not context and before == list(map(self._geometry, inputs)) else None
        if key is not None and (outcome := self._outcome(inputs, result, shared, calls)):
            self._outcomes[key] = outcome
        return result, shared

    def run_function(
        self, function: Hashable, inputs: Sequence[torch.Tensor], context: Hashable, infer: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """Like ``run``, for a function that returns one new tensor. Equal functions give results that look alike."""
        if not all(map(self._geometry, inputs)):
            return infer()
        key = function, context, torch.is_grad_enabled(), self._key(inputs)
        if (outcome := self._outcomes.get(key)) is not None:
            return self._repeat(outcome, inputs)
        result = infer()
        if outcome := self._outcome(inputs, result, (), ()):
            self._outcomes[key] = outcome
        return result

    def _key(self, values: Sequence[Any]) -> tuple[Any, ...]:
        key: list[Any] = []
        for value in values:
            if isinstance(value, torch.Tensor):
                key += self._known[id(value)][1], value.requires_grad
            elif isinstance(value, tuple | list):
                key.append(self._key(value))
            else:
                key += type(value), value.node.expr if isinstance(value, SYMBOLIC) else value
        return tuple(key)

    def _geometry(self, fake: torch.Tensor) -> _Geometry | None:
        if (known := self._known.get(id(fake))) is not None:
            return known[1]
        if type(fake) is not FakeTensor or fake.layout != torch.strided or private.has_known_value(fake):
            return None
        sizes = self._key([*fake.shape, *fake.stride(), fake.storage_offset()])
        if (key := (sizes, fake.dtype, fake.device, fake.is_conj(), fake.is_neg())) not in self._geometries:
            self._geometries[key] = _Geometry(fake)
        self._known[id(fake)] = fake, self._geometries[key]
        return self._geometries[key]

    def _outcome(
        self, inputs: Sequence[torch.Tensor], result: Any, shared: Sequence[torch.Tensor], calls: Sequence[Any]
    ) -> _Outcome | None:
        """None if the call cannot be repeated from its outcome."""
        indices = {id(tensor): index for index, tensor in reversed(list(enumerate(inputs)))}
        if id(result) in indices:
            return _Outcome(None, (), indices[id(result)])
        kind = type(result) if type(result) in (tuple, list) else None
        results = result if kind else [result]
        geometries = [each for tensor in results if (each := self._geometry(tensor))]
        if len(geometries) != len(results) or not indices.keys().isdisjoint(map(id, results)):
            return None
        if not shared:
            return _Outcome(kind, geometries, requires_grad=[each.requires_grad for each in results])
        if len(inputs) == len(calls) == 1:
            view, (operand, *args), kwargs = calls[0]
            if operand is inputs[0] and view.is_view and len(ops.tensors_of((args, kwargs))) == 0:
                return _Outcome(kind, geometries, 0, (view, tuple(args), kwargs))
        return None

    def _repeat(self, outcome: _Outcome, inputs: Sequence[torch.Tensor]) -> Any:
        """Results pass through autograd, which must know of views and histories if they are written in place."""
        if outcome.base is not None and outcome.view is None:
            return inputs[outcome.base]
        results = [geometry.clone() for geometry in outcome.geometries]
        if outcome.view is not None:
            view, args, kwargs = outcome.view
            made = self._kernels.giving(results if outcome.kind else results[0], view, inputs[0], *args, **kwargs)
            results = made if outcome.kind else [made]
        elif any(outcome.requires_grad):
            source = next(each for each in inputs if each.requires_grad)
            results = [
                self._kernels.giving(each, aten.clone.default, source) if has_history else each
                for each, has_history in zip(results, outcome.requires_grad, strict=True)
            ]
        for tensor, geometry in zip(results, outcome.geometries, strict=True):
            self._known[id(tensor)] = tensor, geometry
        return outcome.kind(results) if outcome.kind else results[0]


class _Kernels(private.TorchDispatchMode):
    """Lies between autograd and the fake kernels. It lists their ``calls``, or gives a result in their place."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OpOverload, Any, dict[str, Any]]] = []
        self._result: Any = None

    def around(self, action: Callable[[], Any]) -> Any:
        private.push_dispatch_mode(self)
        try:
            return action()
        finally:
            private.pop_dispatch_mode()

    def giving(self, result: Any, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        self._result = result
        return self.around(functools.partial(op, *args, **kwargs))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is ops.DEVICE and type(args[0]) is FakeTensor:
            return private.device_of(args[0])
        if self._result is not None:
            result, self._result = self._result, None
            return result
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})
