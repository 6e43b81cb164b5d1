"""From the flags of ``fxsplit explain`` to a plan with its findings, or to a refusal that says what would fit."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxsplit.backends.names import parse_devices
from fxsplit.cli import hub, models
from fxsplit.cli.adapting import Quantization, add_lora, quantize
from fxsplit.cli.batches import largest_batch
from fxsplit.cli.example_inputs import InputSpec
from fxsplit.cli.flags import Flags, floating_dtype, in_terms_of_flags, options_of
from fxsplit.cli.question import Question
from fxsplit.errors import DoesNotFitError, FxsplitError, warn
from fxsplit.integrations import can_generate, stored_bytes
from fxsplit.options import load_catalogue
from fxsplit.plans import Findings, Plan
from fxsplit.report import wording
from fxsplit.report.quantities import size

if TYPE_CHECKING:
    from fxsplit.ranks.mesh_plan import MeshPlan

_OFFERED_RANK = 16

Builder = Callable[[], nn.Module]


def plan_for(target: str, flags: Flags) -> Plan | MeshPlan:
    # Mistakes in the flags are refused before the model is built.
    options_of(flags), [InputSpec.parse(text) for text in flags.inputs or ()]
    build = models.builder(target, floating_dtype(flags.dtype) if flags.dtype else None, bool(flags.generate))
    question, findings = _question(build, flags)
    if flags.is_for_a_job:
        job = question.plan_for_a_job()
        return replace(job, pipeline=replace(job.pipeline, findings=findings))
    try:
        plan = question.plan()
    except DoesNotFitError as error:
        with warnings.catch_warnings(action="ignore"):
            raise _refusal(error, question, build, flags) from None
    next_token_s = question.next_token_s(plan) if flags.generate else None
    with warnings.catch_warnings(action="ignore"):
        largest = largest_batch(question.leanest_plan, question.batch, plan)
    return replace(plan, findings=replace(findings, largest_batch=largest, next_token_s=next_token_s))


def _question(build: Builder, flags: Flags) -> tuple[Question, Findings]:
    model, options, changes = _built(build), options_of(flags), []
    if flags.generate and not (hub.is_hub_model(model) and can_generate(model)):
        raise FxsplitError(f"--generate is for transformers models that generate, and {type(model).__name__} does not.")
    is_training = not (flags.inference or flags.generate)
    own = hub.quantization_of(model) if hub.is_hub_model(model) and not flags.quantize else None
    if quantization := Quantization.named(flags.quantize) if flags.quantize else own:
        quantize(model, quantization)
        changes.append(str(quantization))
        if is_training and not flags.lora:
            warn(f"Quantized weights cannot be trained, so inference is planned. To train, add --lora {_OFFERED_RANK}.")
            is_training = False
    if flags.lora:
        add_lora(model, flags.lora)
        changes.append(f"LoRA of rank {flags.lora}")
        if is_training and flags.recompute == "auto":
            options |= _checkpointed(model)
    inputs = _inputs(model.train(is_training), flags)
    question = Question(model, tuple(inputs), options, flags.generate)
    return question, Findings(question.batch, question.tokens, changes=tuple(changes))


def _built(build: Builder) -> nn.Module:
    """On ``meta``, where a model of any size costs nothing, unless building it needs real values."""
    try:
        with torch.device("meta"):
            return build()
    except FxsplitError:
        return build()


def _checkpointed(model: Any) -> dict[str, Any]:
    """Turn on the model's own checkpointing, or else return the option that stands in for it."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        return {"recompute": True}
    # The method was renamed during transformers 5.
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return {}


def _inputs(model: nn.Module, flags: Flags) -> list[InputSpec]:
    specs = [InputSpec.parse(text) for text in flags.inputs or ()]
    if hub.is_hub_model(model) and len(specs) == 1 and not specs[0].name:
        specs = [replace(specs[0], name=str(model.main_input_name))]
    elif hub.is_hub_model(model) and not specs:
        batch = flags.batch or (1 if flags.generate else None)
        specs = hub.example_inputs(model, batch, flags.seq, training=model.training, new=flags.generate or 0)
    elif not specs and flags.batch and flags.seq:
        specs = [InputSpec(None, (flags.batch, flags.seq), torch.int64)]
    elif not specs:
        raise FxsplitError(
            "Say what the model takes: a shape, as --input 8x3x224x224, or tokens, as --batch 8 --seq 128."
        )
    if flags.generate and model.config.is_encoder_decoder:  # type: ignore[union-attr]
        start = InputSpec("decoder_input_ids", (specs[0].shape[0], 1))
        return [*(each for each in specs if each.name != start.name), start]
    return specs


def _refusal(error: DoesNotFitError, question: Question, build: Builder, flags: Flags) -> DoesNotFitError:
    largest = largest_batch(question.leanest_plan, question.batch, error)
    # The error's own advice on the batch is rougher.
    cause = re.sub(r"with a batch of about \d+% of this one or ", "or ", str(error)).replace("fit or with", "fit with")
    lines = [f"It does not fit. {wording.largest_batch(largest)}".strip(), in_terms_of_flags(cause)]
    if question.model.training and not flags.lora:
        lines.append(_offer(build, replace(flags, lora=_OFFERED_RANK), f"--lora {_OFFERED_RANK}"))
    elif not flags.quantize:
        lines.append(_offer(build, flags, ""))
    return DoesNotFitError("\n".join(filter(None, lines)), error.needed_bytes, error.available_bytes)


def _offer(build: Builder, flags: Flags, added: str) -> str:
    """Whether it fits with the flags that were ``added`` to ``flags``, if need be with 4-bit weights."""
    devices = parse_devices(options_of(flags)["devices"], load_catalogue(flags.catalogue))
    free_bytes = sum(device.free_bytes() for device in devices)
    attempts = [(added, flags)] * bool(added) + [(f"{added} --quantize 4bit".strip(), replace(flags, quantize="4bit"))]
    for words, changed in attempts:
        try:
            question, _ = _question(build, changed)
            weights_bytes = sum(map(stored_bytes, question.model.parameters()))
            if weights_bytes < free_bytes:
                question.leanest_plan(question.batch)
                return f"With {words}, it fits."
        except DoesNotFitError:
            continue
        except FxsplitError:
            return ""
    return f"It would not fit with {words} either, where the weights take {size(weights_bytes)}."
