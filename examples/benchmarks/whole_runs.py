"""Whole programs on simulated cards, with all their waiting, beside accelerate's device_map.

    python examples/benchmarks/whole_runs.py [RUN ...]

Each runs in three processes: under device_map, under fxsplit with empty caches, and under fxsplit again. The clock
starts when the model is handed over. A *pause* is the longest wait for a token or a step, after the first answer or
step. The fine-tuning run needs trl and datasets.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import real_size

# isort: split
import torch
import transformers
from real_size_jobs import Job, llama_8b
from rich.console import Console
from rich.table import Table

import fxsplit
from tests import simdev
from tests.integrations.models import tokenizer

Tick = Callable[[], None]


class Timing(NamedTuple):
    total_s: float
    first_s: float
    pause_s: float


def chat(model: Any, device: str, tick: Tick) -> None:
    """Ten turns of a growing conversation, and then three padded batches."""
    turns = [(1, length, 128) for length in (30, 190, 400, 700, 900, 1100, 1600, 1800, 2300, 2500)]
    for turn, (rows, length, new) in enumerate([*turns, (8, 120, 32), (8, 75, 32), (3, 200, 32)]):
        model.eval().generate(
            torch.randint(3, 1000, (rows, length)).to(device),
            attention_mask=(torch.arange(length) >= torch.arange(rows)[:, None]).long().to(device),
            logits_processor=[lambda _, scores: tick() or scores] * (turn > 0),
            max_new_tokens=new,
            min_new_tokens=new,
            do_sample=False,
            pad_token_id=0,
        )
        tick()


def fine_tune(model: Any, device: str, tick: Tick) -> None:
    """Thirty steps of LoRA under TRL's defaults, on texts of many lengths, with evaluations in between."""
    import datasets
    import peft
    import trl

    class Clock(transformers.TrainerCallback):
        on_step_end = on_prediction_step = lambda *args, **kwargs: tick()

    draw = random.Random(0).lognormvariate
    texts = datasets.Dataset.from_list([{"text": " 5" * min(int(draw(5.3, 0.5)), 900)} for _ in range(240)])
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=30,
            eval_strategy="steps",
            eval_steps=12,
            save_strategy="no",
            report_to=[],
            bf16=False,
            optim="adamw_torch",
            dataloader_pin_memory=False,
            disable_tqdm=True,
        )
        data = {"train_dataset": texts, "eval_dataset": texts.select(range(24)), "processing_class": tokenizer()}
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16)
        trl.SFTTrainer(model, settings, peft_config=adapter, callbacks=[Clock()], **data).train()


RUNS = {
    "chat": (chat, {"cards": ["rtx4090"] * 2, "memory_bytes": 12 << 30}),
    "fine_tune": (fine_tune, {"cards": ["rtx3090"] * 2}),
}


def timed(name: str, is_peer: bool) -> Timing:
    torch.set_num_threads(1)
    program, rig = RUNS[name]
    devices = real_size.set_up_rig(job := Job(name, llama_8b, lambda *_: None, **rig))
    simdev.set_card(real_size.SPARE, job.cards[0], memory=1 << 40)
    model = real_size.with_device_map(job, devices, ("model.norm", "lm_head")) if is_peer else real_size.build(job)
    began_s, ticks_s = time.perf_counter(), []
    model = model if is_peer else fxsplit.compile(model, devices=devices)
    program(model, devices[0], lambda: ticks_s.append(time.perf_counter() - began_s))
    if hazards := simdev.hazards():
        raise RuntimeError(f"On real cards, this could have gone wrong: {hazards}")
    return Timing(time.perf_counter() - began_s, ticks_s[0], max(b - a for a, b in pairwise(ticks_s)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}; by default, all")
    names = parser.parse_args().runs or list(RUNS)
    if unknown := [name for name in names if name not in RUNS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(RUNS)}")
    table = Table("run", "method", "total s", "of device_map's", "first s", "pause s", title="Simulated", box=None)
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(FXSPLIT_CACHE_DIR=cache, ACCELERATE_TORCH_DEVICE="sim:0")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                timings = [pool.submit(timed, name, is_peer).result() for is_peer in (True, False, False)]
        for method, each in zip(("device_map", "fxsplit, cold", "fxsplit, warm"), timings, strict=True):
            figures = f"{each.total_s:.0f}", f"{each.total_s / timings[0].total_s:.2f}"
            table.add_row(name, method, *figures, f"{each.first_s:.1f}", f"{each.pause_s:.1f}")
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
