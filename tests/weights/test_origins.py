import copy
import io

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import fxsplit
from fxsplit.weights import Weights
from fxsplit.weights.origins import guard_state_dicts


def test_a_kept_state_dict_has_its_values_or_raises_once_its_file_is_overwritten(tmp_path):
    reference, file = nn.Sequential(nn.Linear(4, 4)), tmp_path / "model.safetensors"
    save_model(reference, file)
    with Weights.open(model := nn.Sequential(nn.Linear(4, 4, device="meta")), file) as weights:
        weights.leave_in_files(weights.origins())
    guard_state_dicts(model)
    state = model.state_dict()
    torch.save(state, saved := io.BytesIO())
    kept = state["0.weight"]
    views, copies = [kept, kept.t()[0], kept.cpu(), kept.data], [kept.clone(), copy.deepcopy(kept), kept + 0]
    file.write_bytes(file.read_bytes()[:-80] + bytes(80))
    for view in views:
        with pytest.raises(fxsplit.FxsplitError, match="has changed"):
            view.sum()
    for each in (*copies, torch.load(io.BytesIO(saved.getvalue()))["0.weight"]):
        assert type(each) is torch.Tensor
        assert torch.equal(each, reference[0].weight)
