"""Training-step speed of fxsplit beside its peers, on small models.

    python examples/benchmarks/speed.py [SUITE ...]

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["simulated", "cpu", "gpu"], help=f"any of {', '.join(SUITES)}")
    flags = parser.parse_args()
    print_table([row for suite in flags.suites for row in run(suite)])


if __name__ == "__main__":
    main()
