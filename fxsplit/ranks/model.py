"""What ``fxsplit.distributed.compile`` returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Node

from fxsplit._compat import torch_private as private
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import info
from fxsplit.errors import FxsplitError
from fxsplit.frontend.training import LossFunction, loss_from
from fxsplit.options import Options
from fxsplit.plans import LastCall
from fxsplit.ranks import sharded_checkpoints
from fxsplit.ranks.calls import Calls, RankProgram
from fxsplit.ranks.engine import RankContext, Values
from fxsplit.ranks.mesh_plan import MeshPlan
from fxsplit.ranks.part import Part, Tensors, local
from fxsplit.ranks.report import MeshReport
from fxsplit.ranks.world import World


class MeshModel(nn.Module):
    """One rank's part of a model, with its parameters under their own names. Every rank must make every call.

    Attributes:
        dp_rank: Which of the ``dp_size`` replicas this rank belongs to. A replica's ranks pass the same batch.
    """

    def __init__(
        self, model: nn.Module, part: Part, plan: MeshPlan, options: Options, world: World, mesh: DeviceMesh
    ) -> None:
        super().__init__()
        self.training = model.training
        self.dp_rank, self.dp_size = mesh.get_local_rank("dp"), plan.mesh.dp
        self._part, self._plan, self._world, self._mesh = part, plan, world, mesh
        self._calls = Calls(model, plan, options, world, mesh)
        self._last_call: LastCall | None = None
        self._frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
        # The whole model, now on meta, is only traced, and must not become a submodule.
        self._model: nn.Module
        vars(self)["_model"] = model
        vars(self).update({table: vars(part.tree)[table] for table in private.STATE_TABLES})

        def with_loss(args: tuple[Any, ...], kwargs: dict[str, Any], target: Any, loss_fn: LossFunction | None) -> Any:
            return loss_from(model(*args, **kwargs), target, loss_fn)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        self._with_loss, self._forward = with_loss, forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's results for this replica's batch, on each of its ranks. They have no gradient."""
        inputs = Inputs.of(args, kwargs)
        # Buffers that last from call to call must not be made in inference mode.
        with self._world.current(), torch.inference_mode(False), torch.no_grad():
            compiled, context, run = self._begin(self._forward, inputs)
            results = self._part.evaluate(run)
            self._part.share_buffers(compiled.written)
            nodes = compiled.program.output.all_input_nodes
            whole = {node: self._from_last_stage(node, results, context).to(inputs.device) for node in nodes}
        leaves: Any = compiled.program.output.args[0]
        return compiled.program.results.build(
            [whole[leaf] if isinstance(leaf, Node) else context.size(leaf) for leaf in leaves]
        )

    def train_step(
        self, *args: Any, target: Any = None, loss_fn: LossFunction | None = None, **kwargs: Any
    ) -> torch.Tensor:
        """``loss_fn(model(*args, **kwargs), target).backward()``, averaged over the replicas. Every rank gets the loss.

        Without ``loss_fn``, the model's own result is the loss, or has it as ``loss``. Gradients accumulate.
        """
        inputs = Inputs.of((args, kwargs, target, loss_fn), {})
        with self._world.current():
            compiled, context, run = self._begin(self._with_loss, inputs, self._check_training)
            (node,) = compiled.program.output.all_input_nodes
            results: Values = {}
            self._part.train(lambda tensors: results.update(run(tensors)), set(compiled.trained))
            self._part.share_buffers(compiled.written)
            total = torch.zeros(context.shape(node), dtype=torch.float64, device=self._world.device)
            if results and self._mesh.get_local_rank("tp") == 0:
                total += results[node]
            dist.all_reduce(total)
        return (total / self.dp_size).to(inputs.device, info(node).dtype)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """``torch.nn.utils.clip_grad_norm_`` over the whole model. Every rank gets the norm before clipping."""
        with self._world.current(), torch.no_grad():
            norm = self._part.gradient_norm(float(norm_type))
            scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for parameter in self.parameters():
                if parameter.grad is not None:
                    local(parameter.grad).mul_(scale)
        return norm

    def full_state_dict(self, *, rank0_only: bool = False) -> dict[str, torch.Tensor]:
        """The plain model's ``state_dict``, on the CPU. With ``rank0_only``, other ranks get an empty one."""
        with self._world.current():
            return self._part.full_state_dict(keep=not rank0_only or self._world.rank == 0)

    def save_checkpoint(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the weights and the optimizer's state with ``torch.distributed.checkpoint``, for any mesh to load."""
        with self._world.current():
            sharded_checkpoints.save(self, optimizer, folder, self._world)

    def load_checkpoint(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Resume from ``save_checkpoint``. Each rank reads only its own part."""
        with self._world.current():
            sharded_checkpoints.load(self, optimizer, folder, self._world)

    def explain(self) -> MeshReport:
        return MeshReport(self._plan, self._last_call)

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return super().train(mode)

    def _begin(
        self, function: Callable[..., Any], inputs: Inputs, check: Callable[[RankProgram], None] = lambda _: None
    ) -> tuple[RankProgram, RankContext, Callable[[Tensors], Values]]:
        compiled, engine, context = self._calls.begin(function, inputs, check)
        self._last_call = LastCall("graph", len(context.rows))
        program, device = compiled.program, self._world.device
        given = dict(zip(program.inputs, inputs.tensors, strict=True))

        def source(node: Node, tensors: Tensors) -> torch.Tensor:
            if (name := str(node.target)) in tensors and node not in given:
                return tensors[name]
            return (given[node] if node in given else program.tensors[name]).to(device)

        def run(tensors: Tensors) -> Values:
            # Autocast's casts are nodes of the graph.
            with private.without_autocast():
                return engine.run(context, {node: source(node, tensors) for node in compiled.stage.prelude.inputs})

        return compiled, context, run

    def _check_training(self, compiled: RankProgram) -> None:
        if not compiled.trained:
            raise FxsplitError(
                "train_step needs a loss with a gradient. Call it outside torch.no_grad(), with a trainable parameter."
            )
        thawed = (name for name, each in self.named_parameters() if each.requires_grad and name in self._frozen)
        if name := next(thawed, None):
            raise FxsplitError(f"{name} was frozen when the model was compiled. Freeze it after compiling instead.")

    def _from_last_stage(self, node: Node, results: Values, context: RankContext) -> torch.Tensor:
        result = torch.empty(context.shape(node), dtype=info(node).dtype, device=self._world.device)
        if results:
            result.copy_(results[node])
        dist.broadcast(result, group=self._mesh["pp"].get_group(), group_src=self._plan.mesh.pp - 1)
        return result
