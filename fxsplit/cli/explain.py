"""``fxsplit explain``: finds the plan, and writes the report."""

import functools
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import typer

from fxsplit.cli.flags import Flags
from fxsplit.errors import FxsplitError

_MAX_CONFIG_BYTES = 16 << 20


@functools.wraps(Flags, assigned=["__doc__"], updated=[])
def explain(target: str, **given: Any) -> None:
    flags = Flags(target.strip(), **given)
    for path in filter(None, (flags.html, flags.save)):
        if not path.expanduser().parent.is_dir():
            raise FxsplitError(f"Cannot write {path}: there is no folder {path.parent}.")
    if _is_saved_plan(flags.target):
        from fxsplit.plans import Plan
        from fxsplit.report import Report

        for name, value in given.items():
            if name not in ("json", "html", "save") and value and value != getattr(Flags, name).default:
                flag = name.replace("_", "-")
                raise FxsplitError(f"--{flag} cannot change a saved plan. Name the model instead, to plan again.")
        report = Report(plan := Plan.load(flags.target))
    else:
        from fxsplit.cli.answer import answer

        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr):
            plan, report = answer(flags)
    if flags.save:
        plan.save(flags.save)
    if flags.html:
        report.save_html(flags.html)
    typer.echo(json.dumps(report.to_dict(), indent=2) if flags.json else str(report))


def _is_saved_plan(target: str) -> bool:
    """A config may have any name. Unlike a plan, it is small and gives the model's type or class."""
    path = Path(target).expanduser()
    if path.name == "config.json" or path.suffix == ".py":
        return False
    with suppress(OSError), path.open("rb") as file:
        return not re.search(rb'"(model_type|_class_name)"', file.read(_MAX_CONFIG_BYTES))
    return path.suffix.lower() == ".json"
