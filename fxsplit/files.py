"""Writing a file so that no reader ever sees half of it, and the cache of timings and plans that is built on that."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

import cost_models

T = TypeVar("T")

#: The cache's limits, in all and for one key. The entries that were used longest ago go first.
MAX_CACHE_BYTES, MAX_CACHE_FILES, MAX_VARIANTS = 128 << 20, 512, 32
_ANY_DIGEST = "[0-9a-f]" * 12


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace the contents of ``path`` with ``text`` in UTF-8, or raise ``OSError`` and leave them as they were.

    As with ``open``, a file keeps its permissions, a symbolic link is followed, and a pipe or a device is written into.
    """
    named, data = Path(path).expanduser(), text.encode()
    try:
        before = named.stat()
    except FileNotFoundError:
        before = None
    # /dev/stdout may lead to a regular file, which the shell has open.
    if before and (not stat.S_ISREG(before.st_mode) or named.parent.as_posix() in ("/dev", "/dev/fd")):
        named.write_bytes(data)
        return
    if before:
        # Replacing a file needs only the right to write to its folder. Raise if the file itself is read-only.
        named.open("ab").close()
    target = named.resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        # The text is never readable by more users than it will be in the end.
        draft.touch(0o600 if before else 0o666, exist_ok=False)
        draft.write_bytes(data)
        if before:
            for owner in (before.st_uid, -1), (-1, before.st_gid):
                with contextlib.suppress(PermissionError, AttributeError):  # Windows has no chown.
                    os.chown(draft, *owner)
            draft.chmod(stat.S_IMODE(before.st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class DiskCache(Generic[T]):
    """Values in the user's cache folder, or in ``FXSPLIT_CACHE_DIR``. A key may have several variants.

    Each is a JSON file with a checksum, which processes can share. A damaged file is deleted, another version of
    fxsplit sees none of them, and a folder that cannot be read or written only costs time.
    """

    name: str
    to_json: Callable[[T], str]
    from_json: Callable[[str], T]

    def find(self, key: str, accept: Callable[[T], T | None]) -> T | None:
        """What ``accept`` makes of the latest of the key's variants that it does not refuse with None."""
        for path, _ in _latest_first(self._file_name(key, _ANY_DIGEST)):
            try:
                text = path.read_bytes().decode(errors="replace")
                content = text.partition('"value": ')[2][:-1]
                if text != _sealed(content):
                    raise ValueError("the checksum differs")
                value = self.from_json(content)
            except (OSError, ValueError):
                with contextlib.suppress(OSError):
                    path.unlink()
                continue
            if (found := accept(value)) is not None:
                with contextlib.suppress(OSError):
                    os.utime(path)
                return found
        return None

    def save(self, key: str, variant: object, value: T) -> None:
        # JSON has no infinite numbers, so a value that holds one is not kept.
        with contextlib.suppress(OSError, ValueError):
            _cache_folder().mkdir(parents=True, exist_ok=True)
            write_atomically(
                _cache_folder() / self._file_name(key, _digest(repr(variant))), _sealed(self.to_json(value))
            )
            for path, _ in _latest_first(self._file_name(key, _ANY_DIGEST))[MAX_VARIANTS:]:
                path.unlink(missing_ok=True)
            total_bytes = 0
            for count, (path, size_bytes) in enumerate(_latest_first(f"{_ANY_DIGEST}-{_ANY_DIGEST}.json"), 1):
                total_bytes += size_bytes
                if count > MAX_CACHE_FILES or total_bytes > MAX_CACHE_BYTES:
                    path.unlink(missing_ok=True)

    def _file_name(self, key: str, variant: str) -> str:
        return f"{_digest(f'{source_digest()} {self.name} {key}')}-{variant}.json"


@functools.cache
def source_digest() -> str:
    """Tells versions of fxsplit apart. Clones of different commits have the same version number."""
    folders = Path(cost_models.__file__).parent, Path(__file__).parent
    files = (file for folder in folders for file in sorted(folder.rglob("*.py"), key=Path.as_posix))
    return _digest("".join(file.read_text("utf-8") for file in files))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _sealed(content: str) -> str:
    return f'{{"checksum": "{_digest(content)}", "value": {content}}}'


def _cache_folder() -> Path:
    try:
        return Path(os.environ.get("FXSPLIT_CACHE_DIR") or platformdirs.user_cache_dir("fxsplit")).expanduser()
    except RuntimeError as error:  # A container's user may have no home.
        raise FileNotFoundError(str(error)) from error


def _latest_first(pattern: str) -> list[tuple[Path, int]]:
    """The cache's files that match, with their sizes. Another process may delete any of them at any time."""
    found = {}
    with contextlib.suppress(OSError):
        for path in _cache_folder().glob(pattern):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
    return [(path, found[path].st_size) for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)]
