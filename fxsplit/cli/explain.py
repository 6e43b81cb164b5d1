"""``fxsplit explain``: its flags and its output."""

import json
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import fxsplit
from fxsplit.errors import FxsplitError

_ABOUT_OUTPUT = ("target", "as_json", "html", "save")
_MAX_CONFIG_BYTES = 16 << 20


def explain(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="MODEL", show_default=False)],
    devices: Annotated[
        list[str] | None,
        Option(
            "--devices",
            "-d",
            metavar="LIST",
            help='Real devices (cuda:0,cuda:1), which are measured, or cards ("2x T4,A100 80GB"), which are '
            "estimated. Default: all visible accelerators.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input", "-i", metavar="SHAPE", help="An input, as 8x3x224x224 or tokens=8x128:int64. Repeat for more."
        ),
    ] = None,
    batch: Annotated[int | None, Option(metavar="N", min=1, help="The batch size, in place of --input.")] = None,
    seq: Annotated[int | None, Option(metavar="N", min=1, help="The number of tokens in a sample.")] = None,
    inference: Annotated[bool, Option("--inference", help="Plan a forward pass, not a training step.")] = False,
    generate: Annotated[
        int | None,
        Option(metavar="TOKENS", min=1, max=1 << 24, help="Plan generating this many after a prompt of --seq."),
    ] = None,
    lora: Annotated[
        int | None, Option(metavar="RANK", min=1, max=4096, help="Train only adapters, with checkpointing.")
    ] = None,
    quantize: Annotated[
        Literal["4bit", "8bit"] | None, Option(case_sensitive=False, help="Count the linear layers as quantized.")
    ] = None,
    dtype: Annotated[str | None, Option(metavar="NAME", help="Cast the model, as to bfloat16.")] = None,
    objective: Annotated[
        Literal["time", "memory"], Option(case_sensitive=False, help="The shortest step, or the lowest peak.")
    ] = "time",
    max_memory: Annotated[
        list[str] | None, Option(metavar="[DEVICE=]SIZE", help="A limit, as 10GiB or cuda:0=10GiB. Repeat for more.")
    ] = None,
    microbatches: Annotated[str, Option(metavar="N", help="How many parts to divide the batch into.")] = "auto",
    split_at: Annotated[
        list[str] | None, Option(metavar="LIST", help="Cut by hand, before these modules or indices.")
    ] = None,
    pin: Annotated[
        list[str] | None, Option(metavar="MODULE=DEVICES", help="Keep a module on these devices. Repeat for more.")
    ] = None,
    keep_together: Annotated[
        list[str] | None, Option(metavar="LIST", help="Modules, by name or class, that no cut may enter.")
    ] = None,
    optimizer: Annotated[str, Option(metavar="NAME", help="The torch.optim class to leave room for.")] = "AdamW",
    recompute: Annotated[
        Literal["auto", "on", "off"], Option(case_sensitive=False, help="Recompute activations to save memory.")
    ] = "auto",
    offload: Annotated[
        bool, Option("--offload", help="Let weights stay on the host. Limit its share with --max-memory cpu=SIZE.")
    ] = False,
    link: Annotated[
        str | None, Option(metavar="NAME", help="Between cards: pcie (the default), nvlink, pcie3-x8, 10gbe, ...")
    ] = None,
    catalogue: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of your own cards and links.")] = None,
    nodes: Annotated[
        int | None, Option(metavar="N", min=1, help="Plan a torchrun job on N nodes, each with the cards in --devices.")
    ] = None,
    network: Annotated[
        str | None, Option(metavar="NAME", help="Between nodes: 100gbe (the default), infiniband, ...")
    ] = None,
    mesh: Annotated[
        str | None, Option(metavar="SIZES", help="The job's mesh, as pp=2,dp=4,tp=2, or auto for the fastest.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Also write the report as a page.")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Save the plan, for fxsplit.compile(plan=FILE).")
    ] = None,
) -> None:
    """Show whether a model fits, how fast it runs, where it is cut, and why.

    \b
    MODEL is one of:
      file.py:name         a model, or a function or class that builds one
      package.module:name  the same, from an installed module
      org/name, a folder   a Hugging Face model; only its config is read
      plan.json            a saved plan

    \b
    Examples:
      fxsplit explain net.py:build --input 64x3x224x224 -d rtx4090,rtx3090
      fxsplit explain google-bert/bert-base-uncased --batch 32 --seq 128 \\
          --devices "2x Titan Xp" --html report.html --save plan.json
      fxsplit explain ./llama --batch 1 --lora 16 --quantize 4bit -d 3090,4090
      fxsplit explain ./llama --seq 2000 --generate 500 -d "4x A100 80GB" --link nvlink
      fxsplit explain ./llama --batch 32 -d "8x H100" --link nvlink --nodes 16
      fxsplit explain plan.json --json
    """
    from fxsplit.plans import Plan
    from fxsplit.report import Report

    for path in filter(None, (html, save)):
        if not path.expanduser().parent.is_dir():
            raise FxsplitError(f"Cannot write {path}: there is no folder {path.parent}.")
    if _is_saved_plan(target := target.strip()):
        _refuse_planning_flags(context)
        plan: Any = Plan.load(target)
        report = Report(plan)
    else:
        from fxsplit.cli.answer import plan_for
        from fxsplit.cli.flags import Flags

        flags = Flags(**{name: value for name, value in context.params.items() if name not in _ABOUT_OUTPUT})
        if save and flags.is_for_a_job:
            raise FxsplitError("A job plans as it starts, so there is no plan to --save. Pass it the mesh instead.")
        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr):
            plan = plan_for(target, flags)
        report = fxsplit.explain(plan)
    if save:
        plan.save(save)
    if html:
        report.save_html(html)
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else str(report))


def _is_saved_plan(target: str) -> bool:
    """A config may have any name. Unlike a plan, it is small and gives the model's type."""
    path = Path(target).expanduser()
    if path.name == "config.json" or path.suffix == ".py":
        return False
    with suppress(OSError), path.open("rb") as file:
        return b'"model_type"' not in file.read(_MAX_CONFIG_BYTES)
    return path.suffix.lower() == ".json"


def _refuse_planning_flags(context: typer.Context) -> None:
    for flag in context.command.params:
        value = context.params.get(flag.name or "")
        if flag.name not in _ABOUT_OUTPUT and value and value != flag.default:
            raise FxsplitError(f"{flag.opts[0]} cannot change a saved plan. Name the model instead, to plan again.")
