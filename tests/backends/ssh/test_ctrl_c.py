import copy
import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

import fxsplit
from fxsplit.backends import ssh
from fxsplit.residency.moving import move
from tests.backends.ssh.loopback import wait_until
from tests.backends.ssh.models import Net, placed
from tests.support import assert_close, assert_same_state, assert_same_step

CLIENT = str(Path(ssh.__file__).parent)


def interrupted(*actions, files=CLIENT):
    """Run each action again and again, with Ctrl-C once at each line of ``files`` that they reach."""
    done = set()

    def trace(frame, event, _):
        code = frame.f_code
        if event == "line" and (line := (code.co_filename, frame.f_lineno)) not in done:
            done.add(line)
            raise KeyboardInterrupt
        # An error in a finalizer would only be printed.
        return trace if code.co_filename.startswith(files) and code.co_name not in ("__del__", "release") else None

    def is_interrupted(action):
        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(outer)
            torch.set_grad_enabled(True)
        return False

    for action in actions:
        while is_interrupted(action):
            yield


def without_hanging(function):
    """On another thread, which also waits for any lock that was left held."""
    result = Future()
    threading.Thread(target=lambda: result.set_result(function()), daemon=True).start()
    return result.result(60)


def test_after_ctrl_c_at_any_line_of_a_step_the_model_can_be_saved_and_trained(host):
    model, reference = placed(host.cpu)
    x, optimizer = torch.randn(4, 8), torch.optim.SGD(model.parameters(), lr=0.0)

    def write_and_read_a_state_dict():
        kept = model.state_dict()
        kept["far.2.bias"].data.neg_()
        model.far[2].bias.detach().copy_(reference.far[2].bias.detach())
        kept["far.2.bias"].sum()

    model(x).sum().backward()
    actions = optimizer.step, lambda: model(x).sum().backward(), write_and_read_a_state_dict
    # The other files keep nothing from one call to the next.
    files = tuple(f"{CLIENT}/{name}.py" for name in ("stream", "connection", "kept_copies", "remote_stage"))
    count = 0
    for _ in interrupted(*actions, files=files):
        count += 1
        assert_close(without_hanging(model.state_dict)["far.0.weight"], reference.far[0].weight)
    assert count > 100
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


def test_after_ctrl_c_while_a_host_loads_weights_the_same_model_compiles(host, tmp_path):
    reference, file, pin = Net(), tmp_path / "net.safetensors", {"near": "cpu", "far": host.cpu}
    save_file(reference.state_dict(), file)
    model = copy.deepcopy(reference).to("meta")
    attempts = interrupted(
        lambda: fxsplit.compile(model, devices=["cpu", host.cpu], pin=pin, weights=file), files=f"{CLIENT}/weights.py"
    )
    assert len(list(attempts)) > 20
    assert_same_step(model, reference, torch.randn(4, 8))


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_ends_a_login_and_leaves_no_process(machine):
    pid_file = machine.folder / "slow-pid"
    python = machine.script("slow", f"echo $$ > {pid_file}; exec cat")

    def interrupt_once_logged_in():
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt_once_logged_in).start()
    with pytest.raises(KeyboardInterrupt):
        fxsplit.compile(Net(), devices=["cpu", machine.url(python=python)])
    wait_until(lambda: not psutil.pid_exists(int(pid_file.read_text())), limit_s=10)
