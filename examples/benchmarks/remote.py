"""A training step over a slow link, beside the plan's prediction and the same step without micro-batches.

    python -m examples.benchmarks.remote

The host is an sshd on this machine, behind a relay that simulates the link. Each end computes on one core.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import nn

import fxsplit
from tests.backends.ssh.loopback import Relay, sshd

WIDTH, LENGTH, BATCH = 256, 128, 32


def layers(count):
    return [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(count)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.near = nn.Sequential(nn.Embedding(1000, WIDTH), *layers(2))
        self.far = nn.Sequential(*layers(2), nn.Flatten(), nn.Linear(LENGTH * WIDTH, 10))

    def forward(self, tokens):
        return self.far(self.near(tokens))


def time_steps(model, tokens, labels, steps):
    """Median seconds for forward and backward, which is what a plan predicts, and for AdamW's update."""
    optimizer, passes, updates = torch.optim.AdamW(model.parameters(), lr=1e-5), [], []
    for _ in range(steps + 1):
        began = time.perf_counter()
        F.cross_entropy(model(tokens), labels).backward()
        between = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        passes.append(between - began)
        updates.append(time.perf_counter() - between)
    return statistics.median(passes[1:]), statistics.median(updates[1:])


def compare(host, steps):
    reference, tokens, labels = Classifier(), torch.randint(1000, (BATCH, LENGTH)), torch.randint(10, (BATCH,))
    table = Table("", "micro-batches", "predicted", "step", "step / predicted", "AdamW", "with AdamW / predicted")
    for microbatches in (1, "auto", 8):
        model = fxsplit.compile(
            copy.deepcopy(reference),
            devices=["cpu", host],
            pin={"near": "cpu", "far": host},
            microbatches=microbatches,
            example_args=tokens,
        )
        step_s, update_s = time_steps(model, tokens, labels, steps)
        report = fxsplit.explain(model).to_dict()
        predicted_s = report["step_time_s"]
        table.add_row(
            "two machines",
            f"{report['microbatches']}{' (auto)' if microbatches == 'auto' else ''}",
            f"{predicted_s:.2f} s",
            f"{step_s:.2f} s",
            f"{step_s / predicted_s:.2f}",
            f"{update_s:.2f} s",
            f"{(step_s + update_s) / predicted_s:.2f}",
        )
    step_s, update_s = time_steps(reference, tokens, labels, steps)
    table.add_row("unsplit", "", "", f"{step_s:.2f} s", "", f"{update_s:.2f} s", "")
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--round-trip-ms", type=float, default=40)
    parser.add_argument("--mbit-per-s", type=float, default=100)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        sshd(Path(folder)) as port,
        Relay(port, args.round_trip_ms / 1e3, args.mbit_per_s * 1e6 / 8) as relay,
    ):
        os.environ["FXSPLIT_SSH_COMMAND"] = f"ssh -F {folder}/config"
        table = compare(f"ssh://127.0.0.1:{relay.port}/cpu?python={sys.executable}", args.steps)
    table.title = f"Simulated link: {args.round_trip_ms:g} ms round trip, {args.mbit_per_s:g} Mbit/s"
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
