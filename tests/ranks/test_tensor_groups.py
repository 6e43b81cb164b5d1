import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.tracing import capture
from fxsplit.ranks.tensor_groups import find_groups, sharded_dims
from tests.ranks.models import Block, mlp


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.a, self.b, x)


def groups_of(model, shape=(4, 8)):
    program = capture(model, model.forward, Inputs.of((torch.randn(shape),), {}), torch.device("cpu")).program
    assert not program.fallback_reasons
    return find_groups(program)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: b(a(x)),
        lambda a, b, x: b(F.dropout(a(x).relu_(), 0.5)),
        lambda a, b, x: b(a(x) * x),
        lambda a, b, x: b(a(x).softmax(0)),
        lambda a, b, x: b(a(b(a(x)).tanh())),
    ],
)
def test_layers_with_work_that_keeps_features_apart_are_a_pair(function):
    assert sharded_dims(groups_of(Pair(function))) == {"a.weight": 0, "a.bias": 0, "b.weight": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: b(a(x).softmax(-1)),
        lambda a, b, x: b(F.layer_norm(a(x), (8,))),
        lambda a, b, x: b(a(x).flip(-1)),
        lambda a, b, x: b(a(x).view(4, 2, 4).transpose(1, 2).flatten(1)),
        lambda a, b, x: b(hidden := a(x)) + hidden,
        lambda a, b, x: b(a(x)) + a.weight.sum(),
        lambda a, b, x: a(a(x).relu()),
    ],
)
def test_layers_are_left_whole_if_anything_needs_all_features(function):
    assert groups_of(Pair(function)) == []


def test_a_chain_of_layers_is_paired_off_in_order():
    assert [group.layers for group in groups_of(mlp(8, 8, 8, 8, 8, 8))] == [["0", "3"], ["6", "9"]]


def test_attention_divides_by_its_key_heads_and_a_gated_mlp_by_its_width():
    groups = groups_of(Block(heads=6, key_heads=3), (2, 5, 16))
    assert {str(group): group.most_parts() for group in groups} == {"q, k, v, out": 3, "gate, up, down": 24}
