"""The threads that run tasks.

Each CPU worker has a thread. Accelerators share the calling thread, which only queues their work, unless their ops make
the host wait. A *lane* is the list of tasks that one thread runs.
"""

from __future__ import annotations

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import torch

from fxsplit.devices import Device, made_current
from fxsplit.interrupts import signals_deferred

T = TypeVar("T")
#: A device, and a function to call there with one argument.
Task = tuple[Device, Callable[[Any], None], Any]

# If two callers' lanes could reach two workers in opposite orders, each would wait for the other.
_SUBMITTING = threading.Lock()
# Python notices a Ctrl-C that comes just before a wait, or to another thread, only when that wait ends.
_WAKE_S = 0.1


class _AbandonedError(Exception):
    """Another lane failed, so what this one waits for will never come."""


class Board:
    """A mailbox, in which tasks leave values for tasks on any thread."""

    def __init__(self) -> None:
        self.abandoned = False
        self._posted: dict[Hashable, tuple[Any, int]] = {}
        # The lock is entered directly. A Condition's __enter__ is Python code, in which Ctrl-C would leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def post(self, key: Hashable, value: Any, readers: int = 1) -> None:
        with self._lock:
            self._posted[key] = value, readers
            self._changed.notify_all()

    def take(self, key: Hashable) -> Any:
        """Wait for a value. The board lets go of it once all its readers have it."""
        with self._lock:
            while key not in self._posted:
                if self.abandoned:
                    raise _AbandonedError
                self._changed.wait(_WAKE_S)
            value, readers = self._posted.pop(key)
            if readers > 1:
                self._posted[key] = value, readers - 1
            return value

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
            self._changed.notify_all()


def run_tasks(tasks: Iterable[Task], board: Board, threaded: Collection[Device]) -> None:
    """Run each device's tasks in order, with that device current. An error or Ctrl-C first stops all threads.

    The ``threaded`` devices run theirs on their own threads, and the others on this one.
    """
    own: list[Task] = []
    lanes: dict[Device, list[Task]] = {}
    for device, run_of_tasks in groupby(tasks, itemgetter(0)):
        (lanes.setdefault(device, []) if device in threaded else own).extend(run_of_tasks)
    futures: list[concurrent.futures.Future[None]] = []
    inference = torch.is_inference_mode_enabled()
    try:
        with _SUBMITTING:
            for worker, lane in lanes.items():
                run = torch.inference_mode(inference)(_run_lane)
                stream = torch.accelerator.current_stream(worker.location) if worker.is_accelerator else None
                futures.append(_thread_of(worker).submit(run, lane, board, stream))
        _run_lane(own, board)
        while concurrent.futures.wait(futures, _WAKE_S).not_done:
            pass
        for future in futures:
            future.result()
    except BaseException:
        board.abandon()
        concurrent.futures.wait(futures)
        raise


def run_on(device: Device, function: Callable[..., T], *args: Any) -> T:
    """Call ``function`` on the thread that runs the tasks of ``device``, with that device current."""
    if device.threads:
        return _thread_of(device).submit(function, *args).result()
    with made_current(device.location):
        return function(*args)


def _run_lane(tasks: Sequence[Task], board: Board, stream: torch.Stream | None = None) -> None:
    """``stream`` is the caller's current one, which another thread does not inherit."""
    try:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        for device, run_of_tasks in groupby(tasks, itemgetter(0)):
            with made_current(device.location):
                for _, function, argument in run_of_tasks:
                    if not board.abandoned:
                        function(argument)
    except _AbandonedError:
        pass
    except BaseException:
        board.abandon()
        raise


@functools.cache
def _thread_of(device: Device) -> concurrent.futures.ThreadPoolExecutor:
    thread = concurrent.futures.ThreadPoolExecutor(1, f"fxsplit {device.name}")
    if not device.threads:
        return thread
    callers = torch.get_num_threads()
    # A thread takes up the process-wide count when it first asks for it, and keeps its own from then on.
    with signals_deferred():
        thread.submit(torch.get_num_threads)
        thread.submit(torch.set_num_threads, device.threads).result()
        torch.set_num_threads(callers)
    return thread


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_of.cache_clear)
