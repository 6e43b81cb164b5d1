"""What fxsplit is compared with: other ways to train a BERT classifier on several devices."""

import functools
import os
from collections.abc import Callable
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

Batch = dict[str, torch.Tensor]
Step = Callable[[], object]


class EvenStage(nn.Module):
    """One of ``count`` parts of BERT with equally many layers, as one would write it by hand."""

    def __init__(self, model: Any, index: int, count: int) -> None:
        super().__init__()
        layers = model.bert.encoder.layer
        self.before = model.bert.embeddings if index == 0 else nn.Identity()
        self.layers = layers[index * len(layers) // count : (index + 1) * len(layers) // count]
        self.after = nn.Sequential(model.bert.pooler, model.classifier) if index == count - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.before(x)
        for layer in self.layers:
            x = layer(x)
        return self.after(x)


def device_map(model: Any, batch: Batch, devices: list[str]) -> Step:
    """accelerate's hooks, with equally many layers on each device."""
    layers = len(model.bert.encoder.layer)
    places = {f"bert.encoder.layer.{index}": devices[index * len(devices) // layers] for index in range(layers)}
    places |= {"bert.embeddings": devices[0], "bert.pooler": devices[-1], "classifier": devices[-1]}
    accelerate.dispatch_model(model, places, main_device=devices[0])
    # Its hooks do not bring the labels to the model's own loss.
    return lambda: F.cross_entropy(model(batch["input_ids"]).logits, batch["labels"]).backward()


def gpipe(model: Any, batch: Batch, devices: list[str], microbatches: int = 8) -> Step:
    """Even cuts, and micro-batches issued one diagonal of the schedule at a time."""
    stages = [EvenStage(model, index, len(devices)).to(device) for index, device in enumerate(devices)]

    def step() -> None:
        parts = list(batch["input_ids"].chunk(microbatches))
        for clock in range(len(parts) + len(stages) - 1):
            tasks = [(clock - index, index) for index in range(len(stages)) if 0 <= clock - index < len(parts)]
            for part, index in tasks:
                parts[part] = parts[part].to(devices[index])
            for part, index in tasks:
                parts[part] = stages[index](parts[part])
        F.cross_entropy(torch.cat(parts), batch["labels"].to(devices[-1])).backward()

    return step


def pipelining(model: Any, batch: Batch, rank: int, store: str, counts: tuple[int, ...]) -> list[Step]:
    """One of two processes of torch.distributed.pipelining: its step for each count of micro-batches."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, (os.cpu_count() or 2) // 2))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    part = EvenStage(model, rank, 2)
    schedules = [
        ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), count, F.cross_entropy) for count in counts
    ]
    if rank == 0:
        return [functools.partial(schedule.step, batch["input_ids"]) for schedule in schedules]
    return [functools.partial(schedule.step, target=batch["labels"]) for schedule in schedules]
