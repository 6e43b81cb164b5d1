"""What a host tells a client over ssh: where its server listens, the key to it, and what it runs."""

from __future__ import annotations

import contextlib
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import platformdirs
import psutil
from pydantic import TypeAdapter, ValidationError

from fxsplit.files import source_digest, write_atomically

#: Marks the greeting among whatever else a login prints.
PREFIX = "fxsplit-greeting "
PACKAGES = ("fxsplit", "torch", "distributed", "cryptography")


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if "fxsplit" in versions:
        versions["fxsplit"] += f" (source {source_digest()})"
    return versions


@dataclass(frozen=True)
class Greeting:
    """A host that lacks a package gives only its ``versions``."""

    versions: dict[str, str]
    port: int = 0
    certificate: str = field(default="", repr=False)
    key: str = field(default="", repr=False)
    pid: int = 0
    started_s: float = 0.0

    def dumps(self) -> str:
        return TypeAdapter(Greeting).dump_json(self).decode()

    @classmethod
    def loads(cls, text: str | bytes) -> Greeting:
        return TypeAdapter(cls).validate_json(text)

    def is_running(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # Another process may have been given the same number since.
            return abs(process.create_time() - self.started_s) < 5 and process.status() != psutil.STATUS_ZOMBIE
        return False


def record_path() -> Path:
    # Machines of a cluster often share their home folders.
    return platformdirs.user_state_path("fxsplit") / f"server-{platform.node()}.json"


def publish(greeting: Greeting) -> None:
    """Leave the greeting where this user's later logins find it, and nobody else can read it."""
    path = record_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    write_atomically(path, greeting.dumps())


def running_server() -> Greeting | None:
    """The greeting of this user's ``fxsplit serve``, if it runs."""
    with contextlib.suppress(OSError, ValidationError):
        greeting = Greeting.loads(record_path().read_bytes())
        return greeting if greeting.is_running() else None
    return None
