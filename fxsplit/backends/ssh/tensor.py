"""Stand-ins for tensors on another machine. Ops on them are queued there, so any optimizer can train them."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fxsplit._compat import torch_private as private
from fxsplit.backends.ssh import kept_copies
from fxsplit.backends.ssh.commands import Packed, Ref
from fxsplit.backends.ssh.stream import Handle, Stream
from fxsplit.errors import FxsplitError
from fxsplit.runtime.draws import new_seed
from fxsplit.trees import map_tensors, tensors_in

T = TypeVar("T")
aten = torch.ops.aten

_OVERWRITES = {aten.copy_.default, aten.zero_.default, aten.fill_.Scalar}


@dataclass(frozen=True)
class Form:
    """A tensor's metadata, which is all that this machine knows of it. Without ``stride`` it is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stride: tuple[int, ...] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Form:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride())


class RemoteTensor(Tensor):
    """Has a shape, a dtype and a place in autograd, but no memory. ``cpu()`` fetches its values."""

    handle: Handle
    __torch_function__ = private.no_torch_function

    def __new__(cls, handle: Handle, form: Form) -> RemoteTensor:
        # A view that is made in inference mode must be of the same kind as its base.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            tensor = private.hollow_tensor(cls, form.shape, form.dtype, form.stride, handle.stream.location)
        tensor.handle = handle
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        dtype = str(self.dtype).removeprefix("torch.")
        return f"<{dtype}{list(self.shape)} on {self.handle.stream.address}; .cpu() fetches it>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._copy())

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.cpu().numpy(force=force)
        # A write to it would not reach the host.
        values.flags.writeable = False
        return values

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        moved = upload(values.detach(), self.handle.stream)
        Tensor.data.__set__(self, moved)  # type: ignore[attr-defined]
        self.handle = moved.handle

    def _copy(self) -> Tensor:
        values = download(self)()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)


class RemoteParameter(RemoteTensor, nn.Parameter):
    """What a ``Parameter`` becomes, in place, while its values are on another machine."""


def download(tensor: RemoteTensor) -> Callable[[], Tensor]:
    """Start copying ``tensor`` to this machine's CPU, and return a function that waits for the copy."""
    return tensor.handle.stream.fetch(_current(tensor))[0]


