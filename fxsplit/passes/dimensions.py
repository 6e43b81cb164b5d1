"""Each op's rule: what it does with each dimension of its operands. An op without a rule needs them all whole.

A rule labels each dimension of each operand, much as ``einsum`` does:

    an int    The op keeps its slices apart, and it becomes that dimension of the result.
    a str     The op sums over it, together with the other dimensions that have this label.
    None      The op reads all of it.

``linear`` on a 3-D input gives ``input: (0, 1, "k")``, ``weight: (2, "k")`` and ``bias: (2,)``. An operand that the
rule leaves out is read whole.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsplit._compat.torch_private import OpOverload
from fxsplit.capture.program import arguments, info, op_name, operands_of, rank_of
from fxsplit.capture.recorder import require_grad
from fxsplit.integrations import OpaqueLayer

Label = int | str | None
Labels = tuple[Label, ...]
Labelled = list[tuple[Node, Labels]]
Rule = Callable[[Node, dict[str, Any]], Labelled]

_RULES: dict[str, Rule] = {}
_RECURRENT = "lstm gru rnn_tanh rnn_relu"
#: Ops with one operand, and how many of its last dimensions they read whole.
_READ_LAST = {"view_as_real": 0, "view_as_complex": 1, "tril": 2, "triu": 2}
_READ_LAST |= {"pixel_shuffle": 3, "pixel_unshuffle": 3, "im2col": 3}


def label(node: Node) -> Labelled:
    """The labelled operands of ``node``; none if it mixes everything."""
    if isinstance(node.target, OpaqueLayer):
        return _all_but_last(node.all_input_nodes[0], 1)
    if node.target is require_grad or node.meta.get("elementwise"):
        return _elementwise(node, {})
    if not isinstance(node.target, OpOverload):
        return []
    # This tag is the only way for a custom op to say that it keeps samples apart.
    if torch.Tag.pointwise in node.target.tags:
        return _elementwise(node, {})
    if node.target.namespace != "aten":
        return []
    # conv2d and max_pool3d_with_indices follow the rules for convNd and max_poolNd.
    rule = _RULES.get(re.sub(r"[123]d(_with_indices|_aa)?$", "Nd", op_name(node)))
    return rule(node, arguments(node)) if rule else []


def dimension_of_part(node: Node, dim: int) -> int:
    """Where ``dim`` of an op's first result is in the result that ``node`` picks out."""
    assert node.target is operator.getitem
    is_state = op_name(node.all_input_nodes[0]) in _RECURRENT.split() and node.args[1] != 0
    return 1 if is_state else dim


def addend(node: Node) -> Node | None:
    """The operand that a product adds to its sum, such as a bias."""
    return arguments(node).get({"linear": "bias", "addmm": "self", "baddbmm": "self"}.get(op_name(node), ""))


def is_grouped(node: Node) -> bool:
    """Whether one slice of an operand may serve several neighbouring slices of the result, as a head of keys does."""
    named = arguments(node)
    is_repeated = node.target is torch.ops.aten.repeat_interleave.self_int and named["output_size"] is None
    return is_repeated or bool(named.get("enable_gqa"))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _first(node: Node) -> Node:
    return node.all_input_nodes[0]


def _dims(value: Any, rank: int) -> set[int]:
    """A ``dim`` argument as a set. None and the empty list mean every dimension."""
    listed = value if isinstance(value, Sequence) else [] if value is None else [value]
    return {dim % max(rank, 1) for dim in listed} or set(range(rank))


def _without(operand: Node, dims: Iterable[int]) -> Labels:
    return tuple(None if dim in dims else dim for dim in range(rank_of(operand)))


def _all_but_last(operand: Node, count: int) -> Labelled:
    rank = rank_of(operand)
    return [(operand, _without(operand, range(rank - count, rank)))]


def _right_aligned(operand: Node, rank: int) -> tuple[int, ...]:
    return tuple(range(rank - rank_of(operand), rank))


@_rule(
    "copy_ fill_ zero_ masked_fill_ "
    "alias detach clone contiguous to _to_copy where masked_fill fill dropout alpha_dropout rand_like randn_like "
    "zeros_like ones_like full_like empty_like "
    "bernoulli relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink "
    "softplus threshold log_sigmoid rsub floor_divide divide multiply subtract negative absolute min max "
    "__and__ __or__ __xor__ polar complex real imag _conj isclose expand broadcast_to"
)
def _elementwise(node: Node, named: dict[str, Any]) -> Labelled:
    if op_name(node) in ("min", "max") and "other" not in named:
        return _reduction(node, named)
    if "tensor" not in node.meta:
        return []
    return [(operand, _right_aligned(operand, rank_of(node))) for operand in operands_of(node)]


