"""Turns whatever the user's code raises into one short message."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Iterator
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
