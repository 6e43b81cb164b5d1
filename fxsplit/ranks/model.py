"""What ``fxsplit.distributed.compile`` returns."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.fx import Node

from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import info
from fxsplit.capture.program_cache import ProgramCache
from fxsplit.capture.sizes import Shapes
from fxsplit.capture.tracing import Capture, capture
from fxsplit.errors import FxsplitError, warn
from fxsplit.frontend.training import LossFunction, loss_from
from fxsplit.options import Options
from fxsplit.passes.simplify import simplified
from fxsplit.plans import LastCall
from fxsplit.ranks import sharded_checkpoints
from fxsplit.ranks.agreement import Announcement, batch_checksum, check_calls, checksum
from fxsplit.ranks.engine import Engine, Values
from fxsplit.ranks.limits import NO_CACHE, for_ranks, needs_a_graph
from fxsplit.ranks.part import Part
from fxsplit.ranks.rank_program import RankProgram
from fxsplit.ranks.report import MeshReport
from fxsplit.ranks.retired import retire
from fxsplit.ranks.sharded_checkpoints import Folder
from fxsplit.ranks.study import MeshPlan
from fxsplit.ranks.world import World
from fxsplit.runtime.draws import new_seed
from fxsplit.weights import Weights

#: Each engine keeps buffers for all that it receives in a step.
_MAX_ENGINES = 3


class MeshModel(nn.Module):
    """One rank's part of a model, with its parameters under their own names. Every rank must make every call.

    Attributes:
        dp_rank: Which of the ``dp_size`` replicas this rank belongs to. A replica's ranks pass the same batch.
    """

    _model: nn.Module

    def __init__(
        self, model: nn.Module, source: Weights | None, plan: MeshPlan, options: Options, world: World
    ) -> None:
        super().__init__()
        axes, sizes = zip(*plan.mesh.sizes.items(), strict=True)
        self._mesh = init_device_mesh(world.device.type, sizes, mesh_dim_names=axes)
        self.training, self.dp_rank, self.dp_size = model.training, self._mesh.get_local_rank("dp"), plan.mesh.dp
        self._plan, self._options, self._world = plan, options, world
        self._part = Part(model, source, plan, self._mesh, world.device)
        retire(model)
        # The whole model, now on meta, is only traced, and must not become a submodule.
        vars(self).update({table: vars(self._part.tree)[table] for table in private.STATE_TABLES}, _model=model)
        self._frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
        self._programs: defaultdict[Callable[..., Any], ProgramCache] = defaultdict(ProgramCache)
        self._engines: dict[tuple[RankProgram, Shapes], Engine] = {}
        self._last_call: LastCall | None = None
        self._forward = lambda *args, **kwargs: model(*args, **kwargs)
        self._loss = lambda args, kwargs, target, loss_fn: loss_from(model(*args, **kwargs), target, loss_fn)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's results for this replica's batch, on each of its ranks. Backward through them raises."""
        inputs, whole = Inputs.of(args, kwargs), Values()
        # Buffers that last from call to call must not be made in inference mode.
        with self._world.current(), torch.inference_mode(False), torch.no_grad():
            engine, results = self._call(self._forward, inputs)
            program = engine.own.program
            for node in program.output.all_input_nodes:
                result = torch.empty(engine.batch.shape(node), dtype=info(node).dtype, device=self._world.device)
                if engine.own.is_last:
                    result.copy_(results[node])
                dist.broadcast(result, group=self._mesh.get_group("pp"), group_src=self._plan.mesh.pp - 1)
                whole[node] = result.to(inputs.device)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs.tensors, *self.parameters())):
            # Without this, a loss that has other terms too would train only those.
            zero = torch.zeros((), device=inputs.device, requires_grad=True)
            zero.register_hook(_refuse_backward)
            for result in filter(torch.is_floating_point, whole.values()):
                result.add_(zero)
        leaves = program.returned
        return program.results.build([whole[at] if isinstance(at, Node) else engine.batch.size(at) for at in leaves])

    def train_step(
        self, *args: Any, target: Any = None, loss_fn: LossFunction | None = None, **kwargs: Any
    ) -> torch.Tensor:
        """``loss_fn(model(*args, **kwargs), target).backward()``, averaged over the replicas. Every rank gets the loss.

        Without ``loss_fn``, the model's own result is the loss, or has it as ``loss``. Gradients accumulate.
        """
        inputs = Inputs.of((args, kwargs, target, loss_fn), {})
        with self._world.current():
            engine, results = self._call(self._loss, inputs)
            (node,) = engine.own.program.output.all_input_nodes
            total = torch.zeros(engine.batch.shape(node), dtype=torch.float64, device=self._world.device)
            if engine.own.is_last and self._mesh.get_local_rank("tp") == 0:
                total += results[node]
            dist.all_reduce(total)
        return (total / self.dp_size).to(inputs.device, info(node).dtype)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """``torch.nn.utils.clip_grad_norm_`` over the whole model. Every rank gets the norm before clipping."""
        with self._world.current(), torch.no_grad():
            return self._part.clip_grad_norm_(max_norm, float(norm_type))

    def full_state_dict(self, *, rank0_only: bool = False) -> dict[str, torch.Tensor]:
        """The plain model's ``state_dict``, on the CPU. With ``rank0_only``, other ranks get an empty one."""
        with self._world.current():
            return self._part.full_state_dict(keep=not rank0_only or self._world.rank == 0)

    def save_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the weights and the optimizer's state with ``torch.distributed.checkpoint``, for any mesh to load."""
        sharded_checkpoints.save(self, optimizer, folder, self._world)

    def load_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Resume from ``save_checkpoint``. Each rank reads only its own part."""
        sharded_checkpoints.load(self, optimizer, folder, self._world)

    def explain(self) -> MeshReport:
        return MeshReport(self._plan, self._last_call)

    def train(self, mode: bool = True) -> Self:
        self.training = self._part.tree.train(mode).training
        return self

    def _call(self, function: Callable[..., Any], inputs: Inputs) -> tuple[Engine, Values]:
        """Every call starts with one small exchange, so that a fault on any rank raises on all."""
        with self._world.together() as announced:
            own = self._find_program(function, inputs)
            if function is self._loss:
                self._check_training(own)
            key, work = (own, inputs.shapes), checksum(self.training, sorted(own.trained), own.written)
            batch = batch_checksum(inputs, self._world.device) if self.dp_size < self._world.size else 0
            announced.append(Announcement(work, batch, new_seed() if own.is_random else 0, key not in self._engines))
        replicas = self._mesh.mesh.transpose(0, 1).flatten(1).tolist()
        check_calls(announced, replicas)
        peers = [announced[rank] for rank in replicas[self.dp_rank]]
        engine = Engine(own, inputs.tensors) if any(peer.needs_engine for peer in peers) else self._engines.pop(key)
        self._engines = dict([*self._engines.items(), (key, engine)][-_MAX_ENGINES:])
        self._last_call = LastCall("graph", engine.count)
        run = functools.partial(engine.run, inputs.tensors, hash((peers[0].seed, self.dp_rank)))
        return engine, self._part.call(run, own.trained, own.written)

    def _find_program(self, function: Callable[..., Any], inputs: Inputs) -> RankProgram:
        def trace(inputs: Inputs, earlier: Sequence[Shapes]) -> Capture:
            return capture(self._model, function, inputs, self._world.device, earlier=earlier)

        if inputs.packing.kinds or any(leaf is NO_CACHE for leaf in inputs.leaves):
            raise FxsplitError("The call takes a KV cache, which ranks do not keep. Pass the whole sequence instead.")
        holders = ((path, vars(each)) for path, each in self.named_modules() if path)
        if path := next((path for path, held in holders if any(held[table] for table in private.HOOK_TABLES)), None):
            raise FxsplitError(
                f"A hook on {path} would never run: ranks run a graph. Hook a parameter, or return the tensor."
            )
        entry = self._programs[function].lookup(inputs, trace)
        if not entry.signature and not inputs.opaque:
            # The cache has given up tracing, and ranks have no eager mode to fall back on.
            warn(f"The model {entry.reason}, and is traced again each time. Pass numbers that change as tensors.")
            del self._programs[function]
            entry = self._programs[function].lookup(inputs, trace)
        if entry.program is None:
            raise needs_a_graph(entry.reason)
        if RankProgram not in entry.built:
            program = simplified(for_ranks(entry.program, self._model))
            entry.built[RankProgram] = RankProgram(program, self._plan, self._options, self._mesh)
        if entry.effects:
            entry.effects(*inputs.tensors)
        return entry.built[RankProgram]

    def _check_training(self, own: RankProgram) -> None:
        if not own.trained:
            raise FxsplitError(
                "train_step needs a loss with a gradient. Call it outside torch.no_grad(), with a trainable parameter."
            )
        if thawed := [name for name, each in self.named_parameters() if each.requires_grad and name in self._frozen]:
            raise FxsplitError(
                f"{thawed[0]} was frozen when the model was compiled. Freeze it after compiling instead."
            )


def _refuse_backward(_: torch.Tensor) -> None:
    raise FxsplitError(
        "Ranks give no gradient through the results of model(...). Train with model.train_step(..., loss_fn=...), "
        "or call the model under torch.no_grad()."
    )
