"""One model with its inputs and options, planned for at any size of batch."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxsplit import api
from fxsplit.cli.example_inputs import InputSpec, arguments
from fxsplit.cli.failures import failing_as
from fxsplit.errors import FxsplitError
from fxsplit.integrations import Lengths, is_library_cache
from fxsplit.options import load_catalogue, parse_options
from fxsplit.plans import Plan
from fxsplit.solve import evaluate

if TYPE_CHECKING:
    from fxsplit.ranks.mesh_plan import MeshPlan


@dataclass(frozen=True)
class Question:
    """
    Attributes:
        inputs: The first one's first dimension is the batch.
        options: Those of ``fxsplit.plan``.
        new_tokens: How many are generated after the inputs, which are then the prompt.
    """

    model: nn.Module
    inputs: tuple[InputSpec, ...]
    options: Mapping[str, Any]
    new_tokens: int | None = None

    @property
    def batch(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def tokens(self) -> int | None:
        """How many there are in the first input, if that holds token ids."""
        first = self.inputs[0].tensor(torch.float32, "meta")
        return first.numel() if first.dim() == 2 and first.dtype in (torch.int32, torch.int64) else None

    def plan(self) -> Plan:
        return self._plan(*self._arguments(self.inputs, self._device))

    def leanest_plan(self, batch: int) -> Plan:
        """The plan that needs the least memory for another size of batch."""
        resized = (
            replace(each, shape=(batch, *each.shape[1:])) if each.shape[0] == self.batch else each
            for each in self.inputs
        )
        return self._plan(*self._arguments(tuple(resized), "meta"), leanest=True)

    def plan_for_a_job(self) -> MeshPlan:
        args, kwargs = self._arguments(self.inputs, self._device)
        with failing_as("Planning"), torch.set_grad_enabled(self.model.training):
            planner = importlib.import_module("fxsplit.distributed")
            return planner.plan(self.model, example_args=args, example_kwargs=kwargs, **self.options)

    def next_token_s(self, plan: Plan) -> float:
        """The time of a step of decoding under the prompt's ``plan``, halfway through the new tokens."""
        step = replace(self, options={**self.options, "microbatches": 1}, new_tokens=None)
        with _experts_as_in_decoding(self.model):
            solution = step._plan((), self._decoding_inputs(), keep=plan).solution
        return evaluate(solution.problem, solution.stages).step_time_s

    def _decoding_inputs(self) -> dict[str, Any]:
        inputs = {each.name: each for each in self.inputs}
        tokens = inputs.get("decoder_input_ids") or self.inputs[0]
        inputs[tokens.name] = replace(tokens, shape=(self.batch, tokens.shape[-1] + (self.new_tokens or 0) // 2))
        args, kwargs = self._arguments(tuple(inputs.values()), self._device)
        with failing_as("Running the prompt"), torch.no_grad():
            output = self.model(*args, **kwargs)
        state = {name: value for name, value in output.items() if is_library_cache(value)}
        if not state:
            raise FxsplitError(f"{type(self.model).__name__} returns no cache, so --generate cannot be estimated.")
        if "encoder_last_hidden_state" in output:
            state["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        token = torch.ones(self.batch, 1, dtype=torch.int64, device=self._device)
        return {tokens.name or "input_ids": token, "use_cache": True, **state}

    @property
    def _device(self) -> str:
        return "meta" if any(weight.is_meta for weight in self.model.parameters()) else "cpu"

    def _arguments(self, inputs: tuple[InputSpec, ...], device: str) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        dtypes = (weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        args, kwargs = arguments(inputs, next(dtypes, torch.get_default_dtype()), device)
        if not self.new_tokens:
            return args, kwargs
        keeps_last = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        return args, {**kwargs, "use_cache": True, **({"logits_to_keep": 1} if keeps_last else {})}

    def _plan(self, args: Any, kwargs: Any, keep: Plan | None = None, *, leanest: bool = False) -> Plan:
        settings: Any = dict(self.options)
        catalogue, link = load_catalogue(settings.pop("catalogue")), settings.pop("link")
        lengths = Lengths(self.inputs[0].shape[-1], self.new_tokens, self.new_tokens) if self.new_tokens else None
        with failing_as("Planning"), torch.set_grad_enabled(self.model.training):
            options = parse_options(self.model, settings, catalogue, link)
            inputs = api.example_inputs(self.model, args, kwargs)
            assert inputs is not None
            try:
                planner = api.planner_for(self.model, inputs, options, lengths)
            except FxsplitError as error:
                if re.search(r"\b(Long|long|int64)\b", str(error.__cause__)):
                    raise FxsplitError(f"{error}\nFor integers, add the dtype, as in --input 8x128:int64.") from error
                raise
            planner.advises = not leanest
            return planner.plan(keep, leanest=leanest) if keep or leanest else planner.fastest()


@contextlib.contextmanager
def _experts_as_in_decoding(model: Any) -> Iterator[None]:
    """For a few tokens, transformers gathers the chosen experts' weights instead of sorting the tokens."""
    before = model.config._experts_implementation
    with contextlib.suppress(ValueError):  # the model has no experts
        model.set_experts_implementation("batched_mm")
    yield
    model.set_experts_implementation(before)
