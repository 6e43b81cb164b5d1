"""Turns whatever the user's code raises into one short message."""

from __future__ import annotations

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fxsplit.errors import FxsplitError

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]), "<")


@contextmanager
def failing_as(attempt: str, advice: str = "") -> Iterator[None]:
    """Report any exception as the failure of ``attempt``, with the user's innermost line."""
    try:
        yield
    except FxsplitError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" at {each.filename}:{each.lineno}" for each in frames if not each.filename.startswith(_NOT_THE_USERS)
        ]
        cause = str(error).strip().split("\n\n")[0]
        message = f"{attempt} failed{''.join(lines[-1:])}. {type(error).__name__}: {cause}\n{advice}"
        raise FxsplitError(message.strip()) from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the ``known`` names, or else the first few."""
    known = list(known)
    if close := difflib.get_close_matches(name, known):
        return f" Did you mean {' or '.join(close)}?"
    return f" Try {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}" if known else ""
