"""One rank's part of a model's tensors, and what it takes to make all parts act as one model."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fxsplit._compat import torch_private as private
from fxsplit.capture.tracing import named_tensors
from fxsplit.errors import FxsplitError
from fxsplit.ranks.engine import Values, with_gradients
from fxsplit.ranks.study import MeshPlan
from fxsplit.weights import Weights

Tensors = dict[str, torch.Tensor]

_IN_A_PIPELINE = "_fxsplit_in_a_pipeline"


class _Holder(nn.Module):
    """Holds this rank's tensors of one of the model's modules, and passes a change of mode on to that module."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.training, self._train = original.training, original.train

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._train(mode)
        return self

    def forward(self, work: Callable[[], Any]) -> Any:
        """``fully_shard`` makes the weights whole around a call, and scatters their gradients in its backward."""
        return work()


class Part:
    """A weight that several stages use has a copy in each. The copies get the same gradient, and so stay equal."""

    def __init__(
        self, model: nn.Module, source: Weights | None, plan: MeshPlan, mesh: DeviceMesh, device: torch.device
    ) -> None:
        self._model, self._plan, self._mesh, self._device = model, plan, mesh, device
        self._stage = mesh.get_local_rank("pp")
        values = ((tensor, self._read(name, tensor, source)) for name, tensor in named_tensors(model))
        self.tree = _tree(model, {tensor: value for tensor, value in values if value is not None})
        # Every rank must make every group, in the same order.
        self._ties: dict[tuple[int, ...], Any] = {
            stages: dist.new_subgroups_by_enumeration(mesh.mesh[list(stages)].flatten(1).T.tolist())[0]
            for stages in sorted(set(plan.holders.values()))
            if len(stages) > 1
        }
        if plan.mesh.sharded:
            fully_shard(self.tree, mesh=mesh["dp"], reshard_after_forward=False)
        if plan.mesh.pp > 1:
            private.before_clipping(_refuse_one_stages_norm)
            for parameter in self.tree.parameters():
                vars(parameter)[_IN_A_PIPELINE] = True

    def call(self, run: Callable[[Tensors], Values], trained: Collection[str], written: Iterable[str]) -> Values:
        """Call ``run`` with this rank's tensors, detached. The gradients that it leaves in them go to the parameters.

        Only this call's gradients are combined over the ranks, so calls accumulate.
        """
        results = Values()

        def step() -> torch.Tensor:
            parameters = {name: _local(each) for name, each in self.tree.named_parameters()}
            detached = {name: each.detach().requires_grad_(name in trained) for name, each in parameters.items()}
            results.update(run(detached | dict(self.tree.named_buffers(remove_duplicate=False))))
            names = [name for name in self._plan.holders if name in trained and name in parameters]
            gradients = {name: _take_gradient(detached[name]) for name in names if parameters[name].requires_grad}
            self._combine(gradients)
            return with_gradients([parameters[name] for name in gradients], list(gradients.values()), self._device)

        if (anchor := self.tree(step)).requires_grad:
            anchor.backward()
        elif isinstance(self.tree, FSDPModule):
            self.tree.reshard()
        # As in DDP, the first replica's running statistics are the ones that count.
        for name in written if self._plan.mesh.dp > 1 else ():
            if self._stage in self._plan.holders[name]:
                dist.broadcast(self.tree.get_buffer(name), group=self._mesh.get_group("dp"), group_src=0)
        return results

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> torch.Tensor:
        gradients = {name: _local(each.grad) for name, each in self.tree.named_parameters() if each.grad is not None}
        counted = [each for name, each in gradients.items() if self._is_first_copy(name) and each.numel()]
        power, op = (1, dist.ReduceOp.MAX) if math.isinf(norm_type) else (norm_type, dist.ReduceOp.SUM)
        total = nn.utils.get_total_norm(counted, norm_type).to(self._device, torch.float64).pow(power)
        dist.all_reduce(total, op)
        norm = total.pow(1 / power).float()
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients.values():
            gradient.mul_(scale)
        return norm

    def full_state_dict(self, *, keep: bool) -> Tensors:
        """One tensor at a time, so that the devices need little room."""
        whole = {}
        for name, like in named_tensors(self._model):
            first, tensor = self._plan.holders[name][0], torch.empty(like.shape, dtype=like.dtype, device=self._device)
            if self._stage == first:
                own = operator.attrgetter(name)(self.tree).detach()
                tensor.copy_(own.full_tensor() if isinstance(own, DTensor) else own)
            dist.broadcast(tensor, group=self._mesh.get_group("pp"), group_src=first)
            if keep:
                whole[id(like)] = tensor.cpu()
        state = self._model.state_dict(keep_vars=True)
        return {key: whole[id(each)] for key, each in state.items() if id(each) in whole}

    def _read(self, name: str, like: torch.Tensor, source: Weights | None) -> torch.Tensor | None:
        """This rank's shard of a tensor, if its stage holds that. Every rank must call this for every tensor."""
        is_held = self._stage in self._plan.holders[name]
        if source is not None and name in source.stored:
            value = source.read(name, self._device).contiguous() if is_held else like
        else:
            # What no checkpoint gives comes from rank 0, since each rank may have seeded its own initialisation.
            value = source.read(name) if source is not None and name in source else like.detach()
            value = value.to(self._device, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(value, src=0)
        if not (is_held and isinstance(like, nn.Parameter)):
            return value if is_held else None
        # An optimizer with foreach=True cannot mix tensors and DTensors, so what is not divided is a DTensor too.
        if self._plan.mesh.tp > 1:
            placement = Shard(self._plan.dims[name]) if name in self._plan.dims else Replicate()
            value = distribute_tensor(value, self._mesh["tp"], [placement], src_data_rank=None).clone()
        return nn.Parameter(value, like.requires_grad)

    def _combine(self, gradients: Tensors) -> None:
        """Sum over the stages that share a weight, and average over replicas unless ``fully_shard`` will."""
        for name, gradient in gradients.items():
            if group := self._ties.get(self._plan.holders[name]):
                dist.all_reduce(gradient, group=group)
        if (replicas := self._plan.mesh.dp) > 1 and not self._plan.mesh.sharded:
            group = self._mesh.get_group("dp")
            pending = [dist.all_reduce(each.div_(replicas), group=group, async_op=True) for each in gradients.values()]
            for work in pending:
                work.wait()

    def _is_first_copy(self, name: str) -> bool:
        is_divided = {"dp": self._plan.mesh.sharded, "tp": name in self._plan.dims}
        copies = (self._mesh.get_local_rank(axis) for axis, divided in is_divided.items() if not divided)
        return self._stage == self._plan.holders[name][0] and not any(copies)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _take_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A stage may hold a shared weight and not use it in this call."""
    gradient, tensor.grad = tensor.grad, None
    return torch.zeros_like(tensor) if gradient is None else gradient.contiguous()


def _refuse_one_stages_norm(parameters: Iterable[torch.Tensor]) -> None:
    if any(_IN_A_PIPELINE in vars(each) for each in parameters):
        raise FxsplitError(
            "torch.nn.utils.clip_grad_norm_ sees only this rank's stage, so its norm would be too small. "
            "Call model.clip_grad_norm_(max_norm) on every rank."
        )


def _tree(model: nn.Module, held: dict[torch.Tensor, torch.Tensor]) -> nn.Module:
    """``held`` under the model's own paths. A tied tensor has all its names, and so the same first one on any rank."""
    tree, saved = _Holder(model), model.state_dict(keep_vars=True)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        if (value := held.get(tensor)) is not None:
            *parents, member = name.split(".")
            owner: nn.Module = tree
            for depth, parent in enumerate(parents, 1):
                if not hasattr(owner, parent):
                    owner.add_module(parent, _Holder(model.get_submodule(".".join(parents[:depth]))))
                owner = owner.get_submodule(parent)
            is_parameter = isinstance(value, nn.Parameter)
            setattr(owner, member, value if is_parameter else nn.Buffer(value, persistent=name in saved))
    return tree
