"""Trains a conv net with batch norm on several devices, each of which takes a share of every batch.

    python examples/batch_norm.py --devices cuda:0,cuda:1
    python examples/batch_norm.py --devices cpu:0,cpu:1 --steps 40     # no GPU

Batch norm sees the whole batch, as it would on one device, and the training loop is the plain one. The pictures are
made up: stripes in one of four directions, under noise.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import fxsplit

DIRECTIONS = 4


def build_network(width):
    layers, channels = [], 3
    for size, stride in ((width, 1), (2 * width, 2), (4 * width, 2)):
        layers += [nn.Conv2d(channels, size, 3, stride, 1, bias=False), nn.BatchNorm2d(size), nn.ReLU()]
        channels = size
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, DIRECTIONS))


def stripes(count, side):
    labels = torch.randint(DIRECTIONS, (count,))
    angles = (labels * torch.pi / DIRECTIONS).view(-1, 1, 1, 1)
    y, x = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    waves = torch.sin(x * angles.cos() + y * angles.sin() + 2 * torch.pi * torch.rand_like(angles))
    return waves + torch.randn(count, 3, side, side), labels


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", help="such as cuda:0,cuda:1; by default, every GPU")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--side", type=int, default=32, help="of a picture, in pixels")
    parser.add_argument("--width", type=int, default=32, help="the first layer's channels")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    # By default, fxsplit shards only where that is faster, which it is not for a net this small or on CPU workers.
    model = fxsplit.compile(build_network(options.width), devices=options.devices, shard=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, options.steps + 1):
        pictures, labels = stripes(options.batch, options.side)
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"Step {step}: loss {loss.item():.3f}")
    print(fxsplit.explain(model))

    pictures, labels = stripes(options.batch, options.side)
    with torch.no_grad():
        accuracy = (model.eval()(pictures).argmax(1) == labels).float().mean().item()
    print(f"It tells the direction of {accuracy:.0%} of new pictures.")
    return model, accuracy


if __name__ == "__main__":
    main()
