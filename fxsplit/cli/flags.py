"""The flags of ``fxsplit explain``. Typer reads them, and the command's help, from the class."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import typer

from fxsplit.errors import FxsplitError


def _flag(metavar: str | None, help: str, *names: str, default: Any = None, **limits: Any) -> Any:
    return typer.Option(default, *names, metavar=metavar, help=help, case_sensitive=False, dir_okay=False, **limits)


@dataclass(frozen=True)
class Flags:
    """Show whether a model fits, how fast it runs, where it is cut, and why.

    \b
    MODEL is one of:
      file.py:name         a model, or a function or class that builds one
      package.module:name  the same, from an installed module
      org/name, a folder   a transformers or diffusers model's config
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

    target: str = typer.Argument(metavar="MODEL", show_default=False)
    devices: list[str] | None = _flag(
        "LIST",
        'Real devices (cuda:0,cuda:1), which are measured, or cards ("2x T4,A100 80GB"), which are estimated. '
        "Default: all visible accelerators.",
        *("--devices", "-d"),
    )
    input: list[str] | None = _flag("SHAPE", "As 8x3x224x224 or tokens=8x128:int64. Repeat for more.", "--input", "-i")
    batch: int | None = _flag("N", "The batch size, in place of --input.", min=1)
    seq: int | None = _flag("N", "The number of tokens in a sample.", min=1)
    inference: bool = _flag(None, "Plan a forward pass, not a training step.", "--inference", default=False)
    generate: int | None = _flag("TOKENS", "Plan generating this many after a prompt of --seq.", min=1, max=1 << 24)
    lora: int | None = _flag("RANK", "Train only adapters, with checkpointing.", min=1, max=4096)
    quantize: Literal["4bit", "8bit"] | None = _flag(None, "Count the linear layers as quantized.")
    dtype: str | None = _flag("NAME", "Cast the model, as to bfloat16.")
    objective: Literal["time", "memory"] = _flag(None, "The shortest step, or the lowest peak.", default="time")
    max_memory: list[str] | None = _flag("[DEVICE=]SIZE", "A limit, as 10GiB or cuda:0=10GiB. Repeat for more.")
    microbatches: str = _flag("N", "How many parts to divide the batch into.", default="auto")
    split_at: list[str] | None = _flag("LIST", "Cut by hand, before these modules or indices.")
    pin: list[str] | None = _flag("MODULE=DEVICES", "Keep a module on these devices. Repeat for more.")
    keep_together: list[str] | None = _flag("LIST", "Modules, by name or class, that no cut may enter.")
    optimizer: str = _flag("NAME", "The torch.optim class to leave room for.", default="AdamW")
    recompute: Literal["auto", "on", "off"] = _flag(None, "Recompute activations to save memory.", default="auto")
    shard: Literal["auto", "on", "off"] = _flag(None, "Divide samples, rows or tokens among devices.", default="auto")
    offload: bool = _flag(
        None, "Let weights stay on the host, up to --max-memory cpu=SIZE.", "--offload", default=False
    )
    link: str | None = _flag("NAME", "Between cards: pcie (the default), nvlink, pcie3-x8, 10gbe, ...")
    catalogue: Path | None = _flag("FILE", "A TOML file of your own cards and links.")
    nodes: int | None = _flag("N", "Plan a torchrun job on N nodes, each with the cards in --devices.", min=1)
    network: str | None = _flag("NAME", "Between nodes: 100gbe (the default), infiniband, ...")
    mesh: str | None = _flag("SIZES", "The job's mesh, as pp=2,dp=4,tp=2, or auto for the fastest.")
    json: bool = _flag(None, "Print the report as JSON.", "--json", default=False)
    html: Path | None = _flag("FILE", "Also write the report as a page.")
    save: Path | None = _flag("FILE", "Save the plan, for fxsplit.compile(plan=FILE).")

    @property
    def job(self) -> dict[str, Any]:
        """The options that describe a job of many ranks. Empty for one process."""
        return {name: value for name in ("nodes", "network", "mesh") if (value := getattr(self, name))}

    def __post_init__(self) -> None:
        if self.input and (self.batch or self.seq):
            raise FxsplitError("Give either --input, or --batch and --seq, not both.")
        if self.job and self.save:
            raise FxsplitError("A job plans as it starts, so there is no plan to --save. Pass it the mesh instead.")
        by_device = any("=" in each for each in self.max_memory or ())
        is_planned_otherwise = self.objective != "time" or self.shard != "auto"
        if self.job and (self.generate or self.pin or self.offload or is_planned_otherwise or by_device):
            raise FxsplitError(
                "A job of many ranks takes no --generate, --pin, --objective, --shard or --offload, "
                "and one --max-memory."
            )
