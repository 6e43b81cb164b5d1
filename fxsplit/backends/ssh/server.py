"""The host's Dask scheduler and worker, in one process, behind one loopback port that needs mutual TLS."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime

import dask
import distributed
import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fxsplit.backends.ssh.greeting import Greeting, installed_versions

_LOOPBACK = "127.0.0.1"
_ROLES = ("scheduler", "worker", "client")
_CONFIG: dict[str, object] = {
    # A worker that is loading weights may be silent for minutes. It is ssh that tells when the host is gone.
    "distributed.scheduler.worker-ttl": None,
    "distributed.comm.timeouts.tcp": "1h",
    "distributed.comm.timeouts.connect": "1h",
    "distributed.admin.tick.limit": "1h",
    # Otherwise each call of an actor begins with a handshake between the scheduler and the worker.
    "distributed.scheduler.reuse-broadcast-comm": True,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


def serve(announce: Callable[[Greeting], None]) -> None:
    """Serve until the process is stopped. ``announce`` is called once clients can connect."""
    logging.getLogger("distributed").setLevel(logging.ERROR)
    with dask.config.set(_CONFIG):
        asyncio.run(_serve(announce))


async def _serve(announce: Callable[[Greeting], None]) -> None:
    security = _new_security()
    private = {"host": _LOOPBACK, "protocol": "tls", "security": security, "dashboard_address": f"{_LOOPBACK}:0"}
    scheduler = await distributed.Scheduler(port=0, dashboard=False, **private)
    worker = await distributed.Worker(scheduler.address, nthreads=1, memory_limit=0, dashboard=False, **private)
    for node in (scheduler, worker):
        # Dask opens a port for status pages even without a dashboard, and it asks for no key.
        node.http_server.stop()
    process = psutil.Process()
    announce(
        Greeting(
            versions=installed_versions(),
            port=scheduler.port,
            certificate=security.tls_ca_file,
            key=security.tls_client_key,
            pid=process.pid,
            started_s=process.create_time(),
        )
    )
    await worker.finished()


def _new_security() -> distributed.Security:
    """A key for this server alone, and a certificate that is valid whatever the two machines' clocks say.

    That of ``Security.temporary`` begins now, so a client whose clock is behind the host's would refuse it.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=fxsplit")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    )
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem).decode()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
    files = {f"tls_{role}_cert": certificate for role in _ROLES} | {f"tls_{role}_key": secret for role in _ROLES}
    return distributed.Security(require_encryption=True, tls_ca_file=certificate, **files)
