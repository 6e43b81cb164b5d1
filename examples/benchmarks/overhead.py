"""What fxsplit itself costs, each figure beside the plain model's in the same run.

python examples/benchmarks/overhead.py [first-call] [eager] [padding] [large]
"""

import copy
import gc
import os
import random
import resource
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import psutil
import torch
import transformers as T

import fxsplit
import fxsplit.frontend.split
import fxsplit.solve
from fxsplit.capture.inputs import Inputs
from fxsplit.frontend import dispatch
from fxsplit.residency.request import Request

WORKERS = ["cpu:0", "cpu:1"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def seconds(function: Callable[[], object]) -> float:
    return timeit.timeit(function, number=1)


def labelled(rows: int, length: int) -> dict[str, torch.Tensor]:
    mask = (torch.arange(length) < torch.randint(1, length + 1, (rows, 1))).long()
    return {
        "input_ids": torch.randint(100, (rows, length)),
        "attention_mask": mask,
        "labels": torch.randint(2, (rows,)),
    }


def tiny_bert(layers: int) -> Any:
    size = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return T.BertForSequenceClassification(T.BertConfig(**size, **NO_DROPOUT, num_hidden_layers=layers))


def first_call() -> None:
    """BERT-base with an empty cache: planning, and the guards of each later call."""
    model, batch = T.BertForSequenceClassification(T.BertConfig()), labelled(16, 128)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FXSPLIT_CACHE_DIR=folder):
        fxsplit.compile(model, devices=WORKERS)
        first, _, later = (seconds(lambda: model(**batch).loss.backward()) for _ in range(3))
    split = fxsplit.frontend.split.split_of(model)
    guards = statistics.median(
        seconds(
            lambda: split.with_ticket(partial(split.prepare, Request(model, split.forward, Inputs.of((), batch)), None))
        )
        for _ in range(50)
    )
    print(f"first call: {first - later:.1f} s more than a later one, of {later:.1f} s")
    print(f"guards: {guards * 1e3:.2f} ms, {guards / later:.3%} of that step")


def eager() -> None:
    """BERT-base's layers at a width where all the time is the host's. One worker, so that no thread is added."""
    torch.set_num_threads(1)
    plain, batch = tiny_bert(12), labelled(2, 8)
    models = {"plain": plain}
    for mode in ("eager", "auto"):
        options = {"split_at": ["bert.encoder.layer.6"], "microbatches": 1, "mode": mode}
        models[mode] = fxsplit.compile(copy.deepcopy(plain), devices=WORKERS, **options)
    timings: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(100):
        for name, model in models.items():
            timings[name].append(seconds(lambda model=model: model(**batch).loss.backward()))
    plain_s, eager_s, graph_s = (statistics.median(each) for each in timings.values())
    print(
        f"host time over the plain {plain_s * 1e3:.1f} ms: eager {eager_s / plain_s:.2f}, graph {graph_s / plain_s:.2f}"
    )


def padding() -> None:
    """1,000 steps of random length."""
    model = fxsplit.compile(tiny_bert(2), devices=WORKERS, objective="memory", microbatches=2)
    lengths, resident = random.Random(0), []
    with (
        mock.patch.object(dispatch, "capture", wraps=dispatch.capture) as recaptures,
        mock.patch.object(fxsplit.solve, "solve", wraps=fxsplit.solve.solve) as solves,
    ):
        for step in range(1, 1001):
            model(**labelled(8, lengths.randint(4, 128))).loss.backward()
            if step in (200, 1000):
                gc.collect()
                resident.append(psutil.Process().memory_info().rss / 2**20)
    print(f"padding: {1 + recaptures.call_count} captures, {solves.call_count} solve;", end=" ")
    print(f"{resident[0]:.0f} MiB resident after 200 steps and {resident[1]:.0f} MiB after 1,000")


def large() -> None:
    """Planning an 80-layer, 70B Llama on the meta device. Run it alone for a true peak of memory."""
    size = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = T.LlamaForCausalLM(T.LlamaConfig(**size, num_hidden_layers=80, vocab_size=128256)).bfloat16()
        tokens = torch.zeros(8, 1024, dtype=torch.long)
    began = time.perf_counter()
    plan = fxsplit.plan(model, devices="16x A100 80GB", example_kwargs={"input_ids": tokens, "labels": tokens})
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"70B Llama: planned in {time.perf_counter() - began:.1f} s and {peak_gib:.1f} GiB; {plan}")


if __name__ == "__main__":
    benchmarks = {"large": large, "first-call": first_call, "padding": padding, "eager": eager}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