@_rule("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div")
def _elementwise_loss(node: Node, named: dict[str, Any]) -> Labelled:
    return _elementwise(node, named) if named["reduction"] == 0 else []


@_rule("cross_entropy_loss nll_loss_nd")
def _class_loss(node: Node, named: dict[str, Any]) -> Labelled:
    if named["reduction"] != 0 or rank_of(named["self"]) < 2:
        return []
    return [(operand, _without(operand, range(1, rank_of(operand)))) for operand in (named["self"], named["target"])]


@_rule(
    "softmax log_softmax cumsum cumprod logcumsumexp slice narrow split split_with_sizes "
    "chunk tensor_split flip roll sort argsort topk glu diff gather scatter scatter_add repeat_interleave index_select"
)
def _along(node: Node, named: dict[str, Any]) -> Labelled:
    """Ops that keep the rank, and look only along ``dim``."""
    if not ({"dim", "dims"} & named.keys()):
        return []
    if is_grouped(node) and named["dim"] is not None and isinstance(named["repeats"], int):
        return _all_but_last(named["self"], 0)
    dims = _dims(named.get("dim", named.get("dims")), rank_of(node))
    operands = operands_of(node)
    if op_name(node) in ("index_select", "repeat_interleave", "tensor_split"):
        operands = [named["self"]]
    # These ops do not broadcast: gather and scatter read just a corner of a larger operand.
    kept = {tuple(size for dim, size in enumerate(info(each).shape) if dim not in dims) for each in operands}
    if len(kept) > 1 or any(rank_of(operand) != rank_of(node) for operand in operands):
        return []
    return [(operand, _without(operand, dims)) for operand in operands]


@_rule(
    "sum mean prod amax amin argmax argmin any all var std var_mean std_mean logsumexp norm "
    "linalg_vector_norm linalg_norm select unbind"
)
def _reduction(node: Node, named: dict[str, Any]) -> Labelled:
    operand = _first(node)
    dims = _dims(named.get("dim"), rank_of(operand))
    if rank_of(node) == rank_of(operand):
        return [(operand, _without(operand, dims))]
    return [
        (operand, tuple(None if dim in dims else dim - sum(d < dim for d in dims) for dim in range(rank_of(operand))))
    ]


@_rule("cat concat concatenate")
def _join(node: Node, named: dict[str, Any]) -> Labelled:
    """A tensor that is joined to empty ones, as by the first update of a KV cache, keeps all its dimensions."""
    parts, dim = [each for each in operands_of(node) if rank_of(each) == rank_of(node)], named["dim"] % rank_of(node)
    filled = [each for each in parts if info(each).shape[dim] != 0]
    return [(each, _without(each, () if filled == [each] else [dim])) for each in parts]


@_rule("stack")
def _stack(node: Node, named: dict[str, Any]) -> Labelled:
    labels = tuple(dim for dim in range(rank_of(node)) if dim != named["dim"] % rank_of(node))
    return [(operand, labels) for operand in operands_of(node)]


@_rule("permute transpose swapaxes swapdims t mT numpy_T movedim moveaxis")
def _permutation(node: Node, named: dict[str, Any]) -> Labelled:
    # Each dimension of this stand-in has a size of its own, which shows where it goes.
    sizes = [*range(2, 2 + rank_of(node))]
    moved = node.target(torch.empty_strided(sizes, [0] * len(sizes), device="meta"), *node.args[1:], **node.kwargs)  # type: ignore[operator]
    return [(_first(node), tuple(map(moved.shape.index, sizes)))]


@_rule("repeat tile")
def _repeat(node: Node, named: dict[str, Any]) -> Labelled:
    operand = _first(node)
    pairs = zip(_right_aligned(operand, rank_of(node)), info(operand).shape, strict=True)
    return [(operand, tuple(dim if info(node).shape[dim] == size else None for dim, size in pairs))]


@_rule("linear")
def _linear(node: Node, named: dict[str, Any]) -> Labelled:
    input, weight, bias, last = named["input"], named["weight"], named["bias"], rank_of(node) - 1
    if rank_of(weight) != 2:
        return _all_but_last(input, 1) if bias is None or rank_of(bias) == 0 else []
    added = [] if bias is None else [(bias, _right_aligned(bias, rank_of(node)))]
    return [(input, (*range(last), "k")), (weight, (last, "k")), *added]


@_rule(" ".join([*_READ_LAST, "layer_norm", "rms_norm"]))
def _over_last(node: Node, named: dict[str, Any]) -> Labelled:
    count = len(named["normalized_shape"]) if "normalized_shape" in named else _READ_LAST[op_name(node)]
    return _all_but_last(_first(node), count)


