"""The measurements behind speed.py, printed as one JSON object per line."""

import functools
import gc
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
if sys.argv[1] in ("simulated", "models"):
    from tests import simdev

import speed_peers as peers
import torch
import transformers as T

import fxsplit

Job = tuple[Any, peers.Batch]
SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}


def bert(length: int = 64, **size: int) -> Job:
    config = T.BertConfig(**SMALL | size, vocab_size=1000, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    batch = {"input_ids": torch.randint(1000, (32, length)), "labels": torch.randint(2, (32,))}
    return T.BertForSequenceClassification(config), batch


def tied_decoder() -> Job:
    tokens = torch.randint(2000, (32, 64))
    config = T.GPT2Config(vocab_size=2000, n_embd=128, n_layer=8, n_head=4, bos_token_id=1, eos_token_id=2)
    return T.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def vision_transformer() -> Job:
    model = T.ViTForImageClassification(T.ViTConfig(**SMALL, image_size=64, patch_size=8))
    return model, {"pixel_values": torch.randn(32, 3, 64, 64), "labels": torch.randint(2, (32,))}


def checkpointed_lora() -> Job:
    import peft

    model, tokens = (
        T.LlamaForCausalLM(T.LlamaConfig(**SMALL | {"num_hidden_layers": 8}, vocab_size=1000)),
        torch.randint(1000, (32, 64)),
    )
    model.gradient_checkpointing_enable()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, lora).train(), {"input_ids": tokens, "labels": tokens}


def split(model: Any, batch: peers.Batch, devices: list[str]) -> peers.Step:
    fxsplit.compile(model, devices=devices)
    return lambda: model(**batch).loss.backward()


def unsplit(model: Any, batch: peers.Batch, devices: list[str]) -> peers.Step:
    model.to(next(iter(batch.values())).device)
    return lambda: model(**batch).loss.backward()


METHODS = {"accelerate device_map": peers.device_map, "GPipe, even cuts": peers.gpipe, "fxsplit": split}


def measure(
    method: Callable[..., peers.Step], build: Callable[[], Job], devices: list[str], steps: int = 3
) -> dict[str, Any]:
    gc.collect()
    torch.manual_seed(0)
    model, batch = build()
    step = method(model, {name: value.to(torch.device(devices[0])) for name, value in batch.items()}, devices)
    seconds = []
    # The first step plans, and the second may capture again if the first one set a flag in the model.
    for index in range(-2 if method is split else -1, steps):
        model.zero_grad()
        for device in devices if index == 0 else ():
            torch.accelerator.reset_peak_memory_stats(device)
        began = time.perf_counter()
        step()
        for device in devices:
            torch.accelerator.synchronize(device)
        seconds.append(time.perf_counter() - began)
    return {
        "steps_s": seconds[-steps:],
        "peak_bytes": max(map(torch.accelerator.max_memory_allocated, devices)),
        "predicted_s": fxsplit.explain(model).to_dict()["step_time_s"] if method is split else None,
    }


def report(case: str, method: str, base: str, base_s: float, measured: dict[str, Any]) -> None:
    print(json.dumps({"case": case, "method": method, "base": base, "base_s": base_s} | measured), flush=True)


def on_rig(name: str, build: Callable[[], Job], slowdowns: list[int], methods: dict[str, Any]) -> None:
    """The limit is the unsplit step's work shared in proportion to speed, with no bubble and no transfer."""
    torch.set_num_threads(1)
    simdev.reset()
    model, batch = build()
    before_s = simdev.usage(7).busy_s
    model.to("sim:7")(**{name: value.to("sim:7") for name, value in batch.items()}).loss.backward()
    limit_s = (simdev.usage(7).busy_s - before_s) / sum(1 / slowdown for slowdown in slowdowns)
    for index, slowdown in enumerate(slowdowns):
        simdev.set_device(index, slowdown=slowdown)
        for other in range(index):
            simdev.set_link(index, other, bytes_per_s=1e8, latency_s=2e-5)
    devices = [f"sim:{index}" for index in range(len(slowdowns))]
    for label, method in methods.items():
        report(f"{name} (simulated)", label, "the limit", limit_s, measure(method, build, devices, steps=2))


