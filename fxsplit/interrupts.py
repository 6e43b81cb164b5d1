"""Cleanups that survive Ctrl-C.

``KeyboardInterrupt`` can arrive between any two lines, also inside ``__enter__``, ``__exit__`` or a ``finally`` block.
So these take functions instead of being context managers, and run an interrupted cleanup a second time.
"""

from __future__ import annotations

import contextlib
import gc
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

#: An object, the name of an attribute, and the value to give it.
Patch = tuple[Any, str, Any]


def with_cleanup(action: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Run ``action`` and then ``cleanup``, which must be safe to run twice, and after any part of ``action``."""
    is_clean = False
    try:
        try:
            return action()
        finally:
            cleanup()
            is_clean = True
    finally:
        if not is_clean:
            cleanup()


def with_lock(lock: Any, action: Callable[[], T]) -> T:
    """Run ``action`` while holding ``lock``, a ``threading.RLock``."""
    if lock._is_owned():
        return action()

    def locked() -> T:
        lock.acquire()
        return action()

    return with_cleanup(locked, lambda: lock._is_owned() and lock.release())


def without_collections(action: Callable[[], T]) -> T:
    """Run ``action`` with the garbage collector off, for all threads.

    Whatever outlives two collections counts towards one of the whole heap, which takes up to a second once a few large
    libraries are imported. This way the graphs that ``action`` makes and drops are never counted.
    """
    if not gc.isenabled():
        return action()

    def paused() -> T:
        gc.disable()
        return action()

    return with_cleanup(paused, gc.enable)


def with_patches(patches: Sequence[Patch], action: Callable[[], T]) -> T:
    """Run ``action`` with attributes replaced. Threads share a patch: the first one sets it, and the last undoes it."""
    user = object()

    def apply() -> None:
        for owner, name, value in patches:
            applied = _APPLIED.setdefault((id(owner), name), _Applied(vars(owner).get(name, _MISSING)))
            if not applied.users:
                setattr(owner, name, value)
            applied.users.add(user)

    def undo() -> None:
        for owner, name, _ in patches:
            if applied := _APPLIED.get((id(owner), name)):
                applied.users.discard(user)
                if not applied.users:
                    _put_back(owner, name, applied.original)
                    del _APPLIED[id(owner), name]

    def patched() -> T:
        with_lock(_PATCHING, apply)
        return action()

    return with_cleanup(patched, lambda: with_lock(_PATCHING, undo))


@dataclass
class _Applied:
    original: Any
    users: set[object] = field(default_factory=set)


_MISSING = object()
_PATCHING = threading.RLock()
_APPLIED: dict[tuple[int, str], _Applied] = {}


def _put_back(owner: Any, name: str, original: Any) -> None:
    if original is not _MISSING:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)


_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[Callable[..., None]]:
    """Hold back Python's signal handlers until the end. Long work calls the yielded function where it can stop."""
    # Handlers run on the main thread only.
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {each: handler for each in signals if callable(handler := signal.getsignal(each))}
    waiting: list[tuple[int, FrameType | None]] = []
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            waiting.append((number, frame))
        else:
            handlers[number](number, frame)

    def deliver(around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext) -> None:
        while waiting:
            number, frame = waiting.pop(0)
            with around():
                handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield deliver
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        deliver()
