"""The client's end of one remote device: a queue of commands, sent in batches without waiting for replies."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsplit.backends.ssh.address import Address, SshHost
from fxsplit.backends.ssh.commands import Command, CommandError, Packed, Ref, dumps
from fxsplit.backends.ssh.connection import Connection
from fxsplit.errors import FxsplitError
from fxsplit.interrupts import with_lock

#: torch has no device type for another machine, so each remote device passes for a CPU with one of these indices.
#: Real CPU tensors have no index, so torch and fxsplit alike tell the two apart, and copy between them.
_LOCATIONS = [torch.device("cpu", index) for index in range(64, 128)]
_BATCH_COMMANDS = 1024
_BATCH_BYTES = 4 << 20
_MAX_BYTES_IN_FLIGHT = 64 << 20

_OPENING = threading.RLock()
_CONNECTIONS: dict[tuple[SshHost, str | None], Connection] = {}
_STREAMS: dict[torch.device, Stream] = {}


def stream_at(location: torch.device) -> Stream | None:
    """The remote device that ``location`` stands for, if it stands for one."""
    return _STREAMS.get(location)


def open_stream(address: Address, neighbours: Sequence[Address], actor: type) -> Stream:
    """Start an ``actor`` for the device, unless it has one. Models share a host's process for as long as it lives."""
    names = tuple(sorted({each.device for each in neighbours if each.host == address.host}))
    route = address.host, os.environ.get("FXSPLIT_SSH_COMMAND")

    def find_or_open() -> Stream:
        if route not in _CONNECTIONS or not _CONNECTIONS[route].is_alive:
            _CONNECTIONS[route] = Connection(address.host)
        connection = _CONNECTIONS[route]
        for stream in _STREAMS.values():
            if (stream.connection, stream.address, stream.neighbours) == (connection, address, names):
                return stream
        dead = (location for location, stream in _STREAMS.items() if not stream.connection.is_alive)
        location = next(itertools.chain((each for each in _LOCATIONS if each not in _STREAMS), dead), None)
        if location is None:
            raise FxsplitError(f"Cannot open {address}: a process can use {len(_LOCATIONS)} remote devices at once.")
        _STREAMS[location] = Stream(connection, address, names, location, actor)
        return _STREAMS[location]

    return with_lock(_OPENING, find_or_open)


class Handle:
    """Keeps a value on the worker.

    Attributes:
        base: The handle of the tensor that this one is a view of.
        writes: How many commands have been queued that write to it, or to a view of it.
        reply: Has a copy of the value that was asked for ahead of need.
    """

    writes = 0
    reply: Reply | None = None
    _free: Command | None = None

    def __init__(self, stream: Stream, key: int, base: Handle | None) -> None:
        self.stream, self.key, self.ref, self.base = stream, key, Ref(key), base
        # Made now, because at exit a handle may outlive this module's names.
        self._free = Command("free", (key,))

    @property
    def owner(self) -> Handle:
        """The handle of the tensor whose memory this one uses."""
        return self.base or self

    def __del__(self) -> None:
        if self._free:
            self.stream.release(self._free)


@dataclass(eq=False)
class Reply:
    """The answer to a batch, which may still be on its way."""

    stream: Stream
    call: Any
    values: dict[int, Any] | None = None

    def value(self, key: int) -> Any:
        if self.values is None:
            self.values = pickle.loads(self.stream.connection.result(self.call))
        value = self.values[key]
        if isinstance(value, CommandError):
            raise FxsplitError(f"{self.stream.address} failed: {value}")
        return value.unpack(torch.device("cpu")) if isinstance(value, Packed) else value


