"""The public functions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch import nn

from cost_models.catalogue import CatalogueError
from fxsplit import api
from fxsplit.backends.names import parse_devices
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.frontend.split import split_of
from fxsplit.options import load_catalogue
from fxsplit.ranks.agreement import agreed_example
from fxsplit.ranks.mesh import Rank, Topology
from fxsplit.ranks.mesh_options import MeshSettings, parse_mesh_options
from fxsplit.ranks.model import MeshModel
from fxsplit.ranks.report import MeshReport
from fxsplit.ranks.retired import is_retired
from fxsplit.ranks.study import MeshPlan, Study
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
    # Whatever can fail comes before the first change to the model.
    with contextlib.ExitStack() as opened:
        with world.together():
            parsed = parse_mesh_options(model, options, str(world.device), world.size)
            inputs = api.example_inputs(model, example_args, example_kwargs)
            _check_model(model, has_source=weights is not None)
            source = None if weights is None else opened.enter_context(Weights.open(model, weights))
        inputs = agreed_example(world, model, parsed, inputs)
        with world.together():
            study = Study(model, inputs, parsed)
        planned = _plan_together(world, study)
    return MeshModel(model, source, planned, parsed.own, world)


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
    **options: Unpack[MeshSettings],
) -> MeshPlan:
    """Plan in one process for a cluster that is only described. Pass the result to ``fxsplit.explain``.

    Args:
        devices: The cards of one node, such as ``"8x H100"``.
        link: What connects a node's cards, such as ``"nvlink"``. By default, PCIe.
        network: What connects the nodes. A node's cards share one such link.
    """
    known = load_catalogue(catalogue)
    if not (cards := [device.card for device in parse_devices(devices, known) if device.card]):
        raise FxsplitError('A described cluster is made of cards from the catalogue, such as "8x H100".')
    if not (isinstance(nodes, int) and 1 <= nodes * len(cards) <= MAX_DESCRIBED_DEVICES):
        raise FxsplitError(f"A cluster has 1 to {MAX_DESCRIBED_DEVICES:,} devices; got {nodes!r} x {len(cards)}.")
    kinds = list(dict.fromkeys(cards))
    try:
        inside = min((known.link(link, a, b) for a in kinds for b in kinds), key=lambda each: each.bytes_per_s)
        between = known.link(network, cards[0], cards[0])
    except CatalogueError as error:
        raise FxsplitError(str(error)) from None
    parsed = [parse_mesh_options(model, options, card.key, nodes * len(cards), known) for card in kinds]
    studies = [Study(model, api.example_inputs(model, example_args, example_kwargs), each) for each in parsed]
    capacities = [study.capacity_bytes() for study in studies]
    ranks = tuple(Rank(at, kind, capacities[kind]) for at in range(nodes) for kind in map(kinds.index, cards))
    return studies[0].plan([study.problems for study in studies], Topology(ranks, inside, between, estimated=True))


def _check_model(model: nn.Module, *, has_source: bool) -> None:
    if isinstance(model, MeshModel) or any(map(is_retired, model.parameters())) or any(map(split_of, model.modules())):
        raise FxsplitError("This model has already been compiled. Build it again, and compile the new one.")
    if not has_source and (empty := next((name for name, tensor in named_tensors(model) if tensor.is_meta), None)):
        raise FxsplitError(f"{empty} is on the meta device and has no values. Pass weights= with a checkpoint.")


def _plan_together(world: World, study: Study) -> MeshPlan:
    """Every rank has measured its own device. Rank 0 gets the measurements of one rank of each speed, and solves."""
    nodes = world.nodes()
    inside = world.probe_link(max(rank for rank, node in enumerate(nodes) if node == 0))
    between = world.probe_link(nodes.index(min(max(nodes), 1)))
    sharing = nodes.count(nodes[world.rank]) if world.device.type == "cpu" else 1
    own = study.time_s, study.capacity_bytes(sharing, world.probe_group_bytes())
    times_s, capacities = zip(*world.gather(own), strict=True)
    fastest_of_kind: list[int] = []
    kinds = {}
    for rank in sorted(range(world.size), key=times_s.__getitem__):
        if not fastest_of_kind or times_s[rank] > (1 + _ALIKE) * times_s[fastest_of_kind[-1]]:
            fastest_of_kind.append(rank)
        kinds[rank] = len(fastest_of_kind) - 1
    ranks = tuple(Rank(nodes[rank], kinds[rank], capacities[rank]) for rank in range(world.size))
    return world.on_first(
        lambda measured: study.plan([measured[rank] for rank in fastest_of_kind], Topology(ranks, inside, between)),
        study.problems if world.rank in fastest_of_kind else None,
    )


api.explain.register(MeshPlan, MeshReport)
api.explain.register(MeshModel, MeshModel.explain)
api.train_step.register(MeshModel, MeshModel.train_step)
api.clip_grad_norm_.register(MeshModel, MeshModel.clip_grad_norm_)
