"""The options of a job, checked before any work is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypedDict

from torch import nn

from cost_models.catalogue import Catalogue
from fxsplit.backends.names import listed
from fxsplit.errors import FxsplitError
from fxsplit.options import Options, choice, module_path, parse_options
from fxsplit.ranks.mesh import Mesh, parse_mesh


class MeshSettings(TypedDict, total=False):
    """The options of ``compile`` and ``plan`` as users write them."""

    microbatches: int | Literal["auto"]
    tensor_parallel: str | Sequence[str] | None
    data_parallel: Literal["auto", "sharded", "replicated"]
    split_at: str | Sequence[str | int] | None
    keep_together: Sequence[str | type[nn.Module]] | None
    max_memory: str | int | None
    optimizer: Any
    recompute: bool | Literal["auto"]


@dataclass(frozen=True)
class MeshOptions:
    """
    Attributes:
        own: Those that one process has too, for this rank's device.
        tensor_parallel: The paths of the modules whose layers ``tp`` divides; None for all that it can.
    """

    own: Options
    mesh: Mesh | None
    tensor_parallel: tuple[str, ...] | None
    data_parallel: Literal["auto", "sharded", "replicated"]


def parse_mesh_options(
    model: nn.Module,
    mesh: Any,
    settings: MeshSettings,
    device: str,
    world_size: int,
    catalogue: Catalogue | None = None,
) -> MeshOptions:
    if not isinstance(model, nn.Module):
        raise FxsplitError(f"fxsplit works on a torch.nn.Module; got {type(model).__name__}.")
    for name in settings.keys() - MeshSettings.__annotations__.keys():
        raise FxsplitError(
            f"fxsplit.distributed has no option {name}. It has {', '.join(MeshSettings.__annotations__)}."
        )
    shared: Any = {name: settings[name] for name in settings.keys() & _AS_IN_ONE_PROCESS}  # type: ignore[literal-required]
    own = parse_options(model, shared | {"devices": device}, catalogue)
    if (limit := settings.get("max_memory")) is not None:
        limited = parse_options(model, {"devices": device, "max_memory": {own.devices[0].name: limit}}, catalogue)
        own = replace(own, max_memory=limited.max_memory)
    parsed = parse_mesh(mesh, world_size)
    if (cuts := settings.get("split_at")) is not None:
        own = replace(own, split_at=tuple(module_path(model, cut, "split_at") for cut in listed(cuts)))
        if parsed and parsed.pp != len(own.split_at or ()) + 1:
            raise FxsplitError(f"split_at={cuts!r} does not make the {parsed.pp} stages of the mesh {parsed}.")
    layers = settings.get("tensor_parallel")
    return MeshOptions(
        own=own,
        mesh=parsed,
        tensor_parallel=None
        if layers is None
        else tuple(path for each in listed(layers) for path in _paths(model, each)),
        data_parallel=choice("data_parallel", settings.get("data_parallel", "auto"), ("auto", "sharded", "replicated")),
    )


_AS_IN_ONE_PROCESS = {"microbatches", "keep_together", "optimizer", "recompute"}


def _paths(model: nn.Module, name: Any) -> list[str]:
    """A name may be a pattern, such as ``"layers.*.mlp"``."""
    matches = [path for path, _ in model.named_modules() if isinstance(name, str) and fnmatchcase(path, name)]
    return matches or [module_path(model, name, "tensor_parallel")]
