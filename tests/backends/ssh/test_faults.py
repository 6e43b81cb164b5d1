"""Errors on the host, logins that fail, and who can connect."""

import contextlib
import json
import socket
import ssl
import subprocess
import sys
from importlib import metadata

import psutil
import pytest
import torch
from torch import nn

import fxsplit
from fxsplit.backends.ssh import process
from fxsplit.backends.ssh.address import parse_address
from fxsplit.backends.ssh.connection import Connection, check_versions
from fxsplit.backends.ssh.greeting import PREFIX, installed_versions
from tests.backends.ssh.loopback import Relay, running, wait_until
from tests.backends.ssh.models import Net, spread
from tests.support import assert_same_state, assert_same_step


def connect(url):
    return fxsplit.compile(Net(), devices=["cpu", url])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Linear(4, 4), nn.Embedding(10, 4)

    def forward(self, ids):
        return self.near(self.far(ids))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_remote_exception_comes_with_its_traceback_and_the_model_goes_on(host, microbatches):
    model, reference = spread(Lookup(), host.cpu, microbatches=microbatches)
    with pytest.raises(fxsplit.FxsplitError, match=r"(?s)127\.0\.0\.1.*IndexError.*Traceback.*embedding"):
        model(torch.tensor([1, 99, 2, 99]))
    assert_same_step(model, reference, torch.tensor([1, 2, 3, 4]))


def fail_on_host(tensor):
    tensor.view(-1).index_fill_(0, torch.tensor([10**6]), 0.0)


