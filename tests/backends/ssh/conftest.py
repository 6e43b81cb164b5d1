"""One sshd and, for most tests, one process behind it: starting another would import torch again."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.backends.ssh import loopback


@dataclass(frozen=True)
class Machine:
    folder: Path
    port: int

    def url(self, device="cpu", python=sys.executable, port=None):
        return f"ssh://127.0.0.1:{port or self.port}/{device}?python={python}"

    def script(self, name, body):
        """Something to pass as ``python``."""
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o700)
        return path


@dataclass(frozen=True)
class Host:
    """Its ``folder`` is its working directory, so a relative path there names nothing on the client."""

    relay: loopback.Relay
    folder: Path
    cpu: str
    gpus: tuple[str, str]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if loopback.SSHD is None:
        pytest.skip("needs sshd: install openssh-server")
    if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
        pytest.skip("needs the extra fxsplit[remote]")
    folder = tmp_path_factory.mktemp("sshd")
    with loopback.sshd(folder) as port:
        yield Machine(folder, port)


@pytest.fixture
def machine(server, monkeypatch):
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -F {server.folder}/config")
    return server


@pytest.fixture(scope="session")
def shared_host(server):
    start = "import tests.simdev; from fxsplit.backends.ssh.__main__ import main; main()"
    lines = (
        f"cd {server.folder}",
        f"[ $4 = serve ] && set -- -c '{start}'",
        f'exec {sys.executable} "$@"',
    )
    python = server.script("simulating", "\n".join(lines))
    with loopback.Relay(server.port) as relay:
        cpu, *gpus = (server.url(device, python, relay.port) for device in ("cpu", "sim:0", "sim:1"))
        yield Host(relay, server.folder, cpu, tuple(gpus))


@pytest.fixture
def host(machine, shared_host):
    return shared_host
