"""Turns a captured program into the step that is to be placed: sites, their weights and their allowed devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.fx import Node

from cost_models.actions import ScheduleKind
from fxsplit import solve
from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.program import Program, bytes_of, origin
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.measure.formulation import Step
from fxsplit.measure.profile import DeviceProfile, able_to_run, token_costs
from fxsplit.options import Options
from fxsplit.passes.batching import find_batching, with_tokens
from fxsplit.passes.linearity import can_interleave
from fxsplit.passes.simplify import simplified
from fxsplit.passes.sites import Site, find_sites, layers_of
from fxsplit.planning.conditions import Conditions
from fxsplit.plans.paths import nearest
from fxsplit.weights.sharing import overlapping


def step_of(model: nn.Module, program: Program, options: Options, conditions: Conditions | None = None) -> Step:
    """The simplified program, with its sites, its weights and how its batch can be divided."""
    program = program if eager_reason(program, options) else simplified(program)
    sites, weights = _with_all_weights(model, program, find_sites(program, options.keep_together), options)
    whole = _outside_any_graph(program, options)
    batching = find_batching(program, whole)
    step = Step(
        program=program,
        batching=batching,
        sites=sites,
        weights=weights,
        allowed=[allowed_devices(site, held, options) for site, held in zip(sites, weights, strict=True)],
        optimizer=options.optimizer,
        # Which parts of an eager call get a graph depends on the cuts.
        in_python=set(program.ops) if whole else (),
    )
    if conditions is None:
        return step
    interleaves = conditions.interleaves and not eager_reason(program, options) and can_interleave(program, batching)
    schedule: ScheduleKind = "1f1b" if interleaves else "flush"
    return replace(step, schedule=schedule, cache_growth=conditions.cache_growth, copies=conditions.copies)


def with_token_batching(step: Step, options: Options) -> Step:
    """The step, with what is known about dividing its sequences."""
    whole = _outside_any_graph(step.program, options)
    return replace(step, batching=with_tokens(step.program, step.batching, whole))


def with_profiles(step: Step, profiles: Sequence[DeviceProfile], *, has_cuts: bool) -> Step:
    """The step, with what measuring has shown: the cost of its tokens, and which devices have its kernels."""
    # Cuts that are given stay. An op that its stage's device lacks then runs on another one.
    pairs = zip(step.sites, step.allowed, strict=True)
    allowed = step.allowed if has_cuts else [able_to_run(site.nodes, allowed, profiles) for site, allowed in pairs]
    return replace(step, allowed=allowed, tokens=token_costs(step.batching, profiles))


def eager_reason(program: Program, options: Options) -> str | None:
    """Why the program cannot run as a graph, if it cannot."""
    if options.mode == "eager":
        return 'mode="eager" was asked for'
    return next((f"the model {reason}" for reason in program.fallback_reasons if not reason.is_transient), None)


def is_pipelined(step: Step, stages: Sequence[solve.Stage]) -> bool:
    """Whether the step can use micro-batches. An eager call can only inside a submodule that spans devices."""
    divided = step.batching.tokens or step.batching
    sites = ((stage.device, step.sites[site]) for stage in stages for site in stage.sites)
    return not step.in_python or len({device for device, site in sites if any(map(divided.is_main, site.nodes))}) > 1


def allowed_devices(site: Site, weights: Mapping[str, torch.Tensor], options: Options) -> frozenset[int]:
    """The devices that ``pin`` allows both for the site and for each of its weights."""
    allowed = {device.name for device in options.devices}
    for path in (site.path, *weights):
        allowed &= {device.name for device in options.allowed(path)}
    if not allowed:
        raise FxsplitError(f"pin leaves no device for {site.path}, which cannot be cut. Pin all of it to one device.")
    return frozenset(index for index, device in enumerate(options.devices) if device.name in allowed)


def _outside_any_graph(program: Program, options: Options) -> set[Node]:
    """The ops that run eagerly. In such a model, only the largest submodule call that can be a graph is pipelined."""
    if not eager_reason(program, options):
        return set()
    eager = {call for reason in program.fallback_reasons for call in reason.calls}
    sizes: dict[Call, int] = {}
    for node in program.ops if options.mode != "eager" and not program.error else ():
        if call := next((call for call in origin(node).calls if call not in eager), None):
            sizes[call] = sizes.get(call, 0) + bytes_of(node)
    largest = max(sizes, key=sizes.__getitem__, default=None)
    return {node for node in program.ops if largest not in origin(node).calls}


def _with_all_weights(
    model: nn.Module, program: Program, sites: Sequence[Site], options: Options
) -> tuple[list[Site], list[dict[str, torch.Tensor]]]:
    """Give each weight to its first user. A layer that did not run gets a site after the one before it."""
    holder: dict[str, Site] = {}
    for site in reversed(sites):
        holder |= {
            str(each.target): site for node in site.nodes for each in node.all_input_nodes if each.op == "get_attr"
        }
    followers: dict[Site, dict[str, Site]] = {site: {} for site in sites}
    previous, layers = sites[0], layers_of(model, options.keep_together)
    by_path = {site.path: site for site in reversed(sites)}
    for name, _ in model.named_parameters():
        owner = layers[name] or name
        if name in holder:
            previous = holder[name]
        elif owner in by_path:
            holder[name] = by_path[owner]
        else:
            after = sites[-1] if program.error else previous
            holder[name] = by_path[owner] = followers[after][owner] = Site(owner, (), after.position)
    ordered = [each for site in sites for each in (site, *followers[site].values())]
    weights: dict[Site, dict[str, torch.Tensor]] = {site: {} for site in ordered}
    names = {tensor: name for name, tensor in named_tensors(model)}
    groups = overlapping(names)
    for tensor, name in names.items():
        # Tensors that overlap in memory live with the first of them.
        first = names[groups.get(tensor, [tensor])[0]]
        weights[holder.get(first) or by_path[nearest(first, by_path)]][name] = tensor
    return ordered, list(weights.values())
