"""The Dask actor: one client's tensors on one device of the host, and the commands that work on them."""

from __future__ import annotations

import asyncio
import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from fxsplit._compat import torch_private as private
from fxsplit.backends.local import present, used_together
from fxsplit.backends.ssh import store
from fxsplit.backends.ssh.commands import Command, CommandError, Packed, PortableGraph, Ref, dumps, find_op
from fxsplit.devices import Device
from fxsplit.errors import FxsplitError
from fxsplit.runtime.draws import seeded
from fxsplit.runtime.tapes import Gradients, Tape
from fxsplit.trees import tensors_in

_ALL_THREADS = torch.get_num_threads()
#: Tensors on their way from one device of this host to another.
_HANDOVERS: dict[str, Future[torch.Tensor]] = {}


@dataclass
class _Held:
    """A value that the worker keeps. A failed write marks the tensor's ``base``, and so all views of that."""

    value: Any = None
    failure: str | None = None
    base: _Held | None = None


class Worker:
    """Runs numbered commands in order, on a thread of its own."""

    _device: Device

    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._answers: dict[int, Any] = {}
        self._sharing = 1
        self._next = 0
        self._turn = asyncio.Condition()
        self._thread = ThreadPoolExecutor(1, "fxsplit worker")

    async def run(self, first: int, count: int, batch: bytes) -> bytes:
        """Run the ``count`` commands from number ``first`` on, after all earlier ones, and none of them twice."""
        async with self._turn:
            await self._turn.wait_for(lambda: self._next >= first)
            reply = self._thread.submit(self._run, batch, self._next - first)
            self._next = max(self._next, first + count)
            self._turn.notify_all()
        return await asyncio.wrap_future(reply)

    async def echo(self, payload: bytes, reply_bytes: int, delay_s: float) -> bytes:
        await asyncio.sleep(delay_s)
        return os.urandom(reply_bytes)

    def _run(self, batch: bytes, repeated: int) -> bytes:
        with torch.no_grad():
            for command in pickle.loads(batch)[repeated:]:
                self._execute(command)
        answers, self._answers = self._answers, {}
        return dumps(answers)

    def _execute(self, command: Command) -> None:
        try:
            if command.overwrites and (target := self._held[command.writes[0]]).value is not None:
                target.failure = None
            values = getattr(self, command.action)(*map_aggregate(command.args, self._resolve))
            base = None if command.base is None else self._held[command.base]
            held = (_Held(value, base=base) for value in values or ())
            self._held.update(zip(command.results, held, strict=False))
        except Exception as error:
            failure = _describe(error)
            self._held.update({key: _Held(failure=failure) for key in command.results})
            for key in command.writes:
                self._base(key).failure = failure

    def _base(self, key: int) -> _Held:
        return self._held[key].base or self._held[key]

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Ref):
            if failure := self._base(value.key).failure:
                raise CommandError(failure)
            return self._held[value.key].value
        if isinstance(value, Packed):
            return value.unpack(self._device.location)
        return self._device.location if isinstance(value, torch.device) else value

    def _answer(self, key: int) -> Any:
        try:
            value = self._resolve(Ref(key))
            return Packed.of(value) if isinstance(value, torch.Tensor) else value
        except Exception as error:
            return CommandError(_describe(error))

    # ---- commands: each returns a sequence of results ----------------------------------------------

    def open(self, names: Sequence[str], index: int) -> Sequence[Any]:
        """Become device ``index`` of ``names``, which are all that the client uses here and may share the cores."""
        # A new thread starts with whatever share an earlier client last took.
        torch.get_num_threads()
        torch.set_num_threads(_ALL_THREADS)
        devices = used_together([present(name) for name in names])
        self._device = device = devices[index]
        self._sharing = sum(each.location == device.location for each in devices)
        if device.threads:
            torch.set_num_threads(device.threads)
        else:
            torch.accelerator.set_device_index(device.location)
        return [str(device.location)]

    def free_bytes(self) -> Sequence[int]:
        return [(self._device.free_bytes() + store.kept_bytes(self._device.location)) // self._sharing]

    def apply(self, function: Callable[..., Any], call: bytes, *held: Any) -> Sequence[Any]:
        """Call one of fxsplit's functions with this device."""
        return [function(self._device, *held, *pickle.loads(call))]

    def answer(self, *keys: int) -> None:
        """Send these values back. This is the last command of each batch."""
        self._answers = {key: self._answer(key) for key in keys}

    def keep(self, *values: Any) -> Sequence[Any]:
        return values

    def free(self, key: int) -> None:
        self._held.pop(key, None)

    def check(self, *values: Any) -> Sequence[None]:
        """Fail if any of ``values`` has."""
        if self._device.is_accelerator:
            torch.accelerator.synchronize(self._device.location)
        return [None]

    def op(self, name: str, args: Any, kwargs: Any, seed: int | None) -> Sequence[torch.Tensor]:
        # By name, so that an op which this host lacks fails alone, and not with its whole batch.
        op = find_op(name)
        result = (op if seed is None else seeded(op, self._device.location, seed, ""))(*args, **kwargs)
        return [result] if isinstance(result, torch.Tensor) else tensors_in(result)

    def give(self, ticket: str, key: int, location: str) -> None:
        handover = _HANDOVERS.setdefault(ticket, Future())
        try:
            handover.set_result(self._resolve(Ref(key)).to(location, copy=True))
        except Exception as error:
            handover.set_exception(CommandError(_describe(error)))

    def take(self, ticket: str) -> Sequence[torch.Tensor]:
        try:
            return [_HANDOVERS.setdefault(ticket, Future()).result()]
        finally:
            del _HANDOVERS[ticket]

    def build(self, pickled: bytes) -> Sequence[GraphModule]:
        graph: PortableGraph = pickle.loads(pickled)
        return [graph.build(self._device.location)]

    def forward(
        self,
        graph: GraphModule,
        inputs: Sequence[torch.Tensor],
        numbers: Sequence[Any],
        differentiable: Sequence[int],
        dtypes: Sequence[torch.dtype],
        first_carried: int,
    ) -> Sequence[Any]:
        """Run a stage. Return what ``backward`` needs, and then the outputs, contiguous as the client expects.

        Outputs from ``first_carried`` on stay as they are: views of the buffers that the next micro-batch appends to.
        """
        inputs, tape = list(inputs), Tape()
        for index in differentiable:
            inputs[index] = inputs[index].detach().requires_grad_()
        with torch.set_grad_enabled(bool(differentiable)):
            outputs = [each.to(dtype) for each, dtype in zip(graph.forward(*inputs, *numbers), dtypes, strict=True)]
            tape.end(outputs)
        results = [each.detach() for each in outputs]
        results[:first_carried] = [each.contiguous() for each in results[:first_carried]]
        return [(tape, inputs) if differentiable else None, *results]

    def backward(
        self,
        recording: tuple[Tape, list[torch.Tensor]],
        gradients: Gradients,
        wanted: Sequence[int],
        retain_graph: bool,
    ) -> Sequence[torch.Tensor]:
        """The gradients of the inputs ``wanted``."""
        tape, inputs = recording
        tape.backward(gradients, retain_graph=retain_graph)
        leaves = [inputs[index] for index in wanted]
        found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        for leaf in inputs:
            leaf.grad = None
        # Autograd may give views of one tensor to several inputs, and the client will add to each in place.
        results, storages = [], {private.storage_id(each) for each in gradients if each is not None}
        for gradient in (each.to_dense().contiguous() for each in found):
            results.append(gradient.clone() if private.storage_id(gradient) in storages else gradient)
            storages.add(private.storage_id(gradient))
        return results


def _describe(error: Exception) -> str:
    if isinstance(error, CommandError | FxsplitError):
        return str(error)
    return f"{type(error).__name__}: {error}\n\nOn the host:\n{''.join(traceback.format_exception(error))}"
