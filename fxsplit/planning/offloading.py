"""Tells the solver which weights may be streamed from the host, and reads back which ones are."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from cost_models.link import Link
from fxsplit import solve
from fxsplit.backends.local import HOST
from fxsplit.capture.program import Program
from fxsplit.errors import DoesNotFitError
from fxsplit.measure.links import probe_host_links
from fxsplit.measure.streamable import LOAD_S, Offer, offered, streamable_weights
from fxsplit.options import Options
from fxsplit.planning.conditions import Conditions
from fxsplit.plans import Plan
from fxsplit.plans.paths import nearest
from fxsplit.report.quantities import duration, size
from fxsplit.solve import Goal, Host, Problem, Solution, Stage, evaluate


@dataclass(frozen=True)
class Offloading:
    """Calls the solver, and offers it the weights that may be streamed. ``weights`` are those of each site."""

    model: nn.Module
    program: Program | None
    weights: Sequence[Mapping[str, torch.Tensor]]
    options: Options
    conditions: Conditions

    def place(
        self, problems: Sequence[Problem], goal: Goal, keep: Plan | None = None
    ) -> tuple[Solution, set[torch.Tensor]]:
        """The solution, and the weights that it streams. With ``keep``, they are the ones that are streamed now."""
        if keep is not None:
            problems, stages = self.as_planned(problems, goal.stages or (), keep)
            return solve.solve(problems, replace(goal, stages=stages)), self._streamed_by(keep)
        can_stream = any(device.takes_loads for device in self.options.devices)
        if self.options.offload and can_stream:
            return self._choose(problems, goal)
        try:
            return solve.solve(problems, goal), set()
        except DoesNotFitError as error:
            offer = self._offer(problems, goal) if can_stream and goal.advises else ""
            raise DoesNotFitError(f"{error}{offer}", error.needed_bytes, error.available_bytes) from None

    def as_planned(
        self, problems: Sequence[Problem], stages: Sequence[Stage], plan: Plan
    ) -> tuple[Sequence[Problem], tuple[Stage, ...]]:
        """The problems and stages of another call, with the weights streamed that ``plan`` streams."""
        host = plan.solution.problem.host
        if host is None or not plan.streams:
            return problems, tuple(stages)
        streamed = self._streamed_by(plan)
        by_site = [[each for each in held.values() if each in streamed] for held in self.weights]
        buffers = {stage.device: stage.buffer_bytes for stage in plan.solution.stages if stage.streamed}
        return self._with_host(problems, by_site, host.links), tuple(
            replace(
                stage,
                streamed=tuple(site for site in stage.sites if by_site[site] and host.links[stage.device]),
                buffer_bytes=buffers.get(stage.device, 0),
            )
            for stage in stages
        )

    def _choose(self, problems: Sequence[Problem], goal: Goal) -> tuple[Solution, set[torch.Tensor]]:
        by_site = offered(self.model, self.program, self.weights)
        links = probe_host_links(HOST, self.options.devices, self.options.catalogue)
        solution = solve.solve(self._with_host(problems, by_site, links), replace(goal, offload=True))
        return solution, {each for stage in solution.stages for site in stage.streamed for each in by_site[site]}

    def _offer(self, problems: Sequence[Problem], goal: Goal) -> str:
        """What ``offload=True`` would give, from a quick search. Empty if it would not help."""
        with contextlib.suppress(DoesNotFitError, torch.OutOfMemoryError):
            solution, _ = self._choose(problems, replace(goal, objective="time", time_limit_s=0.0))
            evaluation = evaluate(solution.problem, solution.stages)
            waiting = solution.problem.microbatches * evaluation.loading.wait_s / (sum(evaluation.stage_time_s) or 1.0)
            return (
                f" With offload=True it would run, with {size(evaluation.loading.host_bytes)} on the host: about "
                f"{duration(evaluation.step_time_s)} a step, {waiting:.0%} of it spent waiting for weights."
            )
        return ""

    def _with_host(
        self, problems: Sequence[Problem], by_site: Sequence[Sequence[torch.Tensor]], links: Sequence[Link | None]
    ) -> list[Problem]:
        options = self.options
        workers = tuple(at for at, device in enumerate(options.devices) if device.is_cpu_worker)
        host = Host(self.conditions.host_capacity(), tuple(links), workers, LOAD_S)
        stored = {weight for weight, origin in options.origins.items() if origin.can_hold(weight)}
        offer = Offer(by_site, stored, options.optimizer, self.program, self.conditions.copies)
        return [offer.added_to(problem, host) for problem in problems]

    def _streamed_by(self, plan: Plan) -> set[torch.Tensor]:
        return {self.model.get_parameter(name) for name in streamed_names(self.model, plan)}


def streamed_names(model: nn.Module, plan: Plan) -> list[str]:
    """The parameters that ``plan`` streams, also under the new names that a wrapper such as PEFT's gives them."""
    if not plan.streams:
        return []
    streamed = {(name.rpartition(".")[0], weight.shape) for name, weight in plan.weights.items() if weight.streamed}

    def is_streamed(name: str, shape: tuple[int, ...]) -> bool:
        if name in plan.weights:
            return plan.weights[name].streamed
        return (nearest(name, plan.weights).rpartition(".")[0], shape) in streamed

    able = streamable_weights(model)
    return [name for name, each in model.named_parameters() if each in able and is_streamed(name, tuple(each.shape))]
