"""The public functions."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from cost_models.catalogue import CatalogueError
from fxsplit import api
from fxsplit.backends.names import parse_devices
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.frontend.split import split_of
from fxsplit.options import load_catalogue
from fxsplit.ranks.mesh import AXES, Rank, Topology
from fxsplit.ranks.mesh_options import MeshOptions, MeshSettings, parse_mesh_options
from fxsplit.ranks.mesh_plan import MeshPlan
from fxsplit.ranks.model import MeshModel
from fxsplit.ranks.part import Part
from fxsplit.ranks.report import MeshReport
from fxsplit.ranks.retired import is_retired, retire
from fxsplit.ranks.study import Study
from fxsplit.ranks.world import World
from fxsplit.weights import Source, Weights

MAX_DESCRIBED_DEVICES = 1024
#: Ranks whose measured times differ by less than this share are equal, so that noise does not move a cut.
_ALIKE = 0.15


def compile(
    model: nn.Module,
    /,
    example_args: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    mesh: Mapping[str, int] | str | None = None,
    weights: Source | None = None,
    **options: Unpack[MeshSettings],
) -> MeshModel:
    """Divide ``model`` among the ranks of a ``torchrun`` job, and return this rank's part. Every rank must call it.

    All start from rank 0's weights. ``model`` itself is left on the meta device, so build the optimizer afterwards.

    Args:
        example_args: Inputs like one replica's batch.
        mesh: Such as ``{"pp": 2, "dp": 2, "tp": 2}``. By default, the one that fits and takes most samples a second.
        weights: For a model built on ``meta``, as in ``fxsplit.compile``. A rank reads only its own stage's tensors.
        tensor_parallel: The layers that ``tp`` divides, or modules that hold them. By default, all that it can.
        data_parallel: ``"sharded"``, ``"replicated"``, or ``"auto"`` for the faster that fits.
        max_memory: Such as ``"20GiB"``, for each rank. By default, what is free less 5%.

    ``microbatches``, ``split_at``, ``keep_together``, ``optimizer`` and ``recompute`` are as in ``fxsplit.compile``.
    """
    world = World.join()

    def check() -> tuple[MeshOptions, Inputs, Weights | None]:
        parsed = parse_mesh_options(model, mesh, options, str(world.device), world.size)
        return parsed, _example(model, example_args, example_kwargs), _open(model, weights, opened)

    # Whatever can fail comes before the first change to the model.
    with contextlib.ExitStack() as opened:
        parsed, inputs, source = world.together(check)
        inputs = _like_the_first_ranks(world, model, parsed, inputs)
        study = world.together(lambda: Study(model, inputs, parsed, world.size))
        planned = _plan_together(world, study, parsed)
    sizes = tuple(getattr(planned.mesh, axis) for axis in AXES)
    device_mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=AXES)
    part = Part(model, planned, device_mesh, world.device, _reader(model, source, world))
    retire(model)
    return MeshModel(model, part, planned, parsed.own, world, device_mesh)


def plan(
    model: nn.Module,
    /,
    example_args: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    devices: str | Sequence[str],
    nodes: int = 1,
    link: str | None = None,
    network: str = "ethernet-100g",
    catalogue: str | os.PathLike[str] | None = None,
    mesh: Mapping[str, int] | str | None = None,
    **options: Unpack[MeshSettings],
) -> MeshPlan:
    """Plan in one process for a cluster that is only described. Pass the result to ``fxsplit.explain``.

    Args:
        devices: The cards of one node, such as ``"8x H100"``.
        link: What connects a node's cards, such as ``"nvlink"``. By default, PCIe.
        network: What connects the nodes. A node's cards share one such link.
    """
    known = load_catalogue(catalogue)
    node = parse_devices(devices, known)
    cards = [device.card for device in node if device.card]
    if not cards:
        raise FxsplitError('A described cluster is made of cards from the catalogue, such as "8x H100".')
    if not (isinstance(nodes, int) and 1 <= nodes * len(cards) <= MAX_DESCRIBED_DEVICES):
        raise FxsplitError(
            f"A described cluster has 1 to {MAX_DESCRIBED_DEVICES:,} devices; got {nodes!r} x {len(cards)}."
        )
    kinds = list(dict.fromkeys(cards))
    try:
        links = [known.link(link, a, b) for a in kinds for b in kinds]
        between = known.link(network, cards[0], cards[0])
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    parsed = [parse_mesh_options(model, mesh, options, card.key, nodes * len(cards), known) for card in kinds]
    inputs = _example(model, example_args, example_kwargs)
    studies = [Study(model, inputs, each, nodes * len(cards)) for each in parsed]
    capacities = [_capacity_bytes(each) for each in parsed]
    ranks = (Rank(at, kind, capacities[kind]) for at in range(nodes) for kind in map(kinds.index, cards))
    topology = Topology(tuple(ranks), min(links, key=lambda each: each.bytes_per_s), between, estimated=True)
    return studies[0].plan([study.problems for study in studies], topology)


def _example(model: nn.Module, args: Any, kwargs: Any) -> Inputs:
    if (inputs := api.example_inputs(model, args, kwargs)) is None:
        raise FxsplitError("A plan is for inputs of a certain size. Pass example_args or example_kwargs.")
    return inputs


def _open(model: nn.Module, source: Source | None, opened: contextlib.ExitStack) -> Weights | None:
    if isinstance(model, MeshModel) or any(map(is_retired, model.parameters())) or any(map(split_of, model.modules())):
        raise FxsplitError("This model has already been compiled. Build it again, and compile the new one.")
    if source is not None:
        return opened.enter_context(Weights.open(model, source))
    if empty := next((name for name, tensor in named_tensors(model) if tensor.is_meta), None):
        raise FxsplitError(f"{empty} is on the meta device and has no values. Pass weights= with a checkpoint.")
    return None


def _like_the_first_ranks(world: World, model: nn.Module, options: MeshOptions, inputs: Inputs) -> Inputs:
    """The ranks must have one model and one set of options. Their examples may differ in size."""
    tensors = [(name, each.shape, each.dtype, each.requires_grad) for name, each in named_tensors(model)]
    own = options.own
    settings = options.mesh, options.tensor_parallel, options.data_parallel, own.microbatches, own.split_at
    summary = hashlib.sha256(str((tensors, settings, model.training, inputs.names())).encode()).hexdigest()
    summaries, shapes = zip(*world.gather((summary, inputs.shapes)), strict=True)
    if other := next((rank for rank, each in enumerate(summaries) if each != summaries[0]), None):
        raise FxsplitError(f"Ranks 0 and {other} have different models, inputs or options. Compile the same on all.")
    pairs = zip(inputs.tensors, shapes[0], strict=True)
    alike = [each if each.shape == shape else each.new_empty(shape, device="meta") for each, shape in pairs]
    return Inputs.of(*inputs.replace_tensors(alike))


def _plan_together(world: World, study: Study, options: MeshOptions) -> MeshPlan:
    """Every rank has measured its own device. Rank 0 hears from one rank of each speed, and solves."""
    nodes = world.nodes()
    neighbours = [rank for rank, node in enumerate(nodes) if node == 0]
    inside = world.probe_link(neighbours[-1] or None)
    between = world.probe_link(nodes.index(1) if 1 in nodes else None)
    sharing = 1 if options.own.devices[0].is_accelerator else nodes.count(nodes[world.rank])
    buffers_bytes = world.probe_group_bytes() * max(mesh.process_groups for mesh in study.meshes)
    capacity_bytes = _capacity_bytes(options, sharing, buffers_bytes)
    times_s, capacities = zip(*world.gather((study.time_s, capacity_bytes)), strict=True)
    speakers: list[int] = []
    kinds = {}
    for rank in sorted(range(world.size), key=times_s.__getitem__):
        if not speakers or times_s[rank] > (1 + _ALIKE) * times_s[speakers[-1]]:
            speakers.append(rank)
        kinds[rank] = len(speakers) - 1
    ranks = tuple(Rank(nodes[rank], kinds[rank], capacities[rank]) for rank in range(world.size))
    return world.on_first(
        lambda measured: study.plan([measured[rank] for rank in speakers], Topology(ranks, inside, between)),
        study.problems if world.rank in speakers else None,
    )


def _capacity_bytes(options: MeshOptions, sharing: int = 1, buffers_bytes: int = 0) -> int:
    """What a rank may plan with, if ``sharing`` ranks use its memory and process groups will take ``buffers_bytes``."""
    (device,) = options.own.devices
    usable = device.less_reserve(max(device.free_bytes() / sharing - buffers_bytes, 0))
    return int(min(options.own.max_memory.get(device.name, usable), usable))


def _reader(model: nn.Module, source: Weights | None, world: World) -> Callable[[str, bool], torch.Tensor | None]:
    """What no checkpoint gives comes from rank 0, since each rank may have seeded its own initialisation."""
    tensors = dict(named_tensors(model))

    def read(name: str, wanted: bool) -> torch.Tensor | None:
        if source is not None and name in source.stored:
            return source.read(name, world.device).contiguous() if wanted else None
        value = source.read(name) if source is not None and name in source else tensors[name].detach()
        value = value.to(world.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(value, src=0)
        return value if wanted else None

    return read


api.explain.register(MeshPlan, MeshReport)
api.explain.register(MeshModel, MeshModel.explain)
api.train_step.register(MeshModel, MeshModel.train_step)
api.clip_grad_norm_.register(MeshModel, MeshModel.clip_grad_norm_)
