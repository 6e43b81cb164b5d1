"""Trains many architectures for one step on three simulated devices, and compares each with the unsplit model.

    python -m examples.benchmarks.sweep --results sweep.json            # all of them; a second run resumes
    python -m examples.benchmarks.sweep "timm/*" torchvision/resnet     # some, by name or pattern

fxsplit is made to use two micro-batches. accelerate's device_map gets the same models and devices.
"""

import argparse
import copy
import fnmatch
import json
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import accelerate
import rich
import torch
import transformers
from rich.table import Table
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fxsplit
from examples.benchmarks.architectures import ARCHITECTURES
from fxsplit.files import write_atomically
from tests import simdev

DEVICES = ["sim:0", "sim:1", "sim:2"]
#: Of a tensor's norm. Values far smaller than the largest of their kind are mostly rounding, hence the floor.
TOLERANCE, FLOOR = 2e-3, 1e-5


def prepare(name):
    """The model, without dropout, whose draws may differ, or zero weights, which would hide what is before them."""
    build, make_inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = build().train()
    for module in model.modules():
        for attribute, value in vars(module).items():
            if isinstance(value, float) and (attribute == "p" or "drop" in attribute):
                setattr(module, attribute, 0.0)
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return model, make_inputs()


def step(model, inputs, device):
    """Everything that one forward and backward pass gives, by kind and by name."""
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
    torch.manual_seed(0)
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    results = [leaf.cpu() for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    loss = getattr(output, "loss", None)
    if loss is None:
        loss = sum((each.flatten() * torch.linspace(0.5, 1.5, each.numel())).square().mean() for each in results)
    loss.backward()
    return {
        "output": dict(enumerate(results)),
        "gradient": {name: each.grad for name, each in model.named_parameters() if each.grad is not None},
        "buffer": dict(model.named_buffers()),
    }


def difference(got, want):
    """The first tensor that differs, or None."""
    for kind, tensors in want.items():
        if odd := tensors.keys() ^ got[kind].keys():
            return f"only one side has {kind} {min(odd)}"
        norms = {name: tensor.detach().double().norm() for name, tensor in tensors.items()}
        floor = FLOOR * max(norms.values(), default=0)
        for name, tensor in tensors.items():
            other = got[kind][name].detach().cpu()
            if (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
                return f"{kind} {name} has another shape or dtype"
            if not (error := (other.double() - tensor.detach().double()).norm()) <= TOLERANCE * norms[name] + floor:
                return f"{kind} {name} is off by {error:.3g} of {norms[name]:.3g}"
    return None


def with_fxsplit(model):
    return fxsplit.compile(model, devices=DEVICES, objective="memory", microbatches=2)


def with_device_map(model):
    """A third of the weights on each device, with blocks kept whole as accelerate's guide says."""
    lists = (module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList))
    blocks = {type(block).__name__ for each in lists for block in each} - {"Sequential", "ModuleList"}
    whole = list(getattr(model, "_no_split_modules", None) or blocks)
    sizes = accelerate.utils.compute_module_sizes(model)
    largest, _ = accelerate.utils.get_max_layer_size(list(model.named_children()), sizes, whole)
    limits = {0: sizes[""] // 3 + largest, 1: sizes[""] // 3, 2: 4 * sizes[""]}
    placed = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    device_map = {path: DEVICES[index] for path, index in placed.items()}
    return accelerate.dispatch_model(model, device_map, main_device=DEVICES[0], force_hooks=True)


def attempt(spread, model, inputs, want):
    simdev.reset()
    try:
        model = spread(copy.deepcopy(model))
        differs = difference(step(model, inputs, DEVICES[0]), want)
        report = spread is with_fxsplit and fxsplit.explain(model).to_dict()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return {"verdict": "crashes", "why": f"{error!r:.200} at {Path(place.filename).name}:{place.lineno}"}
    result = {"verdict": "differs", "why": differs} if differs else {"verdict": "same"}
    result["devices"] = len({parameter.device for parameter in model.parameters()})
    if report:
        result |= {key: report[key] for key in ("mode", "microbatches")}
        result["why"] = differs or " ".join(reason for reason in report["reasons"] if "eagerly" in reason)
    return result


def check(name):
    model, inputs = prepare(name)
    want = step(copy.deepcopy(model), inputs, "cpu")
    tools = {"fxsplit": with_fxsplit, "device_map": with_device_map}
    return {tool: attempt(spread, model, inputs, want) for tool, spread in tools.items()}


def summary(results):
    columns = ["models", "same", "graph", "2 micro-batches", "device_map same", "differs", "crashes"]
    counts = {}
    for name, result in results.items():
        ours, theirs = result["fxsplit"], result["device_map"]["verdict"]
        facts = [True, ours["verdict"] == "same", ours.get("mode") == "graph", ours.get("microbatches", 1) > 1]
        facts += [theirs == verdict for verdict in ("same", "differs", "crashes")]
        counts.setdefault(name.partition("/")[0], Counter()).update(dict(zip(columns, map(int, facts), strict=True)))
    table = Table("simulated", *columns, box=None)
    for library, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        table.add_row(library, *(str(count[column]) for column in columns))
    return table


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="architectures, or patterns of their names")
    parser.add_argument("--results", type=Path, help="a JSON file; what has passed in it is not run again")
    options = parser.parse_args(arguments)
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(ARCHITECTURES, pattern)]:
        parser.error(f"no architecture is called {unknown[0]}; there are {', '.join(ARCHITECTURES)}")
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in dict.fromkeys(name for pattern in options.names for name in fnmatch.filter(ARCHITECTURES, pattern)):
        if name in results and results[name]["fxsplit"]["verdict"] == "same":
            continue
        start_s = time.process_time()
        results[name] = check(name)
        ours, theirs = (" ".join(map(str, each.values())) for each in results[name].values())
        print(f"{name} ({time.process_time() - start_s:.1f} CPU-s): {ours} | device_map: {theirs}", flush=True)
        if options.results:
            write_atomically(options.results, json.dumps(results, indent=1))
    rich.print(summary(results))
    return any(result["fxsplit"]["verdict"] != "same" for result in results.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    accelerate.logging.logging.getLogger("accelerate").setLevel("ERROR")
    raise SystemExit(main())
