"""Inductor on two CPU workers, beside the unsplit model on the same cores. It needs a C++ compiler.

python examples/benchmarks/torch_compile.py
"""

import copy
import statistics
import timeit
from typing import Any

import torch
import transformers as T

import fxsplit

WORKERS = ["cpu:0", "cpu:1"]
ROUNDS = 9


def main() -> None:
    torch.manual_seed(0)
    size = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 8}
    model = T.LlamaForCausalLM(T.LlamaConfig(**size, vocab_size=1000, use_cache=False))
    tokens = torch.randint(1000, (32, 64))

    def split() -> Any:
        return fxsplit.compile(copy.deepcopy(model), devices=WORKERS, objective="memory", microbatches=8)

    def step_s(method: Any) -> float:
        method.zero_grad()
        return timeit.timeit(lambda: method(input_ids=tokens, labels=tokens).loss.backward(), number=1)

    methods = {
        "unsplit": model,
        "unsplit, compiled": torch.compile(copy.deepcopy(model)),
        "fxsplit": split(),
        "fxsplit, compiled": torch.compile(split()),
    }
    first_s = {name: step_s(method) for name, method in methods.items()}
    rounds = [{name: step_s(method) for name, method in methods.items()} for _ in range(ROUNDS)]
    for name, method in methods.items():
        speeds = [each["unsplit"] / each[name] for each in rounds]
        pairs = zip(method.parameters(), model.parameters(), strict=True)
        error = max(float((ours.grad - theirs.grad).norm() / theirs.grad.norm()) for ours, theirs in pairs)
        print(
            f"{name}: {statistics.median(speeds):.2f} times unsplit ({min(speeds):.2f} to {max(speeds):.2f}); "
            f"first step {first_s[name]:.0f} s; gradients within {error:.0e}"
        )


if __name__ == "__main__":
    main()
