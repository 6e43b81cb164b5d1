"""``generate`` with some layers, and their part of the KV cache, on another machine."""

import pytest
import torch

from tests import zoo
from tests.integrations.test_generate import assert_same_text
from tests.support import split


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_generate_gives_the_same_tokens(host, settings):
    model, reference = split(zoo.llama().eval(), ["cpu", host.cpu], split_at=["model.layers.1"])
    assert_same_text(model, reference, zoo.tokens(2, 7), **settings)
    with torch.no_grad():
        cache = model(zoo.tokens(2, 7), use_cache=True).past_key_values
    assert cache.layers[-1].keys.device == model.model.norm.weight.device != cache.layers[0].keys.device
