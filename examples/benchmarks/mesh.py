"""A planned pipeline beside a hand-split ``torch.distributed.pipelining`` job, on two CPU ranks of one core each.

    torchrun --nproc-per-node=2 examples/benchmarks/mesh.py
    torchrun --nproc-per-node=2 examples/benchmarks/mesh.py --slow-rank 1

The hand split gives each rank half of the layers, and uses 1F1B with as many micro-batches. A slow rank is
held to MKL's SSE2 kernels, as an old processor would be. The two jobs take turns, step by step.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--slow-rank", type=int, choices=(0, 1))
parser.add_argument("--steps", type=int, default=15)
FLAGS = parser.parse_args()
if int(os.environ["RANK"]) == FLAGS.slow_rank:
    os.environ["MKL_CBWR"] = "COMPATIBLE"  # MKL reads it once, as it loads

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # noqa: E402

import fxsplit.distributed  # noqa: E402

LAYERS, WIDTH, BATCH, TOKENS, MICROBATCHES = 8, 256, 16, 64, 8


def by_hand(model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> tuple[nn.Module, Callable[[], object]]:
    rank = dist.get_rank()
    half = model[rank * LAYERS // 2 : (rank + 1) * LAYERS // 2]
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), MICROBATCHES, loss_fn=F.mse_loss)
    return half, lambda: schedule.step(x) if rank == 0 else schedule.step(target=y, return_outputs=False)


def planned(model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> tuple[nn.Module, Callable[[], object]]:
    part = fxsplit.distributed.compile(model, (x,), mesh={"pp": 2}, microbatches=MICROBATCHES)
    if dist.get_rank() == 0:
        print("The second stage begins at", fxsplit.explain(part).to_dict()["cuts"][0]["module"])
    return part, lambda: part.train_step(x, target=y, loss_fn=F.mse_loss)


def step_s(step: Callable[[], object], optimizer: torch.optim.Optimizer) -> float:
    dist.barrier()
    began = time.perf_counter()
    step()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
    return time.perf_counter() - began


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(LAYERS))
    model, (x, y) = nn.Sequential(*layers), torch.randn(2, BATCH, TOKENS, WIDTH)
    jobs = [build(copy.deepcopy(model), x, y) for build in (by_hand, planned)]
    steps = [(step, torch.optim.AdamW(part.parameters())) for part, step in jobs]
    rounds = [[step_s(*each) for each in steps] for _ in range(2 + FLAGS.steps)][2:]
    if dist.get_rank() == 0:
        hand_s, planned_s = map(statistics.median, zip(*rounds, strict=True))
        low, middle, high = statistics.quantiles((theirs / ours for theirs, ours in rounds), n=4)
        print(f"By hand {hand_s * 1e3:.0f} ms, planned {planned_s * 1e3:.0f} ms")
        print(f"Speed-up {middle:.2f}x (quartiles {low:.2f} to {high:.2f}, over {FLAGS.steps} steps)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
