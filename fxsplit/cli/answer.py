"""From the flags of ``fxsplit explain`` to a plan and its report, or to a refusal that says what would fit."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from fxsplit import api
from fxsplit.backends.names import parse_devices
from fxsplit.cli import models
from fxsplit.cli.adapting import USUAL_RANK
from fxsplit.cli.batches import largest_batch
from fxsplit.cli.flags import Flags
from fxsplit.cli.question import Question
from fxsplit.errors import DoesNotFitError, FxsplitError
from fxsplit.integrations import stored_bytes
from fxsplit.options import load_catalogue
from fxsplit.report import Report, wording
from fxsplit.report.quantities import size


def answer(flags: Flags) -> tuple[Any, Report]:
    question = Question(build := models.builder(flags), flags)
    if flags.job:
        job = question.plan_job()
        return job, api.explain(replace(job, pipeline=replace(job.pipeline, findings=question.findings)))
    try:
        plan = question.plan()
    except DoesNotFitError as error:
        with warnings.catch_warnings(action="ignore"):
            raise _refusal(error, question, build, flags) from None
    next_token_s = question.next_token_s(plan, flags.generate) if flags.generate else None
    with warnings.catch_warnings(action="ignore"):
        largest = largest_batch(question.leanest_plan, question.batch, plan)
    plan = replace(plan, findings=replace(question.findings, largest_batch=largest, next_token_s=next_token_s))
    return plan, Report(plan)


def _refusal(error: DoesNotFitError, question: Question, build: Callable[[], nn.Module], flags: Flags) -> Exception:
    largest = largest_batch(question.leanest_plan, question.batch, error)
    # The error's own advice on the batch is rougher, and it names options where the user needs flags.
    cause = re.sub(r"with a batch of about \d+% of this one or ", "or ", str(error)).replace("fit or with", "fit with")
    cause = re.sub(r"`(\w+)`", lambda match: f"--{match[1].replace('_', '-')}", cause)
    cause = re.sub(
        r'\b(\w+)=(?:True\b|"?(?:torch\.optim\.)?(\w+)"?)', lambda m: f"--{m[1]} {m[2] or ''}".strip(), cause
    )
    if question.model.training and not flags.lora:
        changes: list[dict[str, Any]] = [{"lora": USUAL_RANK}, {"lora": USUAL_RANK, "quantize": "4bit"}]
    else:
        changes = [] if flags.quantize else [{"quantize": "4bit"}]
    devices = parse_devices(question.settings["devices"], load_catalogue(flags.catalogue))
    offer = _offer(build, flags, changes, sum(device.free_bytes() for device in devices))
    message = f"It does not fit. {wording.largest_batch(largest)}".strip() + f"\n{cause}\n{offer}"
    return DoesNotFitError(message.strip(), error.needed_bytes, error.available_bytes)


def _offer(build: Callable[[], nn.Module], flags: Flags, changes: list[dict[str, Any]], free_bytes: int) -> str:
    """Names the first of the ``changes`` to the flags with which the model fits, or says that none helps."""
    failure = ""
    for change in changes:
        words = " ".join(f"--{name} {value}" for name, value in change.items())
        try:
            question = Question(build, replace(flags, **change))
            weights_bytes = sum(map(stored_bytes, question.model.parameters()))
            failure = f"It would not fit with {words} either, where the weights take {size(weights_bytes)}."
            if weights_bytes < free_bytes:
                question.leanest_plan(question.batch)
                return f"With {words}, it fits."
        except DoesNotFitError:
            continue
        except FxsplitError:
            return ""
    return failure
