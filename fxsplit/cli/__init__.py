"""The command line. Commands import torch only once they run, so that ``--help`` answers at once."""

from __future__ import annotations

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence

import typer

from fxsplit.cli import explain, serve
from fxsplit.errors import DoesNotFitError, FxsplitError

app = typer.Typer(
    help="Pipeline a PyTorch model over unequal devices.",
    epilog='\b\nExample:\n  fxsplit explain google-bert/bert-base-uncased --devices "2x Titan Xp"',
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(explain.explain)
app.command()(serve.serve)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 if it failed, and with 2 if its flags were wrong."""
    if argv is None and sys.argv[1:2] == ["explain"]:
        # The process is short-lived, and collecting its imports and graphs would take a fifth of its time.
        gc.disable()
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            app(argv, prog_name="fxsplit")
    except FxsplitError as error:
        typer.echo(error if isinstance(error, DoesNotFitError) else f"Error: {error}", err=True)
        sys.exit(1)
