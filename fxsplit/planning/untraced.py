"""States the problem for a model that could not be traced, from the sizes of its weights alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from fxsplit import solve
from fxsplit.capture.tracing import named_tensors
from fxsplit.measure.formulation import Cluster, weights_memory
from fxsplit.options import Options
from fxsplit.passes.sites import Site, layers_of
from fxsplit.planning.goal import stages_starting_at
from fxsplit.planning.step import allowed_devices


def weights_by_layer(model: nn.Module, options: Options) -> dict[str, dict[str, torch.Tensor]]:
    """The layers that hold weights or that ``split_at`` names, in the order of their definition."""
    layers = layers_of(model, options.keep_together)
    weights: dict[str, dict[str, torch.Tensor]] = {path: {} for path, _ in model.named_modules()}
    for name, tensor in named_tensors(model):
        weights[layers[name]][name] = tensor
    return {path: held for path, held in weights.items() if held or path in (options.split_at or ())} or {"": {}}


def chain_of(
    layers: Mapping[str, Mapping[str, torch.Tensor]], cluster: Cluster, options: Options, training: bool
) -> solve.Problem:
    """Each layer is a site that follows the one before it, and takes no time."""

    def site(path: str) -> solve.SiteCosts:
        memory = weights_memory(layers[path].values(), options.optimizer, trained=training)
        allowed = allowed_devices(Site(path, ()), layers[path], options)
        cost = solve.Cost(0.0, memory=memory, recomputing=memory)
        return solve.SiteCosts(path, tuple(cost if at in allowed else None for at in range(len(options.devices))))

    chain = tuple(solve.Value(index - 1, (index,), 0, False, False) for index in range(1, len(layers)))
    return solve.Problem(
        tuple(map(site, layers)), chain, cluster.devices, cluster.links, schedule="flush" if training else "inference"
    )


def balancing(paths: Sequence[str], options: Options) -> solve.Goal:
    starts = [0, *map(paths.index, options.split_at or ())]
    return solve.Goal("memory", False, None if options.split_at is None else stages_starting_at(starts, len(paths)))
