"""The result of planning: where every part of a model goes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from cost_models.tokens import TokenCosts
from fxsplit.errors import FxsplitError
from fxsplit.files import write_atomically
from fxsplit.plans import migrations, plan_file
from fxsplit.solve import Axis, Evaluation, Solution, evaluate


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, and the device that uses it. That holds it too, unless it is ``streamed``."""

    shape: tuple[int, ...]
    device: str
    streamed: bool = False


@dataclass(frozen=True)
class Findings:
    """What ``fxsplit explain`` found out besides the placement.

    Attributes:
        samples: How many a step takes.
        tokens: Likewise, if the model takes tokens.
        largest_batch: The most samples that fit on these devices, under another plan.
        next_token_s: In generation, the time of each token after the first.
        changes: What was done to the model, such as ``LoRA of rank 16``.
    """

    samples: int
    tokens: int | None = None
    largest_batch: int | None = None
    next_token_s: float | None = None
    changes: tuple[str, ...] = ()


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, repr=False)
class Plan:
    """A placement keyed by module and parameter path, so that it serves every graph of one model.

    Attributes:
        model: The name of the model's class.
        inputs: The inputs that it was made for, such as ``input_ids: int64[32, 128]``.
        weights: Every parameter and buffer by path; a tied one under its first path.
        batch_size: The number of samples that micro-batches can divide; 1 if there are none.
        tokens: For a causal model, what a run of its tokens costs. More micro-batches than samples are such runs.
        mixing: The op, module and line that keep samples from being pipelined throughout, if any.
        eager: Why the model cannot run as a graph, with the user's line, if it cannot.
    """

    model: str
    inputs: tuple[str, ...]
    objective: str
    weights: Mapping[str, Weight]
    solution: Solution
    batch_size: int = 1
    mixing: str | None = None
    eager: str | None = None
    tokens: TokenCosts | None = None
    findings: Findings | None = None

    @property
    def is_along_tokens(self) -> bool:
        return self.tokens is not None and self.solution.problem.microbatches > self.batch_size

    @property
    def axis(self) -> Axis | None:
        """What its groups of devices divide among themselves, if it has any."""
        return next((group.axis for group in self.solution.problem.groups), None)

    @cached_property
    def evaluation(self) -> Evaluation:
        """Its predicted times and memory."""
        return evaluate(self.solution.problem, self.solution.stages)

    def __repr__(self) -> str:
        problem, stages = self.solution.problem, self.solution.stages
        names = list(
            dict.fromkeys(problem.devices[at].name for stage in stages for at in problem.group_of(stage.device).devices)
        )
        devices = ", ".join(names) if len(names) <= 4 else f"{len(names)} devices"
        return f"<Plan for {self.model}: stages={len(stages)}, microbatches={problem.microbatches}, on {devices}>"

    @property
    def streams(self) -> bool:
        """Whether any weight stays on the host."""
        return any(stage.streamed for stage in self.solution.stages)

    def renamed(self, names: Sequence[str]) -> Plan:
        """The same plan, with other names for its devices. It is unchanged if their number differs."""
        problem = self.solution.problem
        renamed = dict(zip((device.name for device in problem.devices), names, strict=False))
        if len(names) != len(problem.devices) or list(renamed) == list(names):
            return self
        devices = tuple(replace(device, name=renamed[device.name]) for device in problem.devices)
        weights = {name: replace(weight, device=renamed[weight.device]) for name, weight in self.weights.items()}
        return replace(
            self, weights=weights, solution=replace(self.solution, problem=replace(problem, devices=devices))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for ``compile(model, plan=path)`` or ``fxsplit explain path``."""
        try:
            write_atomically(path, self.as_text())
        except OSError as error:
            raise FxsplitError(f"Cannot save the plan as {path}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a saved plan. One that is damaged, inconsistent or of a newer format is refused."""
        try:
            plan = parse_plan(plan_file.read(Path(path).expanduser()))
            fault = next(plan._faults(), None)
        except OSError as error:
            raise FxsplitError(f"Cannot read the plan {path}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])).removeprefix("solution.")
            fault = f"{field}: {first['msg'].replace('keyword argument', 'field')}"
        except ValueError as error:
            fault = str(error)
        if fault:
            raise FxsplitError(f"Cannot use the plan {path}: {fault}. Make it again with fxsplit.plan(...).save(path).")
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the plan in its file format, so it does not depend on the planner's classes."""
        return parse_plan, (self.as_text(),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a pickle of format 1 has a state."""
        vars(self).update(vars(_schema().validate_python(migrations.from_pickle(state))))

    def __deepcopy__(self, memo: Any) -> Plan:
        return self

    def as_text(self) -> str:
        """The contents of its file."""
        return plan_file.dumps(_schema().dump_python(self, mode="json", exclude_defaults=True))

    def _faults(self) -> Iterator[str]:
        yield from plan_file.faults(self.solution)
        if self.objective not in ("time", "memory"):
            yield f"the objective {self.objective!r} is unknown"
        if self.tokens is not None and not (self.tokens.samples and self.tokens.length):
            yield "its tokens were measured on an empty call"
        problem = self.solution.problem
        devices, homes = {device.name for device in problem.devices}, defaultdict(set)
        for name, weight in self.weights.items():
            homes[name.rpartition(".")[0]].add(weight.device)
            if weight.device not in devices:
                yield f"the weight {name!r} is on {weight.device}, which is not one of the plan's devices"
        streaming = {problem.devices[stage.device].name for stage in self.solution.stages if stage.streamed}
        if streaming != {weight.device for weight in self.weights.values() if weight.streamed}:
            yield "the stages and the weights disagree on what is streamed"
        # A shared weight stays with its first user, which may be another module.
        tied = {site for tie in problem.ties for site in tie}
        for stage in self.solution.stages:
            for index in (index for index in stage.sites if index not in tied):
                site, device = problem.sites[index], problem.devices[problem.home_of(index, stage.device)].name
                cost = site.costs[stage.device]
                cost = cost.members[cost.home] if cost and cost.members else cost
                if cost and cost.memory.weights and device not in homes.get(site.name, {device}):
                    yield f"{site.name!r} runs on {device}, but its weights are on {min(homes[site.name])}"


@cache
def _schema() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)


def parse_plan(text: bytes | str) -> Plan:
    """The plan in a file's text, of any format. Pickled models name this function, so it must stay here."""
    return _schema().validate_python(plan_file.loads(text))


@dataclass(frozen=True)
class LastCall:
    """How a compiled model ran its latest call, which may differ from what was planned.

    Attributes:
        reason: Why it ran eagerly, with the user's line.
        graphs: The submodules that still ran as graphs under an eager root.
        along_tokens: Whether its micro-batches were runs of tokens, and not samples.
        sharded: What the devices of a stage divided among themselves.
        is_compiled: Whether ``torch.compile`` made code for its stages.
    """

    mode: Literal["graph", "eager"]
    microbatches: int
    reason: str | None = None
    graphs: tuple[str, ...] = ()
    along_tokens: bool = False
    is_compiled: bool = False
    sharded: Axis | None = None
