"""Trains many architectures for one step on several devices, and compares each with the unsplit model.

    python -m examples.benchmarks.sweep --results sweep.json            # all of them; a second run resumes
    python -m examples.benchmarks.sweep "timm/*" torchvision/resnet     # some, by name or pattern
    python -m examples.benchmarks.sweep --devices cuda:0,cpu --autocast --jobs 8
    python -m examples.benchmarks.sweep --shard                         # all devices as one group

The devices are three simulated ones by default. fxsplit is made to use two micro-batches. With --peer, accelerate's
device_map gets the same models and devices.
"""

import argparse
import copy
import fnmatch
import functools
import importlib
import json
import multiprocessing
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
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

#: Of a tensor's norm. Values far smaller than the largest of their kind are mostly rounding, hence the floor.
TOLERANCE, FLOOR = 2e-3, 1e-5
#: Under autocast, two kinds of device may also differ by this many times what the unsplit model does, in float32 or
#: on the other kind.
ROUNDINGS = 4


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


def step(model, inputs, device, autocast=False):
    """Everything that one forward and backward pass gives, by kind and by name."""
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
    torch.manual_seed(0)
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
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


def distance(a, b):
    return (a.detach().cpu().double() - b.detach().cpu().double()).norm()


def difference(got, want, *others):
    """The first tensor that differs, or None. ``others`` are ``want`` with other rounding, and widen the tolerance."""
    for kind, tensors in want.items():
        if odd := tensors.keys() ^ got[kind].keys():
            return f"only one side has {kind} {min(odd)}"
        norms = {name: tensor.detach().cpu().double().norm() for name, tensor in tensors.items()}
        floor = FLOOR * max(norms.values(), default=0)
        for name, tensor in tensors.items():
            other = got[kind][name]
            if (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
                return f"{kind} {name} has another shape or dtype"
            alike = (each[kind].get(name, tensor) for each in others)
            rounding = max((distance(each, tensor) for each in alike if each.shape == tensor.shape), default=0)
            if not (error := distance(other, tensor)) <= TOLERANCE * norms[name] + floor + ROUNDINGS * rounding:
                return f"{kind} {name} is off by {error:.3g} of {norms[name]:.3g}"
    return None


def with_fxsplit(model, options):
    settings = {"shard": True} if options.shard else {"objective": "memory", "microbatches": 2}
    return fxsplit.compile(model, devices=options.devices, **settings)


def with_device_map(model, options):
    """An equal share of the weights on each device, with blocks kept whole as accelerate's guide says."""
    devices = options.devices
    lists = (module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList))
    blocks = {type(block).__name__ for each in lists for block in each} - {"Sequential", "ModuleList"}
    whole = list(getattr(model, "_no_split_modules", None) or blocks)
    sizes = accelerate.utils.compute_module_sizes(model)
    largest, _ = accelerate.utils.get_max_layer_size(list(model.named_children()), sizes, whole)
    limits = dict.fromkeys(range(len(devices)), sizes[""] // len(devices))
    limits |= {0: limits[0] + largest, len(devices) - 1: 4 * sizes[""]}
    placed = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=whole)
    device_map = {path: devices[index] for path, index in placed.items()}
    return accelerate.dispatch_model(model, device_map, main_device=devices[0], force_hooks=True)


def attempt(spread, model, inputs, wanted, options):
    try:
        model = spread(copy.deepcopy(model), options)
        differs = difference(step(model, inputs, options.devices[0], options.autocast), *wanted)
        report = spread is with_fxsplit and fxsplit.explain(model).to_dict()
    except Exception as error:
        return {"verdict": "crashes", "why": where(error)}
    result = {"verdict": "differs", "why": differs} if differs else {"verdict": "same"}
    result["devices"] = len({parameter.device for parameter in model.parameters()})
    if report:
        result |= {key: report[key] for key in ("mode", "microbatches", "sharded")}
        result["why"] = differs or " ".join(reason for reason in report["reasons"] if "eagerly" in reason)
    return result


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def where(error):
    places = traceback.extract_tb(error.__traceback__)[-3:]
    return f"{error!r:.200} at {', '.join(f'{Path(place.filename).name}:{place.lineno}' for place in places)}"


