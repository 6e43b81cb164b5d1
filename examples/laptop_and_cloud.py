"""A few layers on a laptop and the bulk on a cloud machine, trained by an ordinary loop.

python examples/laptop_and_cloud.py ssh://ubuntu@my-instance/cuda:0 --checkpoint run.pt
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fxsplit

VOCABULARY, LENGTH, BATCH = 16, 16, 32


class Sorter(nn.Module):
    """Learns to sort a row of digits."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth))
        self.trunk = nn.Sequential(*layers)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.trunk(self.embed(digits) + self.positions))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", help="such as ssh://ubuntu@my-instance/cuda:0")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists, and written at the end")
    args = parser.parse_args(argv)

    model = Sorter(args.width, args.depth)
    fxsplit.compile(model, devices=["cpu", args.device], pin={"": "cpu", "trunk": args.device})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)

    for step in range(schedule.last_epoch, args.steps):
        digits = torch.randint(VOCABULARY, (BATCH, LENGTH))
        loss = F.cross_entropy(model(digits).flatten(0, 1), digits.sort().values.flatten())
        loss.backward()
        fxsplit.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == 0:
            print(fxsplit.explain(model))
        print(f"step {step}: loss {loss.item():.3f}")

    if args.checkpoint:
        torch.save({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)


if __name__ == "__main__":
    main()
