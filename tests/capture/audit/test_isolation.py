"""A trace changes nothing: not for other threads, not when it is interrupted, and not on CUDA."""

import builtins
import contextlib
import gc
import io
import logging
import random
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import op_name
from fxsplit.capture.tracing import capture

CPU = torch.device("cpu")


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def trace(model, *args, device=CPU, **kwargs):
    return capture(model, model.forward, Inputs.of(args or (torch.ones(4, 8),), kwargs), device, thorough=True)


@torch.library.custom_op("fxsplit_tests::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@contextlib.contextmanager
def while_tracing(action):
    """Have ``action`` run at the op ``meanwhile``, where the audit does not look."""
    meanwhile.register_fake(lambda x: [action(), torch.empty_like(x)][1])
    yield


def test_other_threads_keep_their_output_random_numbers_and_attributes(caplog):
    def noisy(h):
        print("the model"), logging.getLogger("model").error("the model")
        return meanwhile(h) * random.random() * np.random.rand()

    def work():
        print("the thread"), logging.getLogger("model").error("the thread"), warnings.warn("the thread", stacklevel=1)
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        model.progress = len(draws)

    def in_a_thread():
        thread = threading.Thread(target=work)
        thread.start(), thread.join()

    model, draws = Then(noisy), []
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.warns(match="the thread") as caught:
        with while_tracing(in_a_thread):
            reasons = trace(model).program.fallback_reasons
        during = len(draws)
        work()
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        for _ in range(during + 1):
            work()
    assert [each.what.split()[0] for each in reasons] == ["prints", "logs", "draws", "draws"]
    assert during > 0
    assert draws[: during + 1] == draws[during + 1 :]
    assert out.getvalue().splitlines() == caplog.messages == ["the thread"] * model.progress
    assert {each.filename for each in caught} == {__file__}


@pytest.mark.parametrize("kind", ["attribute", "item"])
def test_what_another_thread_changes_meanwhile_stays_changed_and_fails_the_guard(kind):
    def change():
        if kind == "attribute":
            model.scale = 3.0
        else:
            model.table["scale"] = 3.0

    def once_in_a_thread():
        if not has_changed.is_set():
            has_changed.set(), go.set(), thread.join()

    model = Then(lambda h: meanwhile(h * model.scale * model.table["scale"]))
    model.scale, model.table = 1.0, {"scale": 1.0}
    go, has_changed = threading.Event(), threading.Event()
    (thread := threading.Thread(target=lambda: go.wait() and change(), daemon=True)).start()
    with while_tracing(once_in_a_thread):
        captured = trace(model)
    assert model.scale * model.table["scale"] == 3.0
    assert (captured.effects, captured.guard.holds()) == (None, False)


def process_state():
    return (
        *(dict(vars(nn.Module)), builtins.print, warnings.warn, random.random, sys.gettrace(), sys.getprofile()),
        *(gc.isenabled(), signal.getsignal(signal.SIGINT), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        *(type(torch.ones(1)), torch.ones(1, requires_grad=True).exp().grad_fn._saved_result.shape),
    )


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_at_any_moment_leaves_nothing_behind():
    def remember(h):
        model.last = h
        with torch.no_grad(), torch.autocast("cpu"):
            return h @ h.T

    model, moments, before = Then(remember), random.Random(0), process_state()
    duration_s = trace(model).cost_s
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(25):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, duration_s / 4))
                while True:
                    trace(model)
            assert process_state() == before
            assert not hasattr(model, "last")
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_signal_handler_that_returns_sees_real_tensors_and_spoils_no_trace():
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(torch.ones(2).sum().item()))
    try:
        with while_tracing(lambda: signal.raise_signal(signal.SIGUSR1)):
            program = trace(Then(lambda h: meanwhile(h).tanh())).program
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (set(seen), program.fallback_reasons, list(map(op_name, program.ops))[-1]) == ({2}, (), "tanh")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA, but no GPU")
def test_traces_for_cuda_have_no_fallback_reason_and_need_no_driver():
    """In a process of its own, since the simulator is this one's accelerator."""
    subprocess.run([sys.executable, "-m", "tests.capture.fake_cuda"], check=True)
