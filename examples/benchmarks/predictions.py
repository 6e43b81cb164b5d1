"""What plans predict, against what an accelerator then does, on models of real size.

    python -m examples.benchmarks.predictions                      # on cuda:0
    python -m examples.benchmarks.predictions --card h100          # and what the catalogue says of that card
    python -m examples.benchmarks.predictions --with-cpu bert      # with too little room, so that the CPU takes a part

A step is forward and backward. Peak memory is taken over whole training steps, AdamW's update included.
"""

import argparse
import gc
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
import transformers
from torch import nn

import fxsplit

GIB = 1 << 30
STEPS = 5


@dataclass(frozen=True)
class Job:
    """``batch`` makes the model's keyword arguments on the default device."""

    build: Callable[[], nn.Module]
    batch: Callable[[], dict]
    training: bool = True
    autocast: bool = False


class Classifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, labels):
        return {"loss": nn.functional.cross_entropy(self.network(images), labels)}


class Recurrent(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 1000)
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(4))

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden, _ = layer(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


def bert(**size):
    return lambda: transformers.BertForMaskedLM(transformers.BertConfig(**size))


def llama(width, inner, layers):
    size = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**size, max_position_embeddings=8192, use_cache=False)
    return lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def text(*shape, keys=("input_ids", "labels")):
    return lambda: {key: torch.randint(1000, shape) for key in keys}


def images(count):
    return lambda: {"images": torch.randn(count, 3, 224, 224), "labels": torch.randint(1000, (count,))}


LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
JOBS = {
    "bert": Job(bert(), text(32, 128)),
    "bert_large_autocast": Job(bert(**LARGE), text(32, 512), autocast=True),
    "resnet50": Job(lambda: Classifier(torchvision.models.resnet50()), images(128)),
    "vit_autocast": Job(lambda: Classifier(torchvision.models.vit_b_16()), images(128), autocast=True),
    "lstm": Job(Recurrent, text(128, 256)),
    "llama_1b": Job(llama(2048, 8192, 16), text(4, 2048)),
    "llama_8b_prompt": Job(llama(4096, 14336, 32), text(1, 4096, keys=["input_ids"]), training=False),
}


def built(job, device):
    with torch.device(device):
        return job.build().train(job.training), job.batch()


def step_s(job, model, batch, device):
    torch.accelerator.synchronize(device)
    began = time.perf_counter()
    with torch.set_grad_enabled(job.training), torch.autocast(device.type, torch.bfloat16, enabled=job.autocast):
        output = model(**batch)
    if job.training:
        output["loss"].backward()
    torch.accelerator.synchronize(device)
    return time.perf_counter() - began


def measured(job, model, batch, device):
    """The first call's time, the median step's, and the allocator's counters over the later steps."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    times_s = []
    for index in range(1 + STEPS):
        if index == 1:
            torch.accelerator.reset_peak_memory_stats(device)
            torch.accelerator.reset_accumulated_memory_stats(device)
        times_s.append(step_s(job, model, batch, device))
        optimizer.step()
        optimizer.zero_grad()
    return times_s[0], statistics.median(times_s[1:]), torch.accelerator.memory_stats(device)


def describe(step_s, stats):
    allocated, reserved = (stats[f"{kind}_bytes.all.peak"] / GIB for kind in ("allocated", "reserved"))
    return f"{1e3 * step_s:.1f} ms, {allocated:.2f} GiB ({reserved:.2f} reserved, {stats['num_alloc_retries']} retries)"


def compare(report, device, step_s, stats):
    predicted_s, peak = report["step_time_s"], report["peak_bytes"].get(device, 0)
    time_ratio, memory_ratio = predicted_s / step_s, peak / stats["allocated_bytes.all.peak"]
    return f"{1e3 * predicted_s:.1f} ms ({time_ratio:.2f}x), {peak / GIB:.2f} GiB ({memory_ratio:.2f}x)"


def release():
    gc.collect()
    torch.accelerator.empty_cache()


def run(name, device, card, with_cpu):
    job = JOBS[name]
    _, plain_s, plain = measured(job, *built(job, device), device)
    print(f"{name}\n  unsplit    {describe(plain_s, plain)}", flush=True)
    release()
    if card:
        model, batch = built(job, "meta")
        with torch.set_grad_enabled(job.training), torch.autocast(device.type, torch.bfloat16, enabled=job.autocast):
            report = fxsplit.explain(fxsplit.plan(model, devices=card, example_kwargs=batch)).to_dict()
        print(f"  catalogue  {compare(report, report['devices'][0]['name'], plain_s, plain)}", flush=True)
    options = {"devices": [device]}
    if with_cpu:
        room = int(0.9 * plain["allocated_bytes.all.peak"])
        options = {"devices": [device, "cpu"], "max_memory": {device: room}, "recompute": False}
    model, batch = built(job, device)
    first_s, split_s, split = measured(job, fxsplit.compile(model, **options), batch, device)
    report = fxsplit.explain(model).to_dict()
    print(f"  fxsplit    {describe(split_s, split)}\n  predicted  {compare(report, str(device), split_s, split)}")
    stages = ", ".join(stage["device"] for stage in report["stages"])
    print(f"  {report['mode']} on {stages}; {report['microbatches']} micro-batches; first call {first_s:.1f} s")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--card", help="the device's name in the catalogue")
    parser.add_argument("--with-cpu", action="store_true", help="allow the device 90%% of what the job needs")
    options = parser.parse_args(arguments)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no job is called {min(unknown)}; there are {', '.join(JOBS)}")
    for name in options.jobs or JOBS:
        run(name, options.device, options.card, options.with_cpu)
        release()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
