"""Tells the user what fxsplit is busy with: a line in the log for each phase, and a bar in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fxsplit.interrupts import signals_deferred

T = TypeVar("T")

#: A wait gets a bar once it has lasted this long. Phases that are less than this apart are one wait.
PATIENCE_S = 0.5
_REDRAW_S = 0.2
_LOG = logging.getLogger("fxsplit")


@contextlib.contextmanager
def phase(activity: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show ``activity``, such as ``"tracing BertModel"``, while the block runs. Phases may be nested.

    Yields a function that adds to how much of ``total`` is done.
    """
    _LOG.info("%s", activity)
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield lambda done: None
        return
    task = _SCREEN.bars.add_task(activity, total=total)
    try:
        with _SCREEN.shown(console):
            yield lambda done: _SCREEN.bars.advance(task, done)
    finally:
        _SCREEN.bars.remove_task(task)


def tracked(activity: str, sizes: Mapping[T, float]) -> Generator[T, None, None]:
    """Each key in turn, as one phase in which each counts by its size. Without keys there is no phase."""
    if sizes:
        with phase(activity, sum(sizes.values())) as advance:
            for item, size in sizes.items():
                yield item
                advance(size)


class _Screen:
    """A thread of its own draws the bars, so they move during a long op, and Ctrl-C cannot leave the cursor hidden."""

    def __init__(self) -> None:
        label = TextColumn("fxsplit: {task.description}", markup=False)
        self.bars = Progress(label, BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), disable=True)
        self._drawer = threading.Thread()
        self._wait_began_s = self._wait_ended_s = -math.inf

    @contextlib.contextmanager
    def shown(self, console: Console) -> Iterator[None]:
        if self._drawer.is_alive():
            yield
            return
        if time.monotonic() > self._wait_ended_s + PATIENCE_S:
            self._wait_began_s = time.monotonic()
        ended = threading.Event()
        self._drawer = drawer = threading.Thread(target=self._draw, args=(console, ended), daemon=True)
        try:
            with signals_deferred():
                drawer.start()
            yield
        finally:
            ended.set()
            with signals_deferred():
                drawer.join()
            self._wait_ended_s = time.monotonic()

    def _draw(self, console: Console, ended: threading.Event) -> None:
        if ended.wait(self._wait_began_s + PATIENCE_S - time.monotonic()):
            return
        if console.is_jupyter:
            # rich's own live display needs ipywidgets, which a notebook may lack.
            from IPython.display import HTML, display

            cell = display(self.bars, display_id=True)
            while not ended.wait(_REDRAW_S):
                cell.update(self.bars)
            cell.update(HTML(""))
            return
        # What other threads print is not redirected.
        options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
        with Live(self.bars, console=console, **options) as live:  # type: ignore[arg-type]
            live.refresh()
            while not ended.wait(_REDRAW_S):
                live.refresh()


_SCREEN = _Screen()
