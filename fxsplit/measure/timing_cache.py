"""Timings kept on disk, in one file for each kind of device."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, TypeAdapter

from cost_models.compute import Roofline
from fxsplit.files import DiskCache

#: Two calibrations this close are of the same kind of device, in the same condition.
_TOLERANCE = 0.08
#: The same, for devices that can only be timed with the host's clock.
_NOISY_TOLERANCE = 0.3
_MAX_TIMINGS = 20_000

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Timing(NamedTuple):
    forward_s: Seconds = 0.0
    backward_s: Seconds = 0.0
    host_s: Seconds = 0.0


@dataclass
class Kind:
    """Devices of one name that run at one speed, and what has been timed on them."""

    label: str
    roofline: Roofline
    is_exact: bool = True
    timings: dict[str, Timing] = field(default_factory=dict)

    def matches(self, other: Kind) -> bool:
        tolerance = _TOLERANCE if self.is_exact or other.is_exact else _NOISY_TOLERANCE
        # A calibration of memory traffic varies several times more than one of arithmetic.
        return (
            self.label == other.label
            and abs(math.log(self.roofline.flops_per_s / other.roofline.flops_per_s)) <= tolerance
            and abs(math.log(self.roofline.bytes_per_s / other.roofline.bytes_per_s)) <= 4 * tolerance
        )


_FORMAT = TypeAdapter(Kind)
_KINDS = DiskCache[Kind](
    f"timings {torch.__version__}", lambda kind: _FORMAT.dump_json(kind).decode(), _FORMAT.validate_json
)


def load_kind(calibrated: Kind) -> Kind:
    """What is known of devices like this one."""
    return _KINDS.find(calibrated.label, lambda kind: kind if kind.matches(calibrated) else None) or calibrated


def save_kind(kind: Kind) -> None:
    """Add to what other processes have saved."""
    saved = _KINDS.find(kind.label, lambda other: other if other.roofline == kind.roofline else None) or kind
    latest = dict(list((saved.timings | kind.timings).items())[-_MAX_TIMINGS:])
    _KINDS.save(kind.label, kind.roofline, replace(kind, timings=latest))
