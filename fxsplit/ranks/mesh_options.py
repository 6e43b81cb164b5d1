"""The options of a job, checked before any work is done."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypedDict

from torch import nn

from cost_models.catalogue import Catalogue
from fxsplit.backends.names import listed
from fxsplit.errors import FxsplitError
from fxsplit.options import Options, choice, module_path, parse_options
from fxsplit.ranks.mesh import Mesh, parse_meshes

_AS_IN_ONE_PROCESS = ("microbatches", "keep_together", "optimizer", "recompute")


class MeshSettings(TypedDict, total=False):
    """The options of ``compile`` and ``plan`` as users write them."""

    mesh: Mapping[str, int] | str | None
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
    """``MeshSettings`` for one model.

    Attributes:
        own: The options that ``fxsplit.compile`` has too, for this rank's device.
        meshes: Those that the settings allow. Of equally fast ones, the earlier is chosen.
        tensor_parallel: The paths of the modules whose layers ``tp`` divides; None for all that it can.
    """

    own: Options
    meshes: list[Mesh]
    tensor_parallel: list[str] | None


def parse_mesh_options(
    model: nn.Module, settings: MeshSettings, device: str, world_size: int, catalogue: Catalogue | None = None
) -> MeshOptions:
    if not isinstance(model, nn.Module):
        raise FxsplitError(f"fxsplit works on a torch.nn.Module; got {type(model).__name__}.")
    for name in settings.keys() - (known := MeshSettings.__annotations__):
        raise FxsplitError(f"fxsplit.distributed has no option {name}. It has {', '.join(known)}.")
    shared: Any = {name: value for name, value in settings.items() if name in _AS_IN_ONE_PROCESS}
    limits = {} if (limit := settings.get("max_memory")) is None else {device: limit}
    own = parse_options(model, shared | {"devices": device, "max_memory": limits}, catalogue)
    meshes = parse_meshes(settings.get("mesh"), world_size)
    if (cuts := settings.get("split_at")) is not None:
        own = replace(own, split_at=tuple(module_path(model, cut, "split_at") for cut in listed(cuts)))
        depths = " or ".join(map(str, sorted({mesh.pp for mesh in meshes})))
        if not (meshes := [mesh for mesh in meshes if mesh.pp == len(listed(cuts)) + 1]):
            raise FxsplitError(f"split_at={cuts!r} does not make the {depths} stages that the mesh can have.")
    shardings = _shardings(model, settings.get("data_parallel", "auto"))
    meshes = [replace(mesh, sharded=each) for mesh in meshes for each in (shardings if mesh.dp > 1 else [False])]
    layers = settings.get("tensor_parallel")
    paths = None if layers is None else [path for each in listed(layers) for path in _paths(model, each)]
    return MeshOptions(own, meshes, paths)


def _shardings(model: nn.Module, data_parallel: Any) -> list[bool]:
    """The values that ``Mesh.sharded`` may have."""
    asked = choice("data_parallel", data_parallel, ("auto", "sharded", "replicated"))
    scalar = next((f"{name}, a scalar" for name, each in model.named_parameters() if not each.dim()), "")
    fault = scalar or "parameters of several dtypes" * (len({each.dtype for each in model.parameters()}) > 1)
    if asked == "sharded" and fault:
        raise FxsplitError(f'fully_shard cannot shard {fault}. Use data_parallel="replicated".')
    return [True, False] if asked == "auto" and not fault else [asked == "sharded"]


def _paths(model: nn.Module, name: Any) -> list[str]:
    """A name may be a pattern, such as ``"layers.*.mlp"``."""
    matches = [path for path, _ in model.named_modules() if isinstance(name, str) and fnmatchcase(path, name)]
    return matches or [module_path(model, name, "tensor_parallel")]
