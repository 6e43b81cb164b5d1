"""One rank's part of a model's tensors, and what it takes to make all parts act as one model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fxsplit.capture.tracing import named_tensors
from fxsplit.ranks.given_gradients import deliver
from fxsplit.ranks.mesh_plan import MeshPlan

Tensors = dict[str, torch.Tensor]


class _Tree(nn.Module):
    """Has tensors under the model's own paths. Sharded ones are whole only during a call."""

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Part:
    """A weight that several stages use has a copy in each. The copies get the same gradient, and so stay equal.

    Args:
        read: Every rank calls it for each tensor in turn. It gives the whole value if the rank wants it.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: MeshPlan,
        mesh: DeviceMesh,
        device: torch.device,
        read: Callable[[str, bool], torch.Tensor | None],
    ) -> None:
        self._plan, self._mesh, self._device = plan, mesh, device
        self._stage = mesh["pp"].get_local_rank()
        self._described = {name: (tensor.shape, tensor.dtype) for name, tensor in named_tensors(model)}
        names = {id(tensor): name for name, tensor in named_tensors(model)}
        state = model.state_dict(keep_vars=True)
        #: For each key of the model's ``state_dict``, the first name of its tensor.
        self._keys = {key: names[id(value)] for key, value in state.items() if id(value) in names}
        held = {}
        for name, tensor in named_tensors(model):
            if (value := read(name, self._stage in plan.holders[name])) is not None:
                held[name] = self._own_shard(name, tensor, value)
        self.tree = _tree(model, {id(tensor): held[name] for name, tensor in named_tensors(model) if name in held})
        self._ties = {stages: self._group_of(stages) for stages in sorted(set(plan.holders.values())) if stages[1:]}
        if plan.choice.sharded:
            fully_shard(self.tree, mesh=mesh["dp"], reshard_after_forward=False)

    def evaluate(self, work: Callable[[Tensors], Any]) -> Any:
        """Call ``work`` with this rank's tensors, as plain ones."""
        with torch.no_grad():
            result = self.tree(lambda: work(self._local_parameters() | self._local_buffers()))
        if isinstance(self.tree, FSDPModule):
            self.tree.reshard()
        return result

    def train(self, work: Callable[[Tensors], Any], trained: Collection[str]) -> None:
        """Call ``work`` with stand-ins, and add the gradients that it leaves in those ``trained`` to the parameters'.

        Only this step's gradients are combined over the ranks, so steps accumulate.
        """

        def step() -> torch.Tensor:
            parameters = self._local_parameters()
            names = [name for name, each in parameters.items() if name in trained and each.requires_grad]
            stand_ins = {name: each.detach().requires_grad_(name in trained) for name, each in parameters.items()}
            work(stand_ins | self._local_buffers())
            gradients = {name: _take_gradient(stand_ins[name]) for name in names}
            self._combine(gradients)
            return deliver([parameters[name] for name in names], list(gradients.values()), self._device)

        self.tree(step).backward()

    def share_buffers(self, names: Iterable[str]) -> None:
        """As in DDP, the first replica's running statistics are the ones that count."""
        buffers = self._local_buffers()
        for name in filter(buffers.__contains__, names if self._mesh["dp"].size() > 1 else ()):
            dist.broadcast(buffers[name], group=self._mesh["dp"].get_group(), group_src=0)

    def gradient_norm(self, norm_type: float) -> torch.Tensor:
        """Over the whole model, with each element counted once."""
        own = [
            local(each.grad)
            for name, each in self.tree.named_parameters()
            if each.grad is not None and self._is_first_copy(name) and local(each.grad).numel()
        ]
        total = nn.utils.get_total_norm(own, norm_type).to(self._device, torch.float64)
        if math.isinf(norm_type):
            dist.all_reduce(total, dist.ReduceOp.MAX)
            return total.float()
        dist.all_reduce(total.pow_(norm_type))
        return total.pow(1 / norm_type).float()

    def full_state_dict(self, *, keep: bool) -> Tensors:
        """One tensor at a time, so that the devices need little room."""
        held, whole = dict(named_tensors(self.tree)), {}
        for name in dict.fromkeys(self._keys.values()):
            first, (shape, dtype) = self._plan.holders[name][0], self._described[name]
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            if self._stage == first:
                own = held[name].detach()
                tensor.copy_(own.full_tensor() if isinstance(own, DTensor) else own)
            dist.broadcast(tensor, group=self._mesh["pp"].get_group(), group_src=first)
            if keep:
                whole[name] = tensor.cpu()
        return {key: whole[name] for key, name in self._keys.items() if keep}

    def _own_shard(self, name: str, like: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(like, nn.Parameter):
            return value
        # An optimizer with foreach=True cannot mix tensors and DTensors, so what is not divided is a DTensor too.
        if self._mesh["tp"].size() > 1:
            placement = Shard(self._plan.dims[name]) if name in self._plan.dims else Replicate()
            value = distribute_tensor(value, self._mesh["tp"], [placement], src_data_rank=None).clone()
        return nn.Parameter(value, like.requires_grad)

    def _group_of(self, stages: tuple[int, ...]) -> Any:
        """The process group of this rank's peers in ``stages``. All ranks must make all such groups."""
        ranks = self._mesh.mesh[list(stages)].flatten(1).T.tolist()
        return dist.new_subgroups_by_enumeration(ranks)[0]

    def _local_parameters(self) -> Tensors:
        return {name: local(each) for name, each in self.tree.named_parameters()}

    def _local_buffers(self) -> Tensors:
        return dict(self.tree.named_buffers())

    def _combine(self, gradients: Tensors) -> None:
        """Sum over the stages that share a weight, and average over replicas unless ``fully_shard`` will."""
        for name in filter(gradients.__contains__, self._plan.holders):
            if group := self._ties.get(self._plan.holders[name]):
                dist.all_reduce(gradients[name], group=group)
        replicas = self._mesh["dp"]
        if replicas.size() > 1 and not self._plan.choice.sharded:
            group = replicas.get_group()
            pending = [
                dist.all_reduce(each.div_(group.size()), group=group, async_op=True) for each in gradients.values()
            ]
            for work in pending:
                work.wait()

    def _is_first_copy(self, name: str) -> bool:
        is_divided = {"dp": self._plan.choice.sharded, "tp": name in self._plan.dims}
        return self._stage == self._plan.holders[name][0] and all(
            divided or self._mesh.get_local_rank(axis) == 0 for axis, divided in is_divided.items()
        )


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _take_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A stage may hold a shared weight and not use it in this call."""
    gradient, tensor.grad = tensor.grad, None
    return torch.zeros_like(tensor) if gradient is None else gradient.contiguous()


def _tree(model: nn.Module, held: dict[int, torch.Tensor]) -> nn.Module:
    """A tied tensor has all its names, in the model's order, so that it has the same first name on every rank."""
    tree, saved = _Tree(), model.state_dict(keep_vars=True).keys()
    for path, module in model.named_modules(remove_duplicate=False):
        options: Any = {"prefix": path, "recurse": False, "remove_duplicate": False}
        for name, tensor in (*module.named_parameters(**options), *module.named_buffers(**options)):
            if id(tensor) not in held:
                continue
            owner: nn.Module = tree
            *parents, member = name.split(".")
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, nn.Module())
                owner = getattr(owner, parent)
            if isinstance(value := held[id(tensor)], nn.Parameter):
                owner.register_parameter(member, value)
            else:
                owner.register_buffer(member, value, persistent=name in saved)
    return tree
