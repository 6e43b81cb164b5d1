"""What ssh runs on the host. It greets the client with a server, and ends when the client does."""

from __future__ import annotations

import os
import sys
import threading
import time

from fxsplit.backends.ssh.greeting import PACKAGES, PREFIX, Greeting, installed_versions, running_server

_PULSE_S = 10


def main(role: str = "serve") -> None:
    """As a ``"tunnel"`` it only keeps its ssh session open."""
    threading.Thread(target=_exit_with_client, daemon=True).start()
    if role == "tunnel":
        print(f"\n{PREFIX}", flush=True)
        _pulse()
    threading.Thread(target=_pulse, daemon=True).start()
    if greeting := running_server():
        _greet(greeting)
        while greeting.is_running():
            time.sleep(1)
        print("fxsplit serve has stopped.", file=sys.stderr, flush=True)
    elif len(versions := installed_versions()) < len(PACKAGES):
        _greet(Greeting(versions))
    else:
        from fxsplit.backends.ssh.server import serve

        serve(_greet)
    os._exit(1)


def _greet(greeting: Greeting) -> None:
    print(f"\n{PREFIX}{greeting.dumps()}", flush=True)


def _pulse() -> None:
    """sshd notices a client that has vanished, such as a laptop that lost its network, only when it sends."""
    while True:
        time.sleep(_PULSE_S)
        os.write(sys.stdout.fileno(), b"\n")


def _exit_with_client() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    # An orderly exit would wait for threads that may be busy for minutes.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
