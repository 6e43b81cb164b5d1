"""Writing a file so that no reader ever sees half of it."""

from __future__ import annotations

import contextlib
import os
import stat
import uuid
from pathlib import Path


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