def test_a_failed_gradient_stops_the_step_before_it_begins(host):
    model, reference = spread(Lookup(), host.cpu)
    model(torch.tensor([1, 2])).sum().backward()
    fail_on_host(model.far.weight.grad)
    with pytest.raises(fxsplit.FxsplitError, match=r"not applied.*IndexError"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    assert_same_state(model, reference)


class Failing(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        fail_on_host(self.param_groups[0]["params"][-1])


def test_a_half_applied_step_says_so_and_a_checkpoint_mends_it(host):
    model, reference = spread(Lookup(), host.cpu)
    ids = torch.tensor([1, 2])
    model(ids).sum().backward()
    with pytest.raises(fxsplit.FxsplitError, match=r"half applied.*IndexError"):
        Failing(model.parameters()).step()
    with pytest.raises(fxsplit.FxsplitError, match="IndexError"):
        model(ids)
    model.load_state_dict(reference.state_dict())
    model.zero_grad()
    assert_same_step(model, reference, ids)


def test_a_device_that_the_host_lacks_is_named(host):
    with pytest.raises(fxsplit.FxsplitError, match=r"127\.0\.0\.1.*cuda:7 is not available"):
        connect(host.cpu.replace("/cpu", "/cuda:7"))


def test_a_refused_login_says_how_to_give_the_key(machine, monkeypatch, tmp_path):
    config = (machine.folder / "config").read_text()
    (tmp_path / "config").write_text(config.replace(f"{machine.folder}/user", f"{machine.folder}/host"))
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -F {tmp_path}/config")
    with pytest.raises(fxsplit.FxsplitError, match=r"refused the login.*IdentityFile"):
        connect(machine.url())


@pytest.mark.parametrize(("known", "message"), [("", "not known yet"), ("own-sshd {}", "has changed")])
def test_host_keys_are_checked(machine, monkeypatch, tmp_path, known, message):
    (tmp_path / "known").write_text(known.format((machine.folder / "user.pub").read_text()))
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -F {machine.folder}/config -oUserKnownHostsFile={tmp_path}/known")
    with pytest.raises(fxsplit.FxsplitError, match=message):
        connect(machine.url())


def test_a_closed_port_and_a_missing_ssh_are_told_apart(machine, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(fxsplit.FxsplitError, match=r"Cannot reach 127\.0\.0\.1"):
            connect(machine.url(port=closed.getsockname()[1]))
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", "/no/such/ssh")
    with pytest.raises(fxsplit.FxsplitError, match="Install OpenSSH"):
        connect(machine.url())


def test_a_missing_interpreter_and_a_missing_fxsplit_are_told_apart(machine):
    with pytest.raises(fxsplit.FxsplitError, match="no interpreter /no such/python"):
        connect(machine.url(python="/no such/python"))
    with pytest.raises(fxsplit.FxsplitError, match=r"lacks fxsplit.*pip install"):
        connect(machine.url(python=machine.script("bare", f'exec {sys.executable} -S "$@"')))


def test_a_host_with_an_older_layout_is_told_to_upgrade(machine):
    (machine.folder / "old" / "fxsplit").mkdir(parents=True)
    (machine.folder / "old" / "fxsplit" / "__init__.py").touch()
    python = machine.script("old-layout", f'PYTHONPATH={machine.folder}/old exec {sys.executable} -S "$@"')
    with pytest.raises(fxsplit.FxsplitError, match="has another release of fxsplit"):
        connect(machine.url(python=python))


def test_a_server_from_other_source_is_refused_although_its_version_is_the_same():
    ours = installed_versions()
    with pytest.raises(fxsplit.FxsplitError, match="restart fxsplit serve"):
        check_versions("host", ours, ours | {"fxsplit": metadata.version("fxsplit")})


@pytest.mark.parametrize("package", ["fxsplit", "torch", "distributed"])
def test_mismatched_versions_are_named(machine, package):
    greeting = json.dumps({"versions": installed_versions() | {package: "0.0.1"}})
    python = machine.script("older", f"echo 'A message of the day'; echo '{PREFIX}{greeting}'")
    with pytest.raises(fxsplit.FxsplitError, match=rf"has {package} 0\.0\.1, and this machine has"):
        connect(machine.url(python=python))


def test_a_silent_link_is_an_error(machine, monkeypatch):
    monkeypatch.setenv(
        "FXSPLIT_SSH_COMMAND", f"ssh -F {machine.folder}/config -oServerAliveInterval=1 -oServerAliveCountMax=1"
    )
    with Relay(machine.port) as relay:
        connection = Connection(parse_address(machine.url(port=relay.port)).host)
        actor = connection.start_actor(list)
        relay.down.open.clear()
        with pytest.raises(fxsplit.FxsplitError, match=r"Lost 127\.0\.0\.1"):
            connection.result(connection.call(actor, "copy"))


def test_a_killed_client_leaves_no_process(machine):
    pid_file = machine.folder / "pid"
    url = machine.url(python=machine.script("telling", f'echo $$ >> {pid_file}; exec {sys.executable} "$@"'))
    code = (
        "from fxsplit.backends.ssh import address, connection; "
        f"held = connection.Connection(address.parse_address({url!r}).host); print(flush=True); input()"
    )
    with running([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        started = [*psutil.Process(client.pid).children(), *map(psutil.Process, map(int, pid_file.read_text().split()))]
        assert len(started) == 4

    def has_ended(each):
        with contextlib.suppress(psutil.NoSuchProcess):
            return each.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, started)), limit_s=10)


def test_every_port_is_on_loopback_and_needs_the_key(machine):
    with contextlib.ExitStack() as cleanup:
        host = parse_address(machine.url()).host
        _, greeting = process.launch(host, cleanup)
        tunnel, _ = process.forward(host, greeting.port, cleanup)
        processes = psutil.Process(greeting.pid), psutil.Process(tunnel._process.pid)
        ports = [each.laddr for one in processes for each in one.net_connections() if each.status == "LISTEN"]
        assert greeting.port in [port for _, port in ports]
        assert {address for address, _ in ports} == {"127.0.0.1"}

        keyless = ssl.create_default_context(cadata=greeting.certificate)
        keyless.check_hostname = False
        keyless.verify_flags &= ~ssl.VERIFY_X509_STRICT
        # Dask speaks first, to anyone whom it has let in.
        for address in ports:
            with socket.create_connection(address, 10) as plain, contextlib.suppress(ssl.SSLError, ConnectionError):
                assert keyless.wrap_socket(plain).recv(1) == b""
            with socket.create_connection(address, 10) as plain, contextlib.suppress(ConnectionError):
                plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                assert not plain.recv(4).startswith(b"HTTP")
