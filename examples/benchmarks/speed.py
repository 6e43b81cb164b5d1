"""Training-step speed of fxsplit beside its peers, and the chart in the README.

    python examples/benchmarks/speed.py [SUITE ...] [--chart docs/speed.svg]

simulated   BERT on three rigs of simulated devices, beside accelerate's device_map and an even GPipe
models      other models on other simulated rigs
cpu         the real cores, beside the unsplit model and torch.distributed.pipelining
gpu         real GPUs, if there are several

Each suite runs in a process of its own, since a process has one kind of accelerator.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

SUITES = ("simulated", "models", "cpu", "gpu")
Row = dict[str, Any]


def run(suite: str) -> list[Row]:
    command = [sys.executable, str(Path(__file__).with_name("speed_suites.py")), suite]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def ratios(row: Row) -> list[float]:
    return sorted(row["base_s"] / seconds for seconds in row["steps_s"])


def print_table(rows: list[Row]) -> None:
    table = Table("case", "method", "ratio", "spread", "of", "predicted", "peak MiB", box=None)
    for row in rows:
        each = ratios(row)
        predicted = f"{row['predicted_s'] / statistics.median(row['steps_s']):.2f}" if row["predicted_s"] else ""
        spread, peak = f"{each[0]:.2f}-{each[-1]:.2f}", f"{row['peak_bytes'] / 2**20:.0f}"
        table.add_row(
            row["case"], row["method"], f"{statistics.median(each):.3f}", spread, row["base"], predicted, peak
        )
    Console(width=130).print(table)


def draw(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fxsplit"})
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = plt.subplots(len(cases), figsize=(7.5, 1.3 * len(cases)), layout="constrained", squeeze=False)
    for case, (panel,) in zip(cases, panels, strict=True):
        own = [row for row in reversed(rows) if row["case"] == case]
        medians = [statistics.median(ratios(row)) for row in own]
        colours = ["#0b6bcb" if row["method"] == "fxsplit" else "#a8b0ba" for row in own]
        panel.bar_label(panel.barh([row["method"] for row in own], medians, color=colours), fmt="%.2f", padding=3)
        panel.set_title(f"{case}: speed relative to {own[0]['base']}", loc="left", fontsize=10)
        panel.set(xlim=(0, 1.1 * max(1.0, *medians)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["simulated", "cpu", "gpu"], help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--chart", type=Path, help="draw the results in this SVG or PNG file")
    flags = parser.parse_args()
    rows = [row for suite in flags.suites for row in run(suite)]
    print_table(rows)
    if flags.chart:
        draw(rows, flags.chart)


if __name__ == "__main__":
    main()
