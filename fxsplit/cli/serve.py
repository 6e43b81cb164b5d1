"""``fxsplit serve``."""

from __future__ import annotations

import os
import signal

import typer

from fxsplit.errors import FxsplitError


def serve() -> None:
    """Keep this machine's loaded weights between runs of a client.

    Run it on the host of an ssh:// device, as the user that clients log in as. They find it by themselves.
    What they load with weights= stays in memory until it stops, and no client sees another's training.
    """
    from fxsplit.backends.ssh import greeting, process

    if missing := [package for package in greeting.PACKAGES if package not in greeting.installed_versions()]:
        raise FxsplitError(f"fxsplit serve needs {' and '.join(missing)}. Run {process.INSTALL}.")
    if running := greeting.running_server():
        raise FxsplitError(f"fxsplit serve is already running here, as process {running.pid}.")

    # The worker imports torch, which the first client would otherwise wait for.
    from fxsplit.backends.ssh import server

    def announce(ready: greeting.Greeting) -> None:
        try:
            greeting.publish(ready)
        except OSError as error:
            raise FxsplitError(f"Cannot write {greeting.record_path()}: {error.strerror}.") from None
        for request in (signal.SIGINT, signal.SIGTERM):
            signal.signal(request, stop)
        typer.echo(f"Serving on 127.0.0.1:{ready.port}, to clients that log in as this user. Stop with Ctrl-C.")

    def stop(*_: object) -> None:
        greeting.record_path().unlink(missing_ok=True)
        # Dask's own shutdown would wait for every client's work to end.
        os._exit(0)

    server.serve(announce)
