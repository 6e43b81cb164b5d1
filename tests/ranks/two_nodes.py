"""The scenarios for two nodes of two ranks each. After them one rank dies, which must end the job."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fxsplit import FxsplitError
from fxsplit.distributed import compile
from tests.ranks import models
from tests.ranks.harness import TOLERANCE, Pair, folder, held, report, run
from tests.ranks.models import TiedTransformer, rows, text


def a_language_model_matches_under_pipeline_and_tensor_parallelism():
    plain, (tokens, _) = models.mistral(), text()
    # The cut is given, since the share of the weights that a rank holds would otherwise depend on timings.
    options = {"mesh": "pp=2,tp=2", "microbatches": 4, "split_at": "model.layers.1"}
    model = compile(copy.deepcopy(plain), example_kwargs={"input_ids": tokens}, **options)
    pair = Pair(plain, text, compiled=model)
    for size in (8, 6):
        tokens, labels = text(size)
        batch = {"input_ids": tokens, "labels": labels, "attention_mask": (labels != -100).long()}
        want = plain(**batch).loss
        want.backward()
        torch.testing.assert_close(model.train_step(**batch), want.detach(), **TOLERANCE)
        pair.assert_same_gradients()
        pair.update()
    pair.assert_same_state()
    torch.testing.assert_close(model.eval()(tokens).logits, plain.eval()(tokens).logits, **TOLERANCE)
    with pytest.raises(FxsplitError, match="takes a KV cache"):
        model(tokens[:, -1:], past_key_values=model(tokens).past_key_values)
    assert [len(group) for group in report(model)["tensor_parallel"]] == [4, 3, 4, 3]
    assert held(model) < 0.5 * plain.num_parameters()


def sharded_replicas_combine_with_the_other_axes_and_resume_each_other():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, foreach=True)

    pair = Pair(TiedTransformer(), text, adamw, mesh="dp=2,tp=2", data_parallel="sharded", microbatches=2)
    for mesh, data_parallel in [("pp=2,dp=2", "sharded"), ("dp=2,tp=2", "replicated"), ("dp=2,tp=2", "sharded")]:
        pair.backward()
        pair.assert_same_norm(0.1)
        pair.update()
        pair.model.save_checkpoint(folder() / "checkpoint", pair.optimizers[0])
        pair.model = compile(TiedTransformer(), text()[:1], mesh=mesh, data_parallel=data_parallel, microbatches=2)
        pair.optimizers[0] = adamw(pair.model.parameters())
        pair.model.load_checkpoint(folder() / "checkpoint", pair.optimizers[0])
    pair.train(steps=1)


def values_pass_through_stages_that_do_not_use_them():
    pair = Pair(models.Skips(), rows, mesh={"pp": 4}, microbatches=5)
    pair.train(steps=1).train(3, steps=1)


SCENARIOS = [
    a_language_model_matches_under_pipeline_and_tensor_parallelism,
    sharded_replicas_combine_with_the_other_axes_and_resume_each_other,
    values_pass_through_stages_that_do_not_use_them,
]

if __name__ == "__main__":
    run(SCENARIOS)
    torch.manual_seed(0)
    x, y = rows()
    model = compile(models.Skips(), (x,), mesh={"pp": 4})
    while True:
        model.train_step(x, target=y, loss_fn=F.cross_entropy)
        if dist.get_rank() == 3:
            (folder() / "died").touch()
            os._exit(9)