@_rule("pad constant_pad_nd")
def _pad(node: Node, named: dict[str, Any]) -> Labelled:
    rank, amounts = rank_of(node), named["pad"]
    return [
        (_first(node), _without(_first(node), {rank - 1 - at // 2 for at, size in enumerate(amounts) if size != 0}))
    ]


@_rule("unfold")
def _windows(node: Node, named: dict[str, Any]) -> Labelled:
    return [(_first(node), _without(_first(node), _dims(named["dimension"], rank_of(_first(node)))))]


@_rule("embedding")
def _embedding(node: Node, named: dict[str, Any]) -> Labelled:
    # scale_grad_by_freq counts over the whole batch, in backward.
    return [] if named["scale_grad_by_freq"] or named["sparse"] else _all_but_last(named["indices"], 0)


@_rule("index")
def _index(node: Node, named: dict[str, Any]) -> Labelled:
    indices = named["indices"]
    leading = next(position for position, index in enumerate(indices) if index is not None)
    if len(indices) == 1 and not info(indices[0]).dtype.is_floating_point and named["self"].op == "get_attr":
        return _all_but_last(indices[0], 0)
    if None in indices[leading:]:
        return []
    return _all_but_last(named["self"], rank_of(named["self"]) - leading)


@_rule("matmul mm bmm addmm baddbmm")
def _matmul(node: Node, named: dict[str, Any]) -> Labelled:
    *added, left, right = (value for value in named.values() if isinstance(value, Node))
    rank = rank_of(node)
    if rank_of(right) == 1:
        return _all_but_last(left, 1)
    if rank_of(left) == 1:
        return []
    return [
        (left, (*_right_aligned(left, rank)[:-1], "k")),
        (right, (*_right_aligned(right, rank)[:-2], "k", rank - 1)),
        *((operand, _right_aligned(operand, rank)) for operand in added),
    ]


@_rule("einsum")
def _einsum(node: Node, named: dict[str, Any]) -> Labelled:
    terms, arrow, result = named["equation"].replace(" ", "").partition("->")
    if not arrow:
        return []

    def letters(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]

    position = {letter: dim for dim, letter in enumerate(letters(result, rank_of(node)))}
    pairs = zip(named["tensors"], terms.split(","), strict=True)
    return [(each, tuple(position.get(at, str(at)) for at in letters(term, rank_of(each)))) for each, term in pairs]


@_rule("scaled_dot_product_attention")
def _attention(node: Node, named: dict[str, Any]) -> Labelled:
    rank = rank_of(node)
    labelled: Labelled = []
    for name in ("query", "key", "value", "attn_mask"):
        # Queries are apart too, unless the op masks them by their position.
        apart = range(rank - 1 if name in ("query", "attn_mask") and not named["is_causal"] else rank - 2)
        if (operand := named[name]) is not None:
            labelled.append((operand, tuple(dim if dim in apart else None for dim in _right_aligned(operand, rank))))
    return labelled


@_rule(
    "convNd conv_transposeNd max_poolNd avg_poolNd adaptive_avg_poolNd adaptive_max_poolNd upsample_nearestNd "
    "_upsample_nearest_exactNd upsample_linearNd upsample_bilinearNd upsample_trilinearNd upsample_bicubicNd "
    "_upsample_bilinearNd _upsample_bicubicNd"
)
def _spatial(node: Node, named: dict[str, Any]) -> Labelled:
    spatial_rank = int(re.findall(r"([123])d", op_name(node))[-1])
    return _all_but_last(_first(node), spatial_rank + 1) if rank_of(node) == spatial_rank + 2 else []


@_rule("group_norm instance_norm batch_norm prelu feature_dropout feature_alpha_dropout channel_shuffle")
def _by_sample(node: Node, named: dict[str, Any]) -> Labelled:
    """Ops on ``[samples, channels, ...]``."""
    if rank_of(node) < 2 or (op_name(node) == "batch_norm" and named["training"]):
        return []
    mixes_positions = op_name(node) == "group_norm" or "dropout" in op_name(node) or named.get("use_input_stats")
    return [(_first(node), _without(_first(node), range(1, rank_of(node) if mixes_positions else 2)))]


@_rule(_RECURRENT)
def _recurrent(node: Node, named: dict[str, Any]) -> Labelled:
    if "batch_first" not in named:
        return []
    dim = 0 if named["batch_first"] else 1
    states = named["hx"] if isinstance(named["hx"], Sequence) else [named["hx"]]
    return [(named["input"], _without(named["input"], {1 - dim, 2})), *((each, (None, dim, None)) for each in states)]
