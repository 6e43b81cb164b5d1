import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch

import fxsplit
from fxsplit.backends import ssh
from fxsplit.residency.moving import move
from tests.backends.ssh.models import placed
from tests.support import assert_close, assert_same_state, assert_same_step

CLIENT = str(Path(ssh.__file__).parent)


def interrupted(action):
    """Run ``action`` again and again, with Ctrl-C once at each line of the client that it reaches."""
    done = set()

    def trace(frame, event, _):
        code = frame.f_code
        if event == "line" and (line := (code.co_filename, frame.f_lineno)) not in done:
            done.add(line)
            raise KeyboardInterrupt
        # An error in a finalizer would only be printed.
        return trace if code.co_filename.startswith(CLIENT) and code.co_name not in ("__del__", "release") else None

    while True:
        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            return action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
            torch.set_grad_enabled(True)
        yield


def without_hanging(function):
    """On another thread, which also waits for any lock that was left held."""
    result = Future()
    threading.Thread(target=lambda: result.set_result(function()), daemon=True).start()
    return result.result(60)


def test_after_ctrl_c_at_any_line_of_a_step_the_model_can_be_saved_and_trained(host):
    model, reference = placed(host.cpu)
    x, optimizer = torch.randn(4, 8), torch.optim.SGD(model.parameters(), lr=0.0)

    def step():
        model(x).sum().backward()
        model.far[2].bias.grad.norm().item()
        optimizer.step()
        model.state_dict()

    step()
    count = 0
    for _ in interrupted(step):
        count += 1
        assert_close(without_hanging(model.state_dict)["far.0.weight"], reference.far[0].weight)
    assert count > 150
    model.zero_grad()
    assert_same_step(model, reference, x)


def test_an_interrupted_write_happens_at_most_once_and_no_read_misses_it(host):
    bias = placed(host.cpu)[0].far[2].bias.detach()
    counter, seen = bias.sum().zero_(), 0
    for _ in interrupted(lambda: counter.add_(1).item()):
        value = without_hanging(counter.item)
        assert value in (seen, seen + 1)
        assert value == (counter + 0).item()
        seen = value
    assert seen > 10


def test_ctrl_c_while_weights_move_loses_none(host):
    model, reference = placed(host.cpu)
    assert_same_step(model, reference, torch.randn(4, 8))
    there = {name: each.device for name, each in model.named_parameters()}

    def back_and_there():
        move(model, dict.fromkeys(there, torch.device("cpu")))
        move(model, there)

    for _ in interrupted(back_and_there):
        assert len({each.device for each in model.far.parameters()}) == 1
        assert_close(model.far[0].bias.grad, reference.far[0].bias.grad)
    assert_same_state(fxsplit.restore(model), reference)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_ends_a_wait_for_the_host(host):
    model, reference = placed(host.cpu)
    x = torch.randn(4, 8)
    model(x)
    host.relay.down.open.clear()
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(x)
    finally:
        host.relay.down.open.set()
    assert_same_step(model, reference, x)
