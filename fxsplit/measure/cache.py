"""Timings kept on disk, in one file for each kind of device."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import platformdirs
import torch
from pydantic import Field, TypeAdapter, ValidationError

from cost_models.compute import Roofline
from fxsplit.files import write_atomically

#: Two calibrations this close are of the same kind of device, in the same condition.
_TOLERANCE = 0.08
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
    timings: dict[str, Timing] = field(default_factory=dict)

    def matches(self, label: str, roofline: Roofline) -> bool:
        # A calibration of memory traffic varies several times more than one of arithmetic.
        return (
            label == self.label
            and abs(self.roofline.flops_per_s / roofline.flops_per_s - 1) <= _TOLERANCE
            and abs(self.roofline.bytes_per_s / roofline.bytes_per_s - 1) <= 4 * _TOLERANCE
        )


_FORMAT = TypeAdapter(Kind)


def load_kind(label: str, roofline: Roofline) -> Kind:
    """What is known of devices like this one. A damaged file is deleted, and one for another speed passed over."""
    for path in _files(label):
        if (kind := _read(path)) and kind.matches(label, roofline):
            return kind
    return Kind(label, roofline)


def save_kind(kind: Kind) -> None:
    """Add to what other processes have saved. A cache that cannot be written only costs time."""
    path = _folder() / f"{_digest(kind.label)}-{_digest(astuple(kind.roofline))}.json"
    timings = (saved.timings if (saved := _read(path)) else {}) | kind.timings
    latest = Kind(kind.label, kind.roofline, dict(list(timings.items())[-_MAX_TIMINGS:]))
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
            return _FORMAT.validate_json(path.read_bytes())
        except ValidationError:
            path.unlink()
    return None
