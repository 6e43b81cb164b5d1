"""Keeps Ctrl-C out of code that turns modes and patches on and off.

Python runs a signal's handler between any two instructions. A ``KeyboardInterrupt`` in the middle of a context
manager's ``__enter__`` or ``__exit__``, torch's included, leaves what it manages half on.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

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