class Stream:
    """Commands are numbered in order, and the worker runs each number once.

    So a batch that was sent, but that Ctrl-C kept from being taken off the queue, can go again with the next one.

    Attributes:
        location: The ``device`` of its tensors here; ``true_location`` is theirs on the host.
    """

    def __init__(
        self, connection: Connection, address: Address, neighbours: tuple[str, ...], location: torch.device, actor: type
    ) -> None:
        self.connection, self.address, self.neighbours, self.location = connection, address, neighbours, location
        self._scalars: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._actor = connection.start_actor(actor)
        self._keys = itertools.count()
        #: The number of the first queued command, and then the commands. One assignment can change both.
        self._queue: list[Any] = [0]
        self._queued_bytes = 0
        self._in_flight: deque[tuple[Any, int]] = deque()
        self._sending = threading.RLock()
        self.true_location = self.ask("open", neighbours, neighbours.index(address.device))

    def enqueue(
        self, action: str, *args: Any, results: int = 1, base: Handle | None = None, **effects: Any
    ) -> list[Handle]:
        """Queue a ``Command``, and return a handle for each of its results."""
        keys = tuple(itertools.islice(self._keys, results))
        handles = [Handle(self, key, base) for key in keys]
        self._queue.append(Command(action, args, keys, base.key if base else None, **effects))
        if len(self._queue) > _BATCH_COMMANDS or self._queued_bytes > _BATCH_BYTES:
            self.flush()
        return handles

    def pack(self, tensor: torch.Tensor) -> Packed:
        self._queued_bytes += tensor.numel() * tensor.element_size()
        return Packed.of(tensor)

    def release(self, free: Command) -> None:
        # The garbage collector may call this at any point, so it takes no lock.
        self._queue.append(free)

    def flush(self, wanted: Collection[Handle] = ()) -> None:
        """Send what is queued, and have the values ``wanted`` sent back for a later ``fetch``."""
        with_lock(self._sending, lambda: self._send(wanted, ()))

    def fetch(self, *handles: Handle) -> list[Callable[[], Any]]:
        """Start bringing values here. Return for each a function that waits for it."""

        def request() -> list[Reply]:
            replies = {handle: handle.reply for handle in handles if handle.reply}
            for handle in replies:
                handle.reply = None
            if missing := set(handles) - replies.keys():
                scalars = set() if self._scalars.isdisjoint(missing) else set(self._scalars)
                self._scalars -= scalars
                replies |= dict.fromkeys(missing, self._send(scalars - missing, missing))
            return [replies[handle] for handle in handles]

        replies = with_lock(self._sending, request)
        return [functools.partial(reply.value, handle.key) for reply, handle in zip(replies, handles, strict=True)]

    def expect(self, scalar: Handle) -> None:
        """Note a result of one number. Reading any of those brings them all, in one round trip."""
        with_lock(self._sending, lambda: self._scalars.add(scalar))

    def drop_prefetched(self, handle: Handle) -> None:
        """Call this before a value changes, so that an earlier copy of it is not taken for the present one."""
        with_lock(self._sending, lambda: self._scalars.discard(handle))
        handle.reply = None

    def _send(self, later: Collection[Handle], now: Collection[Handle]) -> Reply:
        self._queue.append(Command("answer", tuple(each.key for each in (*later, *now))))
        first, *commands = self._queue.copy()
        batch = dumps(commands)
        reply = Reply(self, self.connection.call(self._actor, "run", first, len(commands), batch))
        self._queue[: 1 + len(commands)] = [first + len(commands)]
        self._queued_bytes = 0
        for handle in later:
            handle.reply = reply
        self._in_flight.append((reply.call, len(batch)))
        # A model's weights must not pile up in memory, waiting for the link.
        while self._in_flight and (
            self._in_flight[0][0].done() or sum(size for _, size in self._in_flight) > _MAX_BYTES_IN_FLIGHT
        ):
            self.connection.result(self._in_flight.popleft()[0])
        return reply

    def ask(self, action: str, *args: Any) -> Any:
        return self.fetch(*self.enqueue(action, *args))[0]()

    def apply(self, function: Callable[..., Any], *args: Any, held: Sequence[Handle] = ()) -> Handle:
        """Queue ``function(device, *held, *args)``, where the device is the host's own."""
        return self.enqueue("apply", function, dumps(args), *(each.ref for each in held))[0]

    def evaluate(self, function: Callable[..., Any], *args: Any, held: Sequence[Handle] = ()) -> Any:
        return self.fetch(self.apply(function, *args, held=held))[0]()

    def echo(self, payload: bytes = b"", reply_bytes: int = 0, delay_s: float = 0.0) -> Callable[[], object]:
        """Start a round trip that does no work, and return a function that waits for it."""
        call = self.connection.call(self._actor, "echo", payload, reply_bytes, delay_s)
        return lambda: self.connection.result(call)
