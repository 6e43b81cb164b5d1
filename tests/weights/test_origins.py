import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import fxsplit
from fxsplit.weights import Weights
from fxsplit.weights.origins import mark_file_backed


def test_what_is_kept_of_a_weight_has_its_values_or_raises_once_its_file_is_overwritten(tmp_path):
    reference, file = nn.Sequential(nn.Linear(4, 4)), tmp_path / "model.safetensors"
    save_model(reference, file)
    with Weights.open(model := nn.Sequential(nn.Linear(4, 4, device="meta")), file) as weights:
        weights.leave_in_files(weights.origins())
    mark_file_backed(model)
    state = model.state_dict()
    torch.save(state, saved := io.BytesIO())
    kept, weight = state["0.weight"], model[0].weight
    twins = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), nn.Parameter(weight)]
    views, copies = [kept, kept.t()[0], kept.cpu(), kept.data], [kept.clone(), copy.deepcopy(kept), kept + 0]
    file.write_bytes(file.read_bytes()[:-80] + bytes(80))
    views += [weight, weight.data, weight.T, twins.pop()]
    for view in views:
        with pytest.raises(fxsplit.FxsplitError, match="has changed"):
            view.sum()
    for each in (*copies, torch.load(io.BytesIO(saved.getvalue()))["0.weight"]):
        assert type(each) is torch.Tensor
        assert torch.equal(each, reference[0].weight)
    for each in twins:
        assert type(each) is nn.Parameter
        assert each.requires_grad
        assert torch.equal(each, reference[0].weight)
    assert (weight.shape, weight.numel()) == ((4, 4), 16)