def simulated() -> None:
    on_rig("Two equal devices", bert, [12, 12], METHODS)
    on_rig("Two devices, speeds 3:1", bert, [8, 24], METHODS)
    on_rig("Four devices, speeds 4:2:2:1", bert, [12, 24, 24, 48], METHODS)


def models() -> None:
    on_rig("Tied GPT-2, speeds 2:1:1", tied_decoder, [16, 32, 32], {"fxsplit": split})
    on_rig("ViT, speeds 1:2", vision_transformer, [24, 12], {"fxsplit": split})
    on_rig("Checkpointed LoRA, speeds 3:2", checkpointed_lora, [16, 24], {"fxsplit": split})


# The speed of shared cores drifts, so the methods take turns, each in processes of its own for its own peak of memory.
PEER_COUNTS = (4, 8, 16)
TURNS = ("unsplit, all cores", *PEER_COUNTS, "fxsplit")
WARM_ROUNDS, ROUNDS = 2, 15


def take_turns(index: int, store: str, barrier: Any, results: Any) -> None:
    """Processes 0 and 1 are the peer's ranks, 2 is the unsplit model, and 3 is fxsplit."""
    torch.manual_seed(0)
    model, batch = bert(hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    steps: dict[str | int, peers.Step]
    if index < 2:
        steps = dict(zip(PEER_COUNTS, peers.pipelining(model, batch, index, store, PEER_COUNTS), strict=True))
    elif index == 2:
        steps = {TURNS[0]: unsplit(model, batch, ["cpu"])}
    else:
        steps = {TURNS[-1]: split(model, batch, ["cpu:0", "cpu:1"])}
    seconds: dict[str | int, list[float]] = {turn: [] for turn in steps}
    for turn in TURNS * (WARM_ROUNDS + ROUNDS):
        model.zero_grad()
        barrier.wait()
        began = time.perf_counter()
        if turn in steps:
            steps[turn]()
        barrier.wait()
        if turn in steps:
            seconds[turn].append(time.perf_counter() - began)
    results[index] = {
        "steps_s": min((each[WARM_ROUNDS:] for each in seconds.values()), key=statistics.median),
        "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "predicted_s": fxsplit.explain(model).to_dict()["step_time_s"] if index == 3 else None,
    }


def cpu() -> None:
    context = torch.multiprocessing.get_context("spawn")
    with context.Manager() as manager, tempfile.TemporaryDirectory() as folder:
        results = manager.dict()
        torch.multiprocessing.spawn(take_turns, (f"{folder}/store", context.Barrier(4), results), nprocs=4)
        peer, other_rank, plain, ours = (results[index] for index in range(4))
    peer["peak_bytes"] += other_rank["peak_bytes"]
    for label, measured in {TURNS[0]: plain, "torch.distributed.pipelining": peer, TURNS[-1]: ours}.items():
        report("Two CPU workers (real)", label, "unsplit", statistics.median(plain["steps_s"]), measured)


def gpu() -> None:
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if len(devices) < 2:
        print("gpu: skipped, as it needs two GPUs", file=sys.stderr)
        return
    build = functools.partial(bert, 128, hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    results = {label: measure(method, build, devices, 10) for label, method in {"unsplit": unsplit, **METHODS}.items()}
    for label, measured in results.items():
        report(
            f"{len(devices)} GPUs (real)", label, "unsplit", statistics.median(results["unsplit"]["steps_s"]), measured
        )


if __name__ == "__main__":
    {"simulated": simulated, "models": models, "cpu": cpu, "gpu": gpu}[sys.argv[1]]()