def download_all(tensors: Iterable[RemoteTensor], chunk_bytes: int = 16 << 20) -> dict[Handle, Tensor]:
    """Copies of many tensors, in few round trips, with few of them in transit at once."""
    chunks: dict[tuple[Stream, int], list[Handle]] = {}
    total_bytes = 0
    for handle, tensor in {_current(each): each for each in tensors}.items():
        chunks.setdefault((handle.stream, total_bytes // chunk_bytes), []).append(handle)
        total_bytes += tensor.nbytes
    return {
        handle: wait()
        for (stream, _), handles in chunks.items()
        for handle, wait in zip(handles, stream.fetch(*handles), strict=True)
    }


def with_snapshots(tree: T, kept: Container[Tensor] = ()) -> T:
    """``tree`` with a plain tensor for each remote one that is not ``kept``. Each sees the other's later writes."""
    remote = [each for each in tensors_in(tree) if isinstance(each, RemoteTensor) and each not in kept]
    with torch.inference_mode(False):
        copies = {handle: kept_copies.hand_out(handle, values) for handle, values in download_all(remote).items()}
    by_tensor: dict[Tensor, Tensor] = {each: copies[each.handle] for each in remote}
    return map_tensors(lambda each: by_tensor.get(each, each), tree)


def will_write(tensor: RemoteTensor) -> Handle:
    """Call this just before queuing a command that writes to ``tensor``, once all its operands have been read."""
    handle = _current(tensor)
    handle.stream.drop_prefetched(handle.owner)
    handle.owner.writes += 1
    return handle


def _current(tensor: RemoteTensor) -> Handle:
    """The tensor's handle, once what was written to its snapshots has been queued for the host too."""
    kept_copies.send_writes(tensor.handle)
    if tensor.handle.base:
        kept_copies.send_writes(tensor.handle.base)
    return tensor.handle


def upload(tensor: Tensor, stream: Stream) -> RemoteTensor:
    """``tensor`` on a remote device. Only between two devices of one host does it not pass through this machine."""
    if isinstance(tensor, RemoteTensor):
        source = tensor.handle.stream
        if source is stream:
            return tensor
        if source.connection is stream.connection:
            ticket = uuid.uuid4().hex
            source.enqueue("give", ticket, _current(tensor).key, stream.true_location, results=0)
            source.flush()
            return RemoteTensor(stream.enqueue("take", ticket)[0], Form.of(tensor))
    return RemoteTensor(stream.enqueue("keep", operand(tensor, stream))[0], Form(tuple(tensor.shape), tensor.dtype))


def operand(tensor: Tensor, stream: Stream) -> Ref | Packed:
    """How a command for ``stream`` names ``tensor``."""
    if not isinstance(tensor, RemoteTensor):
        return stream.pack(tensor)
    return _current(tensor).ref if tensor.handle.stream is stream else stream.pack(download(tensor)())


def check(tensors: Iterable[Tensor | None]) -> None:
    """Wait until the remote ones among ``tensors`` are computed, and raise if any of them could not be."""
    refs: dict[Stream, list[Ref]] = {}
    for tensor in tensors:
        if isinstance(tensor, RemoteTensor):
            refs.setdefault(tensor.handle.stream, []).append(tensor.handle.ref)
    for wait in [stream.fetch(*stream.enqueue("check", *each))[0] for stream, each in refs.items()]:
        wait()


def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Choose where an op runs.

    One that writes runs where its target is. Any other runs on a host if all of its operands are there, apart from
    scalars and indices, and otherwise on this machine.
    """
    if op is aten.detach.default or op is aten.alias.default:
        return RemoteTensor(args[0].handle, Form.of(args[0]))
    if torch.Tag.inplace_view in op.tags or op is aten.set_.source_Tensor or kwargs.get("generator") is not None:
        raise FxsplitError(f"{op} cannot be applied to a tensor on another machine. Apply it to tensor.cpu().")
    tensors, written = tensors_in((args, kwargs)), private.written_by(op, args, kwargs)
    decisive = written or [
        each for each in tensors if isinstance(each, RemoteTensor) or (each.dim() and each.is_floating_point())
    ]
    stream = next((each.handle.stream for each in decisive if isinstance(each, RemoteTensor)), None)
    elsewhere = [each for each in decisive if not isinstance(each, RemoteTensor) or each.handle.stream is not stream]
    if stream is None or (not written and (elsewhere or kwargs.get("device") not in (None, stream.location))):
        return _run_here(op, args, kwargs, tensors)
    signature: Any = map_aggregate((args, kwargs), _signature)
    try:
        forms = _infer(op, signature) if private.schema(op).returns else ()
    except (NotImplementedError, RuntimeError):
        if written:
            raise
        # It needs the values, as item() does. If instead its arguments are wrong, it raises again.
        return _run_here(op, args, kwargs, tensors)
    if not written:
        return _run_there(stream, op, args, kwargs, forms)
    _write_there(stream, op, args, kwargs, written)
    return (written[0] if isinstance(forms, Form) else tuple(written)) if forms else None


def _run_here(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    copies = download_all(each for each in tensors if isinstance(each, RemoteTensor))
    args, kwargs = _replaced(lambda each: copies[each.handle] if isinstance(each, RemoteTensor) else each, args, kwargs)
    return op(*args, **kwargs)


def _run_there(stream: Stream, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], forms: Any) -> Any:
    made = [forms] if isinstance(forms, Form) else [form for form in forms if form is not None]
    base = args[0].handle.owner if op.is_view else None
    handles = stream.enqueue("op", *_call_of(stream, op, args, kwargs), results=len(made), base=base)
    for handle, form in zip(handles, made, strict=True):
        if not (form.shape or op.is_view):
            stream.expect(handle)
    results = map(RemoteTensor, handles, made)
    return map_aggregate(forms, lambda form: form and next(results))


def _write_there(stream: Stream, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]) -> None:
    there = {id(tensor): upload(tensor, stream) for tensor in written}
    call = _call_of(stream, op, *_replaced(lambda each: there.get(id(each), each), args, kwargs))
    keys = tuple(will_write(each).key for each in there.values())
    stream.enqueue("op", *call, results=0, writes=keys, overwrites=op in _OVERWRITES)
    for tensor in written:
        if there[id(tensor)] is not tensor:
            tensor.copy_(there[id(tensor)])


def _call_of(stream: Stream, op: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The arguments of ``Worker.op``."""
    seed = new_seed() if torch.Tag.nondeterministic_seeded in op.tags else None
    return str(op), *_replaced(lambda each: operand(each, stream), args, kwargs), seed


def _replaced(function: Callable[[Tensor], Any], args: Any, kwargs: Any) -> Any:
    return map_aggregate((args, kwargs), lambda each: function(each) if isinstance(each, Tensor) else each)


def _signature(value: Any) -> Any:
    # 1, 1.0 and True are equal as keys, but give results of different dtypes.
    return Form.of(value) if isinstance(value, Tensor) else _Typed(type(value), value)


@dataclass(frozen=True)
class _Typed:
    kind: type
    value: Any


@functools.lru_cache(maxsize=4096)
def _infer(op: Any, signature: Any) -> Any:
    """The forms of an op's results, from a run on the meta device."""

    def on_meta(each: Any) -> Any:
        if isinstance(each, Form):
            return torch.empty_strided(each.shape, each.stride or (), dtype=each.dtype, device="meta")
        return torch.device("meta") if each.kind is torch.device else each.value

    args, kwargs = map_aggregate(signature, on_meta)
    if not tensors_in(result := op(*args, **kwargs)):
        raise NotImplementedError
    return map_tensors(Form.of, result)
