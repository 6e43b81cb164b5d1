"""The client and the host in network namespaces of their own, joined by one cable."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.ssh.loopback import running, sshd_command

# The host may send from port 22 only, so it can answer ssh and open no connection. That is what NAT leaves it.
NETWORK = """
set -e
unshare --net sleep 600 & host=$!
while [ "$(readlink /proc/$host/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there="nsenter --net=/proc/$host/ns/net"
ip link add laptop type veth peer name cloud netns $host
ip link set lo up; ip address add 192.0.2.1/24 dev laptop; ip link set laptop up
$there sh -ec 'ip link set lo up; ip address add 192.0.2.2/24 dev cloud; ip link set cloud up
  ip rule add priority 1 ipproto tcp sport 22 lookup main; ip rule add priority 2 to 192.0.2.1 prohibit'
$there {sshd} &
until $there ss -ltn | grep -q :22; do sleep 0.05; done
{python} -c {client} $there
"""

CLIENT = """
import socket, subprocess, sys, torch
from tests.backends.ssh.models import Net, spread
from tests.support import assert_same_step

with socket.create_server(("192.0.2.1", 9000)):
    call_back = "import socket; socket.create_connection(('192.0.2.1', 9000), 5)"
    refusal = subprocess.run([*sys.argv[1:], sys.executable, "-c", call_back], capture_output=True, text=True)
    assert "PermissionError" in refusal.stderr, refusal
model, reference = spread(Net(), f"ssh://192.0.2.2/cpu?python={sys.executable}")
assert_same_step(model, reference, torch.randn(4, 8))
print("trained")
"""

# Whatever is started inside ends with the first process of a PID namespace.
ISOLATED = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]


def test_a_host_that_cannot_connect_to_the_client_still_trains(server, tmp_path, monkeypatch, capfd):
    needed = "ip link add a0 type veth peer name a1 && ip rule add ipproto tcp sport 22 lookup main"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, needed], capture_output=True).returncode:
        pytest.skip("needs iproute2, veth devices and the right to create network namespaces")
    sshd = shlex.join(map(str, sshd_command(tmp_path, "192.0.2.2", 22)))
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -F {tmp_path}/config")
    script = NETWORK.format(sshd=sshd, python=shlex.quote(sys.executable), client=shlex.quote(CLIENT))
    with running([*ISOLATED, script], cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate(timeout=180)[0].strip() == "trained"
    assert "Traceback" not in capfd.readouterr().err, "a model that is alive at exit goes quietly"
