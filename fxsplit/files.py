"""Writing a file so that no reader ever sees half of it."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace ``path`` with ``text`` in UTF-8, or raise ``OSError`` and leave it as it was."""
    target = Path(path).expanduser().resolve()
    # Not tempfile: its files are private to their owner, whatever the umask says.
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
