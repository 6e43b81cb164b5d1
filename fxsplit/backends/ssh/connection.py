"""A Dask client behind an ssh tunnel. Dask calls actors experimental, so this file alone uses them."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from fxsplit.backends.ssh import process
from fxsplit.backends.ssh.address import SshHost
from fxsplit.backends.ssh.greeting import PACKAGES, Greeting, installed_versions
from fxsplit.errors import FxsplitError

_POLL_S = 0.25


class Connection:
    """No wait has a time limit: it ends when ssh does, which is soon after the link or the server dies."""

    def __init__(self, host: SshHost) -> None:
        self.host = host
        self._loss: str | None = None
        self._closing = threading.Lock()
        self._pid = os.getpid()
        ours = installed_versions()
        if missing := [package for package in PACKAGES[1:] if package not in ours]:
            raise FxsplitError(f"A device on {host} needs {' and '.join(missing)} here. Run {process.INSTALL}.")
        with contextlib.ExitStack() as cleanup:
            server, greeting = process.launch(host, cleanup)
            check_versions(host, ours, greeting.versions)
            tunnel, port = process.forward(host, greeting.port, cleanup)
            self._sessions = server, tunnel
            self._client = self._connect(port, greeting)
            self._cleanup = cleanup.pop_all()
        self._client.loop.add_callback(_mute_dask_on_this_thread)
        atexit.register(self.close)
        threading.Thread(target=self._watch, name=f"fxsplit watch {host}", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._loss is None and self._pid == os.getpid() and not any(each.has_ended for each in self._sessions)

    def start_actor(self, kind: type) -> Any:
        """An instance of ``kind`` on the host, which lasts as long as the result or this connection."""
        from distributed import Actor

        self.check()
        future = self._client.submit(kind, actor=True, pure=False)
        self._wait(future.result)
        # An actor binds to the current client, and with several hosts there are several.
        (worker,) = self._client.who_has([future])[future.key]
        with self._client.as_current():
            return Actor(kind, worker, future.key)

    def call(self, actor: Any, method: str, *args: Any) -> Any:
        """Start a call, and return what ``result`` takes. Calls overlap, and may arrive in any order."""
        self.check()
        return getattr(actor, method)(*args)

    def result(self, call: Any) -> Any:
        return self._wait(call.result)

    def check(self) -> None:
        if not self.is_alive:
            raise self._lost("ssh ended" if self._pid == os.getpid() else "a forked process cannot use it")

    def close(self) -> None:
        self._loss = self._loss or "it was closed"
        if self._pid == os.getpid():
            with self._closing, self._cleanup, contextlib.suppress(Exception):
                self._client.close(timeout=2)
            atexit.unregister(self.close)

    def _connect(self, port: int, greeting: Greeting) -> Any:
        import distributed

        security = distributed.Security(
            require_encryption=True,
            tls_ca_file=greeting.certificate,
            tls_client_cert=greeting.certificate,
            tls_client_key=greeting.key,
        )
        try:
            # Dask warns of any difference between the machines, even in Python's version.
            with warnings.catch_warnings(action="ignore"):
                return distributed.Client(
                    f"tls://127.0.0.1:{port}", security=security, set_as_default=False, direct_to_workers=False
                )
        except OSError as error:
            said = self._sessions[1].last_words()
            fix = " Its sshd must allow forwarding to 127.0.0.1: see AllowTcpForwarding and PermitOpen."
            raise FxsplitError(
                f"Logged in to {self.host}, but cannot reach fxsplit there.{fix if 'prohibited' in said else ''}"
                f"\n{said or error.__cause__ or error}"
            ) from None

    def _wait(self, result: Callable[[float], Any]) -> Any:
        while True:
            self.check()
            try:
                return result(_POLL_S)
            except TimeoutError:
                continue
            except Exception as error:
                # ssh usually knows more, a moment later.
                time.sleep(_POLL_S)
                raise self._lost(f"{type(error).__name__}: {error}") from None

    def _lost(self, symptom: str) -> FxsplitError:
        self._loss = self._loss or "\n".join(filter(None, [symptom, *(each.last_words() for each in self._sessions)]))
        return FxsplitError(
            f"Lost {self.host}: the link or the process there has died, and with it the weights and optimizer state "
            f"that it held. Build and compile the model again, and resume from a checkpoint.\n{self._loss}"
        )

    def _watch(self) -> None:
        """Close everything once either ssh session ends. Dask would otherwise keep trying to reconnect."""
        while self.is_alive:
            time.sleep(_POLL_S)
        self._lost("ssh ended")
        self.close()


def _mute_dask_on_this_thread() -> None:
    """When a link dies, its client would log tracebacks beside the one error that says what happened."""
    thread = threading.current_thread()
    logging.getLogger("distributed.client").addFilter(lambda _: threading.current_thread() is not thread)


def check_versions(host: SshHost, ours: dict[str, str], theirs: dict[str, str]) -> None:
    """Graphs name torch's ops and fxsplit's functions, and Dask's protocol changes between releases."""
    if missing := [package for package in PACKAGES if package not in theirs]:
        raise FxsplitError(f"{host} lacks {' and '.join(missing)}. On that host, run {process.INSTALL}.")
    for package, parts in (("fxsplit", 3), ("torch", 2), ("distributed", 3)):
        here, there = (each.get(package, theirs[package]).partition("+")[0] for each in (ours, theirs))
        if here.split(".")[:parts] != there.split(".")[:parts]:
            raise FxsplitError(
                f"The versions do not match: {host} has {package} {there}, and this machine has {here}. "
                f"Install {package} {here} there, and restart fxsplit serve if it is running."
            )
