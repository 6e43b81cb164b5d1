"""Traces models as if they were on a GPU, which takes the paths that torch and transformers keep for CUDA."""

import torch
from torch import nn

from fxsplit.capture.inputs import Inputs
from fxsplit.capture.program import info
from fxsplit.capture.tracing import capture
from tests import zoo


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layers = kind(8, 6, 2, **options)

    def forward(self, x):
        self.layers.flatten_parameters()
        return self.layers(x)


def check(model, *args, **kwargs):
    program = capture(model, model.forward, Inputs.of(args, kwargs), torch.device("cuda:0"), thorough=True).program
    assert program.fallback_reasons == ()
    assert program.training
    real = [leaf for leaf in torch.utils._pytree.tree_leaves(model(*args, **kwargs)) if torch.is_tensor(leaf)]
    traced = [info(node) for node in program.output.all_input_nodes]
    assert [(each.shape, each.stride) for each in traced] == [(each.shape, each.stride()) for each in real]


if __name__ == "__main__":
    ids, sequences = zoo.labelled(4, 0)[1]["input_ids"], torch.ones(4, 5, 8)
    check(zoo.bert_masked_lm(), ids)
    check(zoo.llama(), ids, use_cache=False)
    check(Recurrent(nn.LSTM, batch_first=True, proj_size=3), sequences)
    check(Recurrent(nn.GRU, bidirectional=True), sequences)
    check(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.ones(2, 3, 8, 8))
