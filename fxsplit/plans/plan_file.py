"""The JSON document that holds a plan: its layout, its limits, and the checks that its parts agree."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fxsplit.errors import FxsplitError
from fxsplit.plans.migrations import Document, from_format_1
from fxsplit.solve import Problem, Solution, evaluate

FORMAT = 3
MAX_FILE_BYTES = 256 << 20
MAX_TASKS = 1 << 20
MAX_NUMBER = 1e30


def dumps(fields: Document) -> str:
    """A plan's fields as text: the stages first, by name, then the measurements, one record a line."""
    head = dict(fields)
    weights, solution = head.pop("weights"), dict(head.pop("solution"))
    problem = solution.pop("problem")
    devices, sites = ([each["name"] for each in problem[key]] for key in ("devices", "sites"))
    stages = (_relabelled(stage, sites.__getitem__) for stage in solution["stages"])
    solution["stages"] = [stage | {"device": devices[stage["device"]]} for stage in stages]
    sections = [
        *(f'"{key}": {_indented(value, 3)}' for key, value in {"format": FORMAT, **head, **solution}.items()),
        f'"weights": {_indented(weights, 1)}',
        f'"problem": {_indented(problem, 2)}',
    ]
    return _block("{", sections, "}") + "\n"


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def loads(data: bytes | str) -> Document:
    """The fields that ``dumps`` was given, in today's format and not yet validated. Raises ValueError."""
    try:
        document = json.loads(data, parse_int=_integer, parse_float=_number, parse_constant=_number)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged, or is not JSON ({error})") from None
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError('it has no "format", so it is not a saved plan')
    if (found := document.pop("format")) not in range(1, FORMAT + 1):
        advice = "it is from a newer fxsplit, so upgrade" if type(found) is int and found > FORMAT else "it is damaged"
        raise ValueError(f"it has format {found!r} and this version reads formats 1 to {FORMAT}; {advice}")
    solution = {key: document.pop(key) for key in Solution.__dataclass_fields__ if key in document}
    try:
        solution = from_format_1(solution) if found == 1 else solution
        devices, sites = _Positions(solution["problem"], "device"), _Positions(solution["problem"], "site")
        stages = [
            _relabelled(stage | {"device": devices[stage["device"]]}, sites.__getitem__) for stage in solution["stages"]
        ]
        return document | {"solution": solution | {"stages": stages}}
    except KeyError as error:
        raise ValueError(f"the field {error} is missing") from None
    except TypeError:
        raise ValueError("its stages, sites or devices are malformed") from None


def faults(solution: Solution) -> Iterator[str]:
    """Ways in which the parts disagree. Stop at the first: later checks rely on earlier ones."""
    problem = solution.problem
    yield from _problem_faults(problem)
    if not solution.stages or not all(stage.sites for stage in solution.stages):
        yield "a stage is empty"
    if not 1 <= problem.microbatches <= MAX_TASKS // len(solution.stages):
        yield f"{problem.microbatches} micro-batches are outside 1 to {MAX_TASKS // len(solution.stages)}"
    if len(solution.alone_s) not in (0, len(problem.devices)):
        yield "alone_s does not have one entry for each device"
    if any(not set(stage.streamed) <= set(stage.sites) for stage in solution.stages):
        yield "a stage streams a site that it does not run"
    try:
        evaluate(problem, solution.stages)
    except FxsplitError as error:
        yield str(error).rstrip(".")


def _problem_faults(problem: Problem) -> Iterator[str]:
    devices = len(problem.devices)
    if len(problem.links) != devices or any(len(row) != devices for row in problem.links):
        yield "there is not one link for each pair of devices"
    host = problem.host
    if host and (len(host.links) != devices or any(worker >= devices for worker in host.workers)):
        yield "the host's links or workers do not match the devices"
    if any(link and link.bytes_per_s < 1 for row in (*problem.links, host.links if host else ()) for link in row):
        yield "a link has no bandwidth"
    if any(len(site.costs) != devices for site in problem.sites):
        yield "a site does not have one cost for each device"
    costs = (cost for site in problem.sites for cost in site.costs if cost)
    if any(each.undivided > each.activations for cost in costs for each in (cost.memory, cost.recomputing)):
        yield "a site's undivided activations exceed all its activations"
    if any(site.streamable and site.streamable.backward_loads > 2 for site in problem.sites):
        yield "a site is loaded more than twice in backward"
    if problem.home is not None and problem.home >= devices:
        yield "home is not one of the devices"
    members = [device for group in problem.groups for device in group.devices]
    if len(set(members)) < len(members) or any(device >= devices for device in members):
        yield "a group has a device that does not exist, or is in another group"
    if any(not 1 < len(each.devices) == len(each.shares) or not sum(each.shares) for each in problem.groups):
        yield "a group does not have several devices, with a share for each"
    sizes = [len(problem.group_of(device).devices) for device in range(devices)]
    pairs = ((cost, size) for site in problem.sites for cost, size in zip(site.costs, sizes, strict=True) if cost)
    if any(len(cost.members) != size * (size > 1) or cost.home >= size for cost, size in pairs):
        yield "a site's cost on a group does not match that group's devices"
    groups = [*problem.ties, *((value.producer or 0, *value.consumers) for value in problem.values)]
    if any(site >= len(problem.sites) for group in groups for site in group):
        yield "a value or a tie refers to a site that does not exist"


def _relabelled(stage: Document, label: Callable[[Any], Any]) -> Document:
    """A file lists a stage's sites by name, and the solver by position."""
    return stage | {key: list(map(label, stage[key])) for key in ("sites", "streamed") if key in stage}


class _Positions(dict[str, int]):
    """The position of each of a problem's sites or devices, by name."""

    def __init__(self, problem: Document, kind: str) -> None:
        super().__init__()
        self.kind = kind
        for position, entry in enumerate(problem[f"{kind}s"]):
            if self.setdefault(entry["name"], position) != position:
                raise ValueError(f"two {kind}s are called {entry['name']!r}")

    def __missing__(self, name: str) -> int:
        raise ValueError(f"a stage names the {self.kind} {name!r}, which the plan does not describe")


def _number(text: str) -> float:
    if not 0 <= (number := float(text)) <= MAX_NUMBER:
        raise ValueError(f"it holds the number {text[:40]}, and a plan's numbers are from 0 to {MAX_NUMBER}")
    return number


def _integer(text: str) -> int:
    _number(text)
    return int(text)


def _indented(value: Any, depth: int) -> str:
    """JSON with one item a line down to ``depth``. Indenting every level would make it 20 times as long."""
    if depth and value and isinstance(value, dict):
        return _block("{", [f"{json.dumps(key)}: {_indented(item, depth - 1)}" for key, item in value.items()], "}")
    if depth and value and isinstance(value, list):
        return _block("[", [_indented(item, depth - 1) for item in value], "]")
    return json.dumps(value, allow_nan=False)


def _block(opening: str, items: list[str], closing: str) -> str:
    return f"{opening}\n  " + ",\n".join(items).replace("\n", "\n  ") + f"\n{closing}"
