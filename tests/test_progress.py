"""A wait shows what is happening."""

import contextlib
import io
import logging
import sys
import threading
import types

import pytest
import rich.console
import torch
from torch import nn

import fxsplit
from fxsplit import progress
from tests.support import TWO


class Terminal(io.StringIO):
    def __init__(self, awaited):
        super().__init__()
        self.awaited, self.has_shown = awaited, threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.awaited in text:
            self.has_shown.set()
        return super().write(text)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_S", 0.0)


def test_a_first_call_logs_each_phase_and_a_later_call_nothing(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("FXSPLIT_CACHE_DIR", str(tmp_path))
    model = fxsplit.compile(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), devices=TWO)
    with caplog.at_level(logging.INFO, "fxsplit"), torch.no_grad():
        model(torch.ones(4, 8))
        assert {"measuring", "solving", "moving"} <= {message.split()[0] for message in caplog.messages}
        caplog.clear()
        model(torch.ones(4, 8))
    assert not caplog.messages


def test_a_terminal_shows_nested_phases_and_gets_its_cursor_back_after_an_error(impatient):
    def work():
        with progress.phase("planning [a]"), progress.phase("measuring", total=2) as advance:
            advance(1)
            assert terminal.has_shown.wait(30)
            raise KeyboardInterrupt

    with contextlib.redirect_stderr(Terminal("50%")) as terminal, pytest.raises(KeyboardInterrupt):
        work()
    text = terminal.getvalue()
    assert "fxsplit: planning [a]" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


def test_a_short_wait_and_a_file_get_no_bar(impatient, monkeypatch):
    with contextlib.redirect_stderr(io.StringIO()) as file, progress.phase("tracing"):
        pass
    monkeypatch.setattr(progress, "PATIENCE_S", 1e6)
    with contextlib.redirect_stderr(Terminal("")) as terminal, progress.phase("tracing"):
        pass
    assert not file.getvalue() + terminal.getvalue()


def test_a_notebook_needs_no_widgets(impatient, monkeypatch):
    shown, has_shown = [], threading.Event()

    def display(bars, display_id):
        shown.append(bars._repr_mimebundle_(None, None)["text/html"])
        has_shown.set()
        return types.SimpleNamespace(update=shown.append)

    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display, HTML=str))
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    with progress.phase("tracing"):
        assert has_shown.wait(30)
    assert "fxsplit: tracing" in shown[0]
    assert shown[-1] == ""
