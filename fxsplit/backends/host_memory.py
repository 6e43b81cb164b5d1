"""How much of the machine's memory this process may use. psutil knows nothing of a container's limit."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For cgroups v2 and v1: the controller, its files for the limit and the usage, and the prefix of its statistics.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for _, _, limit in _limits())])


def free_bytes() -> int:
    """What could still be allocated, counting cached files, which the kernel would drop."""
    free = psutil.virtual_memory().available
    for controller, folder, limit in _limits():
        _, usage, prefix = _VERSIONS[controller]
        with contextlib.suppress(OSError):
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            limit -= int((folder / usage).read_text()) - cached
        free = min(free, max(limit, 0))
    return free


@functools.cache
def _limits() -> list[tuple[str, Path, int]]:
    """The controller, folder and limit of each cgroup around this process that has less than the whole machine."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        # In a container, the process's own group is often mounted as the root.
        for group in (Path(path), *Path(path).parents) if controller in _VERSIONS else ():
            folder = _CGROUPS / controller / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                found.append((controller, folder, int((folder / _VERSIONS[controller][0]).read_text())))
    return [each for each in found if each[2] < psutil.virtual_memory().total]
