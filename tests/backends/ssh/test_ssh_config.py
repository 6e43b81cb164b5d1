"""ssh as people have it configured, at both ends."""

import contextlib
import socket
import sys
from datetime import UTC, datetime, timedelta

import pytest

import fxsplit
from fxsplit.backends.ssh import process
from fxsplit.backends.ssh.address import parse_address
from fxsplit.backends.ssh.connection import Connection


@pytest.fixture
def configure(machine, monkeypatch, tmp_path):
    def configure(*lines):
        (tmp_path / "config").write_text((machine.folder / "config").read_text() + "\n".join(lines))
        monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -F {tmp_path}/config")

    return configure


def connect(url):
    return contextlib.closing(Connection(parse_address(url).host))


def test_a_config_for_interactive_logins_and_busy_tunnels_works(machine, configure, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        configure(
            *("RemoteCommand tmux new -A", "RequestTTY force", "PermitLocalCommand yes", "LocalCommand printf hello"),
            *("SessionType none", "StdinNull yes", "ForkAfterAuthentication yes", "ExitOnForwardFailure yes"),
            *(f"{kind}Forward 127.0.0.1:{port} 127.0.0.1:{port}" for kind in ("Local", "Remote")),
            *("ControlMaster auto", f"ControlPath {tmp_path}/socket", "ControlPersist 600"),
        )
        with connect(machine.url()) as connection:
            assert connection.result(connection.call(connection.start_actor(list), "copy")) == []


def test_the_certificate_suits_a_clock_that_is_years_off(machine):
    from cryptography import x509

    from fxsplit.backends.ssh.server import _new_security

    certificate = x509.load_pem_x509_certificate(_new_security().tls_ca_file.encode())
    now, years = datetime.now(UTC), timedelta(days=3650)
    assert certificate.not_valid_before_utc < now - years
    assert certificate.not_valid_after_utc > now + years


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["UseKeychain yes"], r"(?s)refuses its own config.*usekeychain"),
        (["LogLevel QUIET", "User nobody-at-all"], "refused the login"),
    ],
)
def test_a_config_that_cannot_work_is_named(machine, configure, lines, message):
    configure(*lines)
    with pytest.raises(fxsplit.FxsplitError, match=message):
        connect(machine.url())


def test_a_login_that_runs_something_else_is_named(machine, monkeypatch):
    with pytest.raises(fxsplit.FxsplitError, match=r"(?s)forced command.*Please log in as ubuntu"):
        connect(machine.url(python=machine.script("forced", "echo Please log in as ubuntu; exit 142")))
    monkeypatch.setattr(process, "_SILENCE_S", 1)
    with pytest.raises(fxsplit.FxsplitError, match="silent for 1 s"):
        connect(machine.url(python=machine.script("waiting", f"exec {sys.executable} -c 'input()'")))
