"""A real sshd of one's own, and a relay that stands for the network in front of it."""

import contextlib
import os
import queue
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[3]
SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")


def sshd_command(folder, address, port):
    """Write keys and a client's ``config`` into ``folder``. Return the command for a server that accepts them."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"own-sshd {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"HostKeyAlias own-sshd\nUserKnownHostsFile {folder}/known\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress {address}:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nLogLevel ERROR\n"
        # So that no `fxsplit serve` of the developer's is found, nor another clone.
        f"SetEnv XDG_STATE_HOME={folder} FXSPLIT_CACHE_DIR={folder} OMP_NUM_THREADS=1 PYTHONPATH={ROOT}\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    return [SSHD, "-D", "-e", "-f", folder / "sshd_config"]


@contextlib.contextmanager
def sshd(folder):
    """Yield the port of a server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running(sshd_command(folder, "127.0.0.1", port)) as server:
        wait_until(lambda: any(each.status == "LISTEN" for each in psutil.Process(server.pid).net_connections()))
        yield port


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


class Direction:
    """One way of a link. All connections share its bandwidth, and nothing arrives while ``open`` is clear."""

    def __init__(self, delay_s, bytes_per_s):
        self.delay_s, self.bytes_per_s, self.bytes = delay_s, bytes_per_s, 0
        self.open = threading.Event()
        self.open.set()
        self._free_at = 0.0

    def carry(self, source, sink):
        wire = queue.SimpleQueue()
        threading.Thread(target=self._deliver, args=(wire, sink), daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes += len(data)
                self._free_at = max(self._free_at, time.monotonic()) + len(data) / self.bytes_per_s
                wire.put((self._free_at + self.delay_s, data))
        wire.put(None)

    def _deliver(self, wire, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(wire.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                self.open.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Relay(contextlib.AbstractContextManager):
    def __init__(self, target_port, round_trip_s=0.0, bytes_per_s=float("inf")):
        self.up, self.down = (Direction(round_trip_s / 2, bytes_per_s) for _ in range(2))
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, args=(target_port,), daemon=True).start()

    @property
    def bytes(self):
        return self.up.bytes + self.down.bytes

    def __exit__(self, *exception):
        for each in self._sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)
        self.up.open.set()
        self.down.open.set()

    def _accept(self, target_port):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._sockets[0].accept()[0], socket.create_connection(("127.0.0.1", target_port))
                self._sockets += [client, server]
                for direction, source, sink in ((self.up, client, server), (self.down, server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=direction.carry, args=(source, sink), daemon=True).start()
