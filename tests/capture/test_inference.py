"""A repeated op gets the result that torch's own rule would give it."""

import pytest
import torch
import transformers as T
from torch import nn

from fxsplit.capture.inference import Inference
from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import alias_of, infos, origin, writes
from fxsplit.capture.specialize import at_sizes
from fxsplit.capture.tracing import capture
from tests import zoo
from tests.support import TWO, assert_same_step, balanced, report

DEVICE = torch.device(TWO[0])


class Block(nn.Module):
    """Views, writes and histories, which a repeated op must keep apart."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.is_turned = nn.Linear(8, 8), 2, False

    def forward(self, x):
        y = self.linear(x.mT.contiguous().mT if self.is_turned else x)
        left, right = y.chunk(2, -1)
        filled = torch.zeros(x.shape, device=x.device)
        filled[..., :4] = left * right
        filled.view(-1, 8).add_(1)
        with torch.no_grad():
            counts = (x > 0).long() * self.scale
        turned = y.clone().unsqueeze_(0).squeeze_(0).relu_()
        return (filled + turned + counts + x.reshape(-1, 8).mean(0)).tanh()


def blocks():
    """Each differs in one way from the two at the start."""
    layers = nn.Sequential(*(Block() for _ in range(7)))
    layers[2].scale, layers[3].is_turned = 2.0, True
    layers[4].requires_grad_(False)
    layers[5].linear = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 8, bias=False))
    return layers


def mixed_attention():
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    config = T.Qwen2Config(**zoo.SMALL, num_key_value_heads=2, layer_types=kinds, sliding_window=4)
    config.sliding_window = 4
    return T.Qwen2ForCausalLM(config)


CASES = {
    "blocks": (blocks, lambda batch, growth: ((torch.randn(batch, 5 + growth, 8),), {})),
    "mixed attention": (mixed_attention, zoo.labelled),
    "resnet": zoo.MODELS["resnet18"][:2],
}


def listing(program):
    assert not program.fallback_reasons
    return [
        (node.format_node(), infos(node), str(alias_of(node)), str(writes(node)), origin(node).autocast)
        for node in program.graph.nodes
    ]


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_trace_is_the_same_with_each_op_worked_out_by_torch(name, is_symbolic, monkeypatch):
    model, inputs = CASES[name][0](), Inputs.of(*CASES[name][1](4, 0))
    earlier = [Inputs.of(*CASES[name][1](3, 0 if name == "resnet" else 2)).shapes] if is_symbolic else []
    with torch.autocast("sim", torch.bfloat16, enabled=name == "mixed attention"):
        quick = capture(model, model.forward, inputs, DEVICE, earlier=earlier).program
        monkeypatch.setattr(Inference, "_outcome", lambda *_: None)
        assert listing(quick) == listing(capture(model, model.forward, inputs, DEVICE, earlier=earlier).program)


@pytest.mark.parametrize("name", ["blocks", "mixed attention"])
def test_layers_that_differ_keep_their_own_ops(name):
    model, reference = balanced(CASES[name][0]())
    for batch, growth in ((4, 0), (3, 2)):
        args, kwargs = CASES[name][1](batch, growth)
        assert_same_step(model, reference, *args, **kwargs)
    assert report(model)["mode"] == "graph"


def test_a_symbolic_program_at_other_sizes_is_their_trace():
    model, (first, second, third) = blocks(), (Inputs.of(*CASES["blocks"][1](n, n)) for n in (2, 3, 4))
    symbolic = capture(model, model.forward, second, DEVICE, earlier=[first.shapes]).program
    assert listing(at_sizes(symbolic, third.shapes)) == listing(capture(model, model.forward, third, DEVICE).program)
