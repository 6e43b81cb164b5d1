"""Runs the system's ssh, and says why it failed."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from fxsplit.backends.ssh.address import SshHost
from fxsplit.backends.ssh.greeting import PREFIX, Greeting
from fxsplit.errors import FxsplitError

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
    # At a quieter level, ssh would not say why it failed.
    "-oLogLevel=INFO",
)
#: What a config for interactive logins or for tunnels may set, with the values under which a command runs as usual.
_PLAIN_SESSION = {"remotecommand": "none", "sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}
#: fxsplit on the host prints a line every few seconds from its start, so a login that is silent for longer runs none.
_SILENCE_S = 90
_BAD_CONFIG = r"bad configuration option|Bad owner or permissions|open user config file|command-line[: ]|usage: ssh"


class Session:
    """``fxsplit.backends.ssh`` run on a host. It ends when its input does, which is how it follows a killed client."""

    def __init__(self, host: SshHost, role: str, options: Sequence[str]) -> None:
        self._host = host
        # Quoting keeps the shell from expanding a tilde, but a login begins in the home folder.
        command = [_python(host).replace("~/", "./"), "-P", "-m", "fxsplit.backends.ssh", role]
        ssh = _ssh_command()
        try:
            self._process: Any = subprocess.Popen(
                [*ssh, *_OPTIONS, *_overrides(host), *options, *_destination(host), shlex.join(command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Ctrl-C must not reach ssh: the user may still want to save the weights.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise FxsplitError(
                f"Cannot run {ssh[0]} to reach {host}: {error.strerror}. Install OpenSSH, or set FXSPLIT_SSH_COMMAND."
            ) from None
        self._greeting: str | None = None
        self._said: deque[str] = deque(maxlen=20)
        self._heard_s = time.monotonic()
        self._listener = threading.Thread(target=self._listen, name=f"fxsplit ssh {host}", daemon=True)
        self._listener.start()

    def greeting(self) -> str:
        """Wait until the host is ready, and return what it says."""
        while self._greeting is None and not self.has_ended and time.monotonic() < self._heard_s + _SILENCE_S:
            time.sleep(0.01)
        said = self.last_words()
        if self._greeting is None:
            raise FxsplitError(_diagnosis(self._host, self._process.poll(), said))
        return self._greeting

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        self._listener.join(1 if self.has_ended else 0)
        return "\n".join(self._said.copy())

    def close(self) -> None:
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in (each.decode(errors="replace") for each in lines):
                self._heard_s = time.monotonic()
                if line.startswith(PREFIX):
                    self._greeting = line.removeprefix(PREFIX)
                elif line.strip():
                    self._said.append(line.rstrip())


def launch(host: SshHost, cleanup: contextlib.ExitStack) -> tuple[Session, Greeting]:
    """Start a server on ``host``, or find the one that is running there."""
    session = Session(host, "serve", ["-oClearAllForwardings=yes"])
    cleanup.callback(session.close)
    return session, Greeting.loads(session.greeting())


def forward(host: SshHost, port: int, cleanup: contextlib.ExitStack) -> tuple[Session, int]:
    """Open a loopback port here that leads to the loopback ``port`` of ``host``."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        local = free.getsockname()[1]
    # ClearAllForwardings would clear this one too. Those of the user's config may fail, as they do in a second login.
    options = ["-oExitOnForwardFailure=no", "-L", f"127.0.0.1:{local}:127.0.0.1:{port}"]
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


def _overrides(host: SshHost) -> list[str]:
    """Options for a plain session. An older ssh refuses those that it lacks, so it is asked which it would apply."""
    command = [*_ssh_command(), "-G", *_destination(host)]
    try:
        config = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SILENCE_S).stdout
    except subprocess.TimeoutExpired:
        return []
    applied = {line.partition(" ")[0] for line in config.decode(errors="replace").splitlines()}
    return [f"-o{option}={value}" for option, value in _PLAIN_SESSION.items() if option in applied]


def _destination(host: SshHost) -> list[str]:
    return [*(("-l", host.user) if host.user else ()), *(("-p", str(host.port)) if host.port else ()), "--", host.name]


def _python(host: SshHost) -> str:
    return host.python or "python3"


def _diagnosis(host: SshHost, status: int | None, said: str) -> str:
    """Why a session gave no greeting. ``status`` is None if it is still running, in silence."""
    login = shlex.join(part for part in (*_ssh_command(), *_destination(host)) if part != "--")
    python, choose = _python(host), "add ?python=PATH to the device, with the interpreter that has fxsplit"
    if status is None:
        cause = (
            f"{host} did not start fxsplit, and has been silent for {_SILENCE_S} s. `{login} true` must end by itself: "
            "look for a ForceCommand, or a startup file of the shell there that begins another shell."
        )
    elif status == 255 and re.search(_BAD_CONFIG, said):
        cause = f"ssh refuses its own config or options, so it has not tried {host}. Mend them until `{login}` works."
    elif "HOST IDENTIFICATION HAS CHANGED" in said:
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
    elif re.search(r"No module named '?fxsplit\.", said):
        cause = f"{python} on {host} has another release of fxsplit. Install this machine's there: run {INSTALL}."
    elif "No module named" in said:
        cause = f"{python} on {host} lacks fxsplit or a package that it needs. There, run {INSTALL}, or {choose}."
    elif "Traceback" not in said:
        cause = (
            f"The login to {host} ended with status {status} and did not start fxsplit. "
            f"`{login} {python} -V` must print Python's version: check the user name, and for a forced command."
        )
    else:
        cause = f"{python} on {host} did not start fxsplit, and ended with status {status}."
    return f"{cause}\n{said}".strip()
