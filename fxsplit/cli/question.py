"""One model with the inputs and options that the flags give it, planned for at any size of batch."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cost_models.tokens import HOP_S
from fxsplit import api
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import Program, info, written_bases
from fxsplit.capture.tracing import Capture
from fxsplit.cli import diffusion, hub
from fxsplit.cli.adapting import adapt
from fxsplit.cli.example_inputs import InputSpec, arguments
from fxsplit.cli.failures import failing_as
from fxsplit.cli.flags import Flags
from fxsplit.cli.settings import settings_of
from fxsplit.errors import FxsplitError
from fxsplit.integrations import Lengths, can_generate, is_library_cache
from fxsplit.options import load_catalogue, parse_options
from fxsplit.plans import Findings, Plan
from fxsplit.solve import Solution, evaluate

#: What transformers' ``generate`` takes between two steps, while the devices wait.
_GENERATE_S = 1e-3
#: The host takes this many times the cost of its launches for a step on catalogue cards: most of its ops are views.
_HOST_FACTOR = 4.0


class Question:
    """Builds the model and adapts it. The batch is the first dimension of the first input."""

    def __init__(self, build: Callable[[], nn.Module], flags: Flags) -> None:
        # Mistakes in the flags are refused before the model is built.
        self._flags, self.settings, given = flags, settings_of(flags), list(map(InputSpec.parse, flags.input or ()))
        try:
            with torch.device("meta"):
                model: Any = build()
        except FxsplitError:
            model = build()
        if flags.generate and not (hub.is_hub_model(model) and can_generate(model)):
            raise FxsplitError(f"--generate is for transformers models that generate, not a {type(model).__name__}.")
        changes = adapt(model, flags)
        if flags.lora and model.training and flags.recompute == "auto" and not hub.enable_checkpointing(model):
            self.settings["recompute"] = True
        self.model, self._inputs = model, _inputs(model, given, flags)
        self._device = "meta" if any(weight.is_meta for weight in model.parameters()) else "cpu"
        first = self._inputs[0].tensor(torch.float32, "meta")
        holds_tokens = first.dim() == 2 and first.dtype in (torch.int32, torch.int64)
        self.batch = len(first)
        self._traced: Capture | None = None
        self.findings = Findings(self.batch, first.numel() if holds_tokens else None, changes=changes)

    def plan(self) -> Plan:
        return self._plan(*self._arguments(self._inputs, self._device))[0]

    def plan_job(self) -> Any:
        # Importing torch's distributed packages takes a second.
        from fxsplit.distributed import plan

        args, kwargs = self._arguments(self._inputs, self._device)
        options: Any = self.settings | {"link": self._flags.link, "catalogue": self._flags.catalogue}
        with failing_as("Planning"), torch.set_grad_enabled(self.model.training):
            return plan(self.model, args, example_kwargs=kwargs, **options)

    def leanest_plan(self, batch: int) -> Plan:
        """The plan that needs the least memory for another size of batch."""
        batched = [each for each in self._inputs if each.shape[0] == self.batch]
        resized = [replace(each, shape=(batch, *each.shape[1:])) if each in batched else each for each in self._inputs]
        return self._plan(*self._arguments(resized, "meta"), leanest=True)[0]

    def next_token_s(self, plan: Plan, new_tokens: int) -> float:
        """The time of a step of decoding under the prompt's ``plan``, halfway through the new tokens."""
        inputs = {each.name: each for each in self._inputs}
        tokens = inputs.get("decoder_input_ids") or self._inputs[0]
        inputs[tokens.name] = replace(tokens, shape=(self.batch, tokens.shape[-1] + new_tokens // 2))
        args, kwargs = self._arguments(list(inputs.values()), self._device)
        # For a few tokens, transformers gathers the chosen experts' weights instead of sorting the tokens.
        experts = self.model.config._experts_implementation
        with contextlib.suppress(ValueError):  # the model has no experts
            self.model.set_experts_implementation("batched_mm")
        with failing_as("Running the prompt"), torch.no_grad():
            output = self.model(*args, **kwargs)
        if not (state := {name: value for name, value in output.items() if is_library_cache(value)}):
            raise FxsplitError(f"{type(self.model).__name__} returns no cache, so --generate cannot be estimated.")
        if "encoder_last_hidden_state" in output:
            state["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        token = torch.ones(self.batch, 1, dtype=torch.int64, device=self._device)
        step, program = self._plan((), {tokens.name or "input_ids": token, "use_cache": True, **state}, plan)
        self.model.set_experts_implementation(experts)
        writes_model = program is not None and any(each.op == "get_attr" for each in written_bases(program.graph))
        is_replayed = not (
            step.eager or step.evaluation.loading.loads or writes_model or self._flags.quantize == "8bit"
        )
        return _token_s(step.solution, is_replayed=is_replayed) + _GENERATE_S

    def _arguments(self, inputs: Sequence[InputSpec], device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        dtypes = (weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        args, kwargs = arguments(inputs, next(dtypes, torch.get_default_dtype()), device)
        if not self._flags.generate:
            return args, kwargs
        keeps_last = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        return args, {**kwargs, "use_cache": True, **({"logits_to_keep": 1} if keeps_last else {})}

    def _reusing(self, inputs: Inputs, prompts: Plan | None) -> dict[str, Any]:
        """One trace with a symbolic batch serves the search for the largest."""
        if prompts:
            return {"later": ()}
        if self._traced and self._traced.fits(inputs.shapes):
            return {"known": self._traced.program}
        batch = len(inputs.tensors[0])
        larger = tuple((batch + 1, *shape[1:]) if shape[0] == batch else shape for shape in inputs.shapes)
        return {"later": [larger] if batch > 1 else ()}

    def _plan(
        self, args: Any, kwargs: Any, prompts: Plan | None = None, *, leanest: bool = False
    ) -> tuple[Plan, Program | None]:
        """With the plan that ``prompts`` run by, this is a step of decoding, which keeps those cuts."""
        flags, new = self._flags, self._flags.generate
        settings: Any = self.settings | ({"microbatches": 1} if prompts else {})
        lengths = Lengths(self._inputs[0].shape[-1], new, new) if new and not prompts else None
        with failing_as("Planning"), torch.set_grad_enabled(self.model.training):
            options = parse_options(self.model, settings, load_catalogue(flags.catalogue), flags.link)
            inputs = api.example_inputs(self.model, args, kwargs)
            try:
                planner = api.planner_for(self.model, inputs, options, lengths, **self._reusing(inputs, prompts))
            except FxsplitError as error:
                if re.search(r"\b(Long|long|int64)\b", str(error.__cause__)):
                    raise FxsplitError(f"{error}\nFor integers, add the dtype, as in --input 8x128:int64.") from error
                raise
            if (program := planner.program) is not None and program.error:
                _check_unfinished(program, sizes_memory=leanest)
            planner.advises = not leanest
            self._traced = self._traced if prompts else planner.traced or self._traced
            return planner.plan(prompts, leanest=leanest), program


def _check_unfinished(program: Program, *, sizes_memory: bool) -> None:
    """A trace that ended early tells nothing of a batch's memory, and nothing at all if the inputs were wrong."""
    reason, *others = program.fallback_reasons
    # What fake tensors cannot do is a RuntimeError, or has a reason of its own.
    if sizes_memory or not (others or isinstance(program.error, RuntimeError)):
        inputs = ", ".join(f"{node.name} {list(info(node).shape)}" for node in program.inputs)
        raise FxsplitError(f"With the inputs {inputs}, the model {reason}.\nGive others, as in --input name=1x4x64x64.")


def _token_s(solution: Solution, *, is_replayed: bool) -> float:
    """A replayed step leaves the host only its guards to check, which it does while the devices work."""
    problem, stages = solution.problem, solution.stages
    costs = list(filter(None, (problem.sites[site].costs[stage.device] for stage in stages for site in stage.sites)))
    if is_replayed:
        device_s = sum(cost.forward_s for cost in costs) + HOP_S * (len(stages) - 1)
        return max(device_s, sum(cost.serial_s for cost in costs))
    factor = _HOST_FACTOR if problem.devices[0].estimated else 1.0
    host_s = sum(cost.serial_s + factor * cost.host_s for cost in costs)
    return max(evaluate(problem, stages).step_time_s, host_s)


def _inputs(model: Any, specs: list[InputSpec], flags: Flags) -> list[InputSpec]:
    if diffusion.is_diffusers_model(model):
        with failing_as("Making inputs from the config", "Give them, as in --input 1x4x64x64."):
            specs = diffusion.example_inputs(model, specs, flags)
    elif hub.is_hub_model(model) and len(specs) == 1 and not specs[0].name:
        specs = [replace(specs[0], name=str(model.main_input_name))]
    elif hub.is_hub_model(model) and not specs:
        specs = hub.example_inputs(model, flags)
    elif not specs and flags.batch and flags.seq:
        specs = [InputSpec(None, (flags.batch, flags.seq), torch.int64)]
    elif not specs:
        raise FxsplitError(
            "Give the model's input: a shape, as --input 8x3x224x224, or tokens, as --batch 8 --seq 128."
        )
    if flags.generate and model.config.is_encoder_decoder:
        start = InputSpec("decoder_input_ids", (specs[0].shape[0], 1))
        return [*(each for each in specs if each.name != start.name), start]
    return specs
