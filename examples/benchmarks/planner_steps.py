"""What each step of the planner contributes: how much worse the plan is without it. Needs no GPU.

Usage: python planner_steps.py [CASE ...]

Each case is a model on the meta device, costed for cards of the catalogue, so every run plans for the same problems.
The figure is the simulated step time or, for objective="memory", the fullest device's share.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torchvision
import transformers

import fxsplit
from fxsplit import solve
from fxsplit.solve import decide
from fxsplit.solve.candidates import Candidate
from fxsplit.solve.graph import Assignment
from fxsplit.solve.warm_start.search import Search
from fxsplit.solve.warm_start.sweep import Start

Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def text(config: Any, batch: int, length: int, kind: Any = transformers.AutoModelForCausalLM) -> Example:
    tokens = torch.zeros(batch, length, dtype=torch.long)
    return kind.from_config(config, dtype=torch.bfloat16), {"input_ids": tokens, "labels": tokens}


def bert() -> Example:
    return text(transformers.BertConfig(), 64, 512, transformers.AutoModelForMaskedLM)


def gpt2() -> Example:
    return text(transformers.GPT2Config(use_cache=False), 16, 1024)


def t5() -> Example:
    config = transformers.T5Config(use_cache=False, decoder_start_token_id=0)
    return text(config, 64, 512, transformers.AutoModelForSeq2SeqLM)


def llama() -> Example:
    size = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    return text(transformers.LlamaConfig(**size, use_cache=False), 16, 2048)


def vision(name: str, **options: Any) -> Callable[[], Example]:
    # In eval mode, batch norm keeps the samples apart.
    return lambda: (torchvision.models.get_model(name, **options).eval(), {"x": torch.empty(128, 3, 224, 224)})


class Case(NamedTuple):
    build: Callable[[], Example]
    devices: str
    options: dict[str, Any] = {}  # noqa: RUF012


FOUR = "t4,rtx3060,rtx2080ti,rtx3090"
EIGHT = "t4,rtx3060,rtx3070,l4,rtx2080ti,a10,rtx4070,rtxa4000"
inception = vision("inception_v3", init_weights=False, aux_logits=False)
CASES = {
    "bert, 2 cards": Case(bert, "rtx3060,rtx3090"),
    "gpt2, 4 cards": Case(gpt2, FOUR),
    "t5, 4 cards": Case(t5, FOUR, {"link": "10gbe"}),
    "llama, 8 cards": Case(llama, EIGHT),
    "inception, 2 cards": Case(inception, "t4,rtx3060", {"link": "1gbe"}),
    "inception, 4 cards": Case(inception, FOUR),
    "resnet, 4 cards": Case(vision("resnet50"), FOUR, {"link": "10gbe"}),
    "vgg, 4 cards": Case(vision("vgg16"), FOUR),
    "vgg, 8 cards": Case(vision("vgg16"), EIGHT, {"link": "25gbe"}),
    "t5, memory": Case(t5, FOUR, {"objective": "memory"}),
    "inception, memory": Case(inception, EIGHT, {"objective": "memory"}),
}


class _Stated(BaseException):
    """Carries the planner's arguments out of ``fxsplit.plan``."""


def problems_of(case: Case) -> tuple[Sequence[solve.Problem], solve.Goal]:
    def stop(*arguments: Any) -> None:
        raise _Stated(*arguments)

    with torch.device("meta"):
        model, inputs = case.build()
    try:
        with mock.patch.object(solve, "solve", stop):
            fxsplit.plan(model, devices=case.devices, example_kwargs=inputs, **case.options)
    except _Stated as stated:
        return stated.args
    raise AssertionError("fxsplit.plan did not call the planner")


def without_ilp() -> Any:
    return mock.patch.object(decide.Decider, "_solve", return_value=0.0)


def without_choice_of_devices() -> Any:
    """The integer programme still moves the cuts."""
    return mock.patch.multiple(decide.Decider, is_small=False, solve_stages=mock.DEFAULT)


def without_zoom() -> Any:
    return mock.patch.object(Search, "zoom", lambda _, assignment: assignment)


def without_sweep() -> Any:
    """The integer programme starts from equal shares of the work, on the devices in their given order."""

    def starts(search: Search, *_: Any, **__: Any) -> list[Start]:
        graph, devices = search.graph, len(search.graph.kinds)
        work = (graph.own / graph.own.sum(0).clip(1e-30)).mean((1, 2)).cumsum()
        stage_of = np.unique((work / work[-1] * devices).astype(int).clip(max=devices - 1), return_inverse=True)[1]
        places = list(range(stage_of[-1] + 1))
        if graph.ties:  # back to the first device, which has the shared weight
            stage_of[min(tie[-1] for tie in graph.ties if stage_of[tie[-1]]) :] = len(places)
            places = [*range(stage_of[stage_of < len(places)].max() + 1), 0]
            stage_of = stage_of.clip(max=len(places) - 1)
        start = Assignment(tuple(places), stage_of)
        return [Start(start, search.value(start))]

    return mock.patch.multiple(Search, starts=starts, zoom=lambda _, assignment: assignment)


LEFT_OUT = {"sweep": without_sweep, "zoom": without_zoom, "ILP": without_ilp, "its devices": without_choice_of_devices}


def figure(problems: Sequence[solve.Problem], goal: solve.Goal) -> float:
    try:
        solution = solve.solve(problems, goal)
    except fxsplit.DoesNotFitError:
        return math.inf
    candidate = Candidate.of(solution.problem, solution.stages)
    return candidate.time_s if goal.objective == "time" else candidate.peak_share


def report(name: str) -> None:
    problems, goal = problems_of(CASES[name])
    began_s = time.process_time()
    best = figure(problems, goal)
    print(f"{name:20} {len(problems[0].sites):5} {time.process_time() - began_s:6.1f}", end="")
    for leave_out in LEFT_OUT.values():
        with leave_out():
            print(f" {figure(problems, goal) / best - 1:+12.1%}", end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=f"any of: {'; '.join(CASES)}")
    print(f"{'':20} sites  CPU-s", *(f"{step:>12}" for step in LEFT_OUT))
    for case in parser.parse_args().cases:
        report(case)
