"""What a plan does and why, as text, HTML or plain data. Nothing here imports torch."""

from __future__ import annotations

import os
from dataclasses import asdict
from functools import cached_property
from typing import Any

from fxsplit.errors import FxsplitError
from fxsplit.files import write_atomically
from fxsplit.plans import LastCall, Plan
from fxsplit.report import wording
from fxsplit.report.page import as_html, as_page
from fxsplit.report.reasons import reasons
from fxsplit.report.summary import Summary, summarize
from fxsplit.report.text import details, plain, render

__all__ = ["Report"]


class Report:
    """A plan, explained. It prints as text in 80 columns and renders in a notebook."""

    def __init__(self, plan: Plan, last_call: LastCall | None = None) -> None:
        self._plan, self._last_call = plan, last_call

    def to_dict(self) -> dict[str, Any]:
        """Every figure of the report, ready for ``json.dumps``."""
        return asdict(self._summary) | {"reasons": list(self._reasons)}

    def __repr__(self) -> str:
        return f"{render([plain(wording.verdict(self._summary))])}\n\n{self._details()}"

    def _repr_html_(self) -> str:
        return as_html(self._plan.solution, self._plan.evaluation, self._summary, self._reasons)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no other file and runs no script."""
        try:
            write_atomically(path, as_page(self._summary, self._repr_html_()))
        except OSError as error:
            raise FxsplitError(f"Cannot save the report as {path}: {error.strerror}.") from None

    def _details(self) -> str:
        return render(details(self._summary, self._reasons))

    @cached_property
    def _summary(self) -> Summary:
        return summarize(self._plan, self._plan.evaluation, self._last_call)

    @cached_property
    def _reasons(self) -> tuple[str, ...]:
        return tuple(reasons(self._plan, self._plan.evaluation, self._last_call, self._summary))
