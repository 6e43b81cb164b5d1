"""Plans kept on disk, so that a program's second start neither measures nor solves.

A plan's key holds all that planning reads exactly: the graph with its shapes, the model's tensors, the options, and the
kinds of device. Free memory and the links' speeds are never quite the same twice, so a plan that is found is checked
against them.
"""

from __future__ import annotations

import dataclasses
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cost_models.link import Link
from fxsplit.backends.local import HOST
from fxsplit.capture.program import Program, alias_of, infos, origin, writes
from fxsplit.capture.tracing import named_tensors
from fxsplit.files import DiskCache
from fxsplit.integrations import stored_bytes
from fxsplit.measure.formulation import Cluster
from fxsplit.measure.links import probe_host_links
from fxsplit.options import Options
from fxsplit.planning.conditions import Conditions
from fxsplit.plans import Plan, parse_plan
from fxsplit.solve import Problem
from fxsplit.weights.sharing import overlapping

_PLANS = DiskCache(f"plans {torch.__version__}", Plan.as_text, parse_plan)

#: Free memory counts as the same within this factor, and the time of a copy within that one.
_SAME_MEMORY, _SAME_LINK = 1.05, 1.5
#: A change in the time of a copy does not count if it is below this share of a step.
_NEGLIGIBLE = 0.002


def key_of(model: nn.Module, program: Program, options: Options, *others: object) -> str:
    """Equal in any process for calls that get the same plan. ``others`` are planning's other arguments."""
    names: dict[Any, str] = {each: name for name, each in (*model.named_modules(), *named_tensors(model))}
    options = options if options.devices[0].card else replace(options, catalogue=None)
    lines = [*_model_lines(model, names), *_program_lines(program), _described((options, others), names)]
    return re.sub(r" at 0x[0-9a-fA-F]+", "", "\n".join(lines))


def cached_plan(key: str, cluster: Cluster, options: Options, conditions: Conditions) -> Plan | None:
    """An earlier plan that fits in today's memory, and that neither more memory nor other links would improve."""

    def for_today(plan: Plan) -> Plan | None:
        before = plan.solution.problem
        # It keeps the links that it was made for, so that its schedule stays the same.
        host = before.host and replace(before.host, capacity_bytes=conditions.host_capacity())
        problem = replace(before, devices=cluster.devices, host=host)
        plan = replace(plan, solution=replace(plan.solution, problem=problem))
        balances = options.objective == "memory" or conditions.leanest
        suits = plan.evaluation.fits and _suits_memory(plan, before, balances) and _suits_links(plan, cluster, options)
        return plan if suits else None

    return _PLANS.find(key, for_today)


def remember_plan(key: str, plan: Plan) -> None:
    problem = plan.solution.problem
    _PLANS.save(key, (problem.devices, problem.links), plan)


def _suits_memory(plan: Plan, before: Problem, balances: bool) -> bool:
    """More memory cannot improve a plan that had plenty. One that ``balances`` memory needs the same proportions."""
    now = plan.solution.problem
    pairs = [(old.capacity_bytes, new.capacity_bytes) for old, new in zip(before.devices, now.devices, strict=True)]
    ratios = [(new + 1) / (old + 1) for old, new in pairs]
    if balances and max(ratios) > _SAME_MEMORY * min(ratios):
        return False
    if before.host and now.host:
        pairs.append((before.host.capacity_bytes, now.host.capacity_bytes))
    plenty_bytes = 2 * (sum(each.peak_bytes for each in plan.evaluation.memory) + plan.evaluation.loading.host_bytes)
    recomputes = any(stage.recompute for stage in plan.solution.stages)
    return all(new <= _SAME_MEMORY * old or (old >= plenty_bytes and not recomputes) for old, new in pairs)


def _suits_links(plan: Plan, cluster: Cluster, options: Options) -> bool:
    """Whether a typical copy between devices, and a typical load from the host, take about as long as they did."""
    before = plan.solution.problem

    def is_same(old: Link | None, new: Link | None, sizes_bytes: Sequence[float]) -> bool:
        fast_s, slow_s = sorted(
            each.time_s(statistics.median(sizes_bytes or [0])) if each else 0.0 for each in (old, new)
        )
        return slow_s <= _SAME_LINK * fast_s + _NEGLIGIBLE * plan.evaluation.step_time_s

    copies = [value.size_bytes for value in before.values]
    loads = [site.streamable.size_bytes for site in before.sites if site.streamable]
    between = (pair for rows in zip(before.links, cluster.links, strict=True) for pair in zip(*rows, strict=True))
    from_host: Iterable[tuple[Link | None, Link | None]] = ()
    if before.host:
        from_host = zip(before.host.links, probe_host_links(HOST, options.devices, options.catalogue), strict=True)
    return all(is_same(*pair, copies) for pair in between) and all(is_same(*pair, loads) for pair in from_host)


def _model_lines(model: nn.Module, names: Mapping[Any, str]) -> Iterator[str]:
    yield from (f"{path} {type(module).__qualname__}" for path, module in model.named_modules())
    tensors = dict(named_tensors(model))
    groups = overlapping(tensors.values())
    for name, each in tensors.items():
        gradient = each.is_leaf and (each.grad_dtype, each.grad is None)
        form = type(each).__qualname__, each.shape, each.dtype, each.layout, stored_bytes(each), each.requires_grad
        yield f"{name} {form} {gradient} {names[groups.get(each, [each])[0]]}"


def _program_lines(program: Program) -> Iterator[str]:
    for node in program.graph.nodes:
        where = origin(node)
        place = [call.name for call in where.calls], where.source, where.checkpoint, where.autocast
        memory = alias_of(node), writes(node), program.cache_bytes.get(node)
        yield f"{node} {node.target} {node.args} {node.kwargs} {infos(node)} {place} {memory}"
    yield from (f"{each} {[call.name for call in each.calls]} {each.is_transient}" for each in program.fallback_reasons)
    yield from (f"{call.name} {call.source}" for call in program.calls)
    # Whether a mask is causal may depend on these.
    yield from (str(program.tensors[name].tolist()) for name in sorted(program.constants & program.tensors.keys()))
    yield f"{program.device_type} {program.training} {program.error is None} {len(program.returned)}"


def _described(value: Any, names: Mapping[Any, str]) -> str:
    """Text that depends on neither addresses nor the order of sets. New options and conditions need no code here."""
    if isinstance(value, nn.Module | torch.Tensor):
        return names.get(value, "")
    if isinstance(value, Plan):
        sites = [site.name for site in value.solution.problem.sites]
        return f"{value.solution.stages} {sites} {value.weights}"
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, Mapping | frozenset | set):
        items = value.items() if isinstance(value, Mapping) else value
        return str(sorted(_described(item, names) for item in items))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_described(item, names) for item in value)}]"
    return "" if callable(value) else repr(value)
