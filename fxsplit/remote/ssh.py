"""Runs the system's ssh, and says why it failed."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from fxsplit.errors import FxsplitError
from fxsplit.remote.address import Host
from fxsplit.remote.greeting import PREFIX, Greeting

INSTALL = 'pip install ".[remote]" in a clone of fxsplit'

_OPTIONS = (
    "-T",
    # A shared connection would ignore the options below, and outlive this process.
    *("-S", "none"),
    # There may be nobody to answer a prompt. An unknown host key is then refused.
    "-oBatchMode=yes",
    "-oConnectTimeout=20",
    "-oServerAliveInterval=5",
    "-oServerAliveCountMax=4",
)


class Session:
    """``fxsplit.remote`` run on a host. It ends when its input does, which is how it follows a killed client."""

    def __init__(self, host: Host, role: str, options: Sequence[str]) -> None:
        self._host = host
        # Quoting keeps the shell from expanding a tilde, but a login begins in the home folder.
        command = [_python(host).replace("~/", "./"), "-P", "-m", "fxsplit.remote", role]
        ssh = _ssh_command()
        try:
            self._process: Any = subprocess.Popen(
                [*ssh, *_OPTIONS, *options, *_destination(host), shlex.join(command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Ctrl-C must not reach ssh: the user may still want to save the weights.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise FxsplitError(
                f"Cannot run {ssh[0]} to reach {host}: {error.strerror}. Install OpenSSH, or set FXSPLIT_SSH_COMMAND."
            ) from None
        self._complaints: deque[str] = deque(maxlen=20)
        self._listener = threading.Thread(target=self._listen, name=f"fxsplit ssh {host}", daemon=True)
        self._listener.start()

    def greeting(self) -> str:
        """Wait until the host is ready, and return what it says."""
        for line in self._process.stdout:
            if line.startswith(PREFIX.encode()):
                return line.decode().removeprefix(PREFIX)
        self._process.wait()
        raise FxsplitError(_diagnosis(self._host, self._process.returncode, self.last_words()))

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        self._listener.join(1 if self.has_ended else 0)
        return "\n".join(self._complaints.copy())

    def close(self) -> None:
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()

    def _listen(self) -> None:
        with self._process.stderr as lines:
            for line in lines:
                self._complaints.append(line.decode(errors="replace").rstrip())


def launch(host: Host, cleanup: contextlib.ExitStack) -> tuple[Session, Greeting]:
    """Start a server on ``host``, or find the one that is running there."""
    session = Session(host, "serve", ["-oClearAllForwardings=yes"])
    cleanup.callback(session.close)
    return session, Greeting.loads(session.greeting())


def forward(host: Host, port: int, cleanup: contextlib.ExitStack) -> tuple[Session, int]:
    """Open a loopback port here that leads to the loopback ``port`` of ``host``."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        local = free.getsockname()[1]
    options = ["-oExitOnForwardFailure=yes", "-L", f"127.0.0.1:{local}:127.0.0.1:{port}"]
    session = Session(host, "tunnel", options)
    cleanup.callback(session.close)
    session.greeting()
    return session, local


def _ssh_command() -> list[str]:
    text = os.environ.get("FXSPLIT_SSH_COMMAND", "").strip() or "ssh"
    try:
        # On Windows a backslash separates folders, and escapes nothing.
        return list(map(os.path.expanduser, shlex.split(text.replace(os.sep, "/"))))
    except ValueError as error:
        raise FxsplitError(f"FXSPLIT_SSH_COMMAND is {text!r}, which is not a command: {error}.") from None


def _destination(host: Host) -> list[str]:
    return [*(("-l", host.user) if host.user else ()), *(("-p", str(host.port)) if host.port else ()), "--", host.name]


def _python(host: Host) -> str:
    return host.python or "python3"


def _diagnosis(host: Host, status: int, said: str) -> str:
    login = shlex.join(part for part in (*_ssh_command(), *_destination(host)) if part != "--")
    python, choose = _python(host), "add ?python=PATH to the device, with the interpreter that has fxsplit"
    if "HOST IDENTIFICATION HAS CHANGED" in said:
        cause = f"The host key of {host} has changed. If you replaced the machine, forget the old key: ssh-keygen -R."
    elif "Host key verification failed" in said:
        cause = f"The host key of {host} is not known yet. Run `{login}` once, check the fingerprint and accept it."
    elif "UNPROTECTED PRIVATE KEY" in said:
        cause = f"{host} refused the login, because ssh ignores a key file that others can read. Run chmod 400 on it."
    elif status == 255 and ("Permission denied" in said or "authentication failures" in said):
        cause = (
            f"{host} refused the login. `{login}` must work without a prompt: "
            "check the user name, and give ssh the key with ssh-add or as IdentityFile in ~/.ssh/config."
        )
    elif status == 255:
        cause = f"Cannot reach {host}. Check its address, that it is running, and that its ssh port is open to you."
    elif status in (126, 127):
        cause = f"{host} has no interpreter {python}. Check the path, or {choose}."
    elif "Unknown option: -P" in said:
        cause = f"{python} on {host} is older than Python 3.11. Install a newer one, and {choose}."
    elif "No module named" in said:
        cause = f"{python} on {host} lacks fxsplit or a package that it needs. There, run {INSTALL}, or {choose}."
    else:
        cause = f"{python} on {host} did not start fxsplit, and ended with status {status}."
    return f"{cause}\n{said}".strip()
