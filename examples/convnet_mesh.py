"""A conv net with tensor parallelism on only its two linear layers, which fxsplit finds by itself.

torchrun --nproc-per-node=2 examples/convnet_mesh.py --mesh tp=2
torchrun --nproc-per-node=4 examples/convnet_mesh.py --mesh dp=2,tp=2
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxsplit
import fxsplit.distributed

BATCH = 32


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.fc1, self.dropout, self.fc2 = nn.Linear(9216, 128), nn.Dropout(0.5), nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2)
        x = self.dropout(self.fc1(x.flatten(1)).relu())
        return F.log_softmax(self.fc2(x), 1)


def batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise with one bright stripe, whose position is the label."""
    labels = torch.randint(10, (BATCH,), generator=generator)
    stripes = torch.arange(28) // 2 == labels[:, None] + 2
    return 0.3 * torch.randn(BATCH, 1, 28, 28, generator=generator) + stripes[:, None, :, None], labels


def train(mesh: str | None, steps: int) -> tuple[nn.Module, list[float]]:
    model = fxsplit.distributed.compile(Net(), (torch.empty(BATCH, 1, 28, 28),), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=True)
    # The ranks of one replica take the same batches, and each replica takes its own.
    data = torch.Generator().manual_seed(model.dp_rank)
    losses = []
    for _ in range(steps):
        images, labels = batch(data)
        losses.append(model.train_step(images, target=labels, loss_fn=F.nll_loss).item())
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", help="such as dp=2,tp=2; by default the planner chooses")
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args()

    model, losses = train(flags.mesh, flags.steps)
    images, labels = batch(torch.Generator().manual_seed(1000))
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    if dist.get_rank() == 0:
        print(fxsplit.explain(model))
        print(f"\nLoss {losses[0]:.2f} to {losses[-1]:.2f}; accuracy {accuracy:.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