def unsplit_steps(model, inputs, options):
    """The oracle, on the first device. Under autocast, also the step on devices of another kind, and in float32."""
    home = options.devices[0]
    others = [device for device in options.devices if torch.device(device).type != torch.device(home).type]
    runs = [(home, True), *((each, True) for each in others), (home, False)] if options.autocast else [(home, False)]
    steps = [step(copy.deepcopy(model).to(device), inputs, device, autocast) for device, autocast in runs]
    if any(tensor.isnan().any() for tensor in tree_leaves(steps)):
        raise FloatingPointError("it gives NaN")
    return steps


def check(name, options):
    """What each tool makes of one architecture."""
    simdev = set_up(options.devices[0].startswith("sim"))
    model, inputs = prepare(name)
    try:
        wanted = unsplit_steps(model, inputs, options)
    except Exception as error:
        return {"fxsplit": {"verdict": "no oracle", "why": f"the unsplit model fails too: {where(error)}"}}
    results = {"fxsplit": attempt(with_fxsplit, model, inputs, wanted, options)}
    if results["fxsplit"]["verdict"] == "differs" and not options.autocast:
        # Batch norm over a few values magnifies rounding, which a wider dtype tells from a fault.
        wide = copy.deepcopy(model).double(), tree_map_only(torch.Tensor, widened, inputs)
        results["fxsplit"] = attempt(with_fxsplit, *wide, unsplit_steps(*wide, options), options) | {"dtype": "float64"}
    if simdev and (hazards := simdev.hazards()):
        results["fxsplit"] |= {"verdict": "hazard", "why": hazards[0]}
    if options.peer:
        results["device_map"] = attempt(with_device_map, model, inputs, wanted, options)
        if simdev:
            simdev.hazards()
    return results


@functools.cache
def set_up(simulated):
    """Prepare this process, and return the simulator if it is wanted."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    accelerate.logging.logging.getLogger("accelerate").setLevel("ERROR")
    # TF32 keeps ten bits of each factor, so that a GPU and the CPU would differ by more than the tolerance.
    torch.backends.cudnn.allow_tf32 = False
    return importlib.import_module("tests.simdev") if simulated else None


def summary(results, options):
    columns = ["models", "same", "graph", "sharded" if options.shard else "2 micro-batches", "spread"]
    columns += ["device_map same", "differs", "crashes"] if options.peer else []
    counts = {}
    for name, result in results.items():
        ours, theirs = result["fxsplit"], result.get("device_map", {}).get("verdict")
        facts = [True, ours["verdict"] == "same", ours.get("mode") == "graph"]
        facts += [bool(ours.get("sharded")) or ours.get("microbatches", 1) > 1, ours.get("devices", 1) > 1]
        facts += [theirs == verdict for verdict in ("same", "differs", "crashes")]
        counts.setdefault(name.partition("/")[0], Counter()).update(dict(zip(columns, map(int, facts), strict=False)))
    table = Table(",".join(options.devices), *columns, box=None)
    for library, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        table.add_row(library, *(str(count[column]) for column in columns))
    return table


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="architectures, or patterns of their names")
    parser.add_argument("--results", type=Path, help="a JSON file; what has passed in it is not run again")
    parser.add_argument("--devices", type=lambda text: text.split(","), default="sim:0,sim:1,sim:2")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16, for the first device's type")
    parser.add_argument("--shard", action="store_true", help="shards instead of micro-batches")
    parser.add_argument("--peer", action="store_true", help="also try accelerate's device_map")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the models")
    options = parser.parse_args(arguments)
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(ARCHITECTURES, pattern)]:
        parser.error(f"no architecture is called {unknown[0]}; there are {', '.join(ARCHITECTURES)}")
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    names = dict.fromkeys(name for pattern in options.names for name in fnmatch.filter(ARCHITECTURES, pattern))
    names = [name for name in names if name not in results or results[name]["fxsplit"]["verdict"] != "same"]
    began = time.perf_counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        checked = (pool.map if options.jobs > 1 else map)(functools.partial(check, options=options), names)
        for name, result in zip(names, checked, strict=True):
            results[name] = result
            verdicts = (f"{tool}: {' '.join(map(str, each.values()))}" for tool, each in results[name].items())
            print(f"{time.perf_counter() - began:4.0f} s  {name}  {' | '.join(verdicts)}", flush=True)
            if options.results:
                write_atomically(options.results, json.dumps(results, indent=1))
    rich.print(summary(results, options))
    return any(result["fxsplit"]["verdict"] not in ("same", "no oracle") for result in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
