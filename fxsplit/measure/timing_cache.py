"""Timings kept on disk, in one file for each kind of device."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import platformdirs
import torch
from pydantic import Field, TypeAdapter, ValidationError

from cost_models.compute import Roofline
from fxsplit.files import write_atomically

#: Two calibrations this close are of the same kind of device, in the same condition.
_TOLERANCE = 0.08
#: The same, for devices that can only be timed with the host's clock.
_NOISY_TOLERANCE = 0.3
_MAX_TIMINGS = 20_000
_MAX_KINDS = 32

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


def load_kind(calibrated: Kind) -> Kind:
    """What is known of devices like this one. A damaged file is deleted, and one for another speed passed over."""
    for path in _files(calibrated.label):
        if (kind := _read(path)) and kind.matches(calibrated):
            return kind
    return calibrated


def save_kind(kind: Kind) -> None:
    """Add to what other processes have saved. A cache that cannot be written only costs time."""
    path = _folder() / f"{_digest(kind.label)}-{_digest(astuple(kind.roofline))}.json"
    timings = (saved.timings if (saved := _read(path)) else {}) | kind.timings
    latest = replace(kind, timings=dict(list(timings.items())[-_MAX_TIMINGS:]))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _FORMAT.dump_json(latest).decode())
        for old in _files(kind.label)[_MAX_KINDS:]:
            old.unlink()


def _folder() -> Path:
    return Path(os.environ.get("FXSPLIT_CACHE_DIR") or platformdirs.user_cache_dir("fxsplit")).expanduser()


def _digest(value: object) -> str:
    return hashlib.sha256(f"{torch.__version__} {value}".encode()).hexdigest()[:12]


def _files(label: str) -> list[Path]:
    """The latest first."""
    with contextlib.suppress(OSError):
        return sorted(_folder().glob(f"{_digest(label)}-*.json"), key=lambda path: -path.stat().st_mtime)
    return []


def _read(path: Path) -> Kind | None:
    with contextlib.suppress(OSError):
        try:
            kind = _FORMAT.validate_json(path.read_bytes())
            if all(0 < figure < math.inf for figure in astuple(kind.roofline)):
                return kind
        except ValidationError:
            pass
        path.unlink()
    return None
