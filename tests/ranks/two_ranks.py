"""The scenarios for two ranks. Usage: torchrun --nproc-per-node=2 -m tests.ranks.two_ranks FOLDER [NAME...]"""

import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from fxsplit import DoesNotFitError, FxsplitError
from fxsplit.distributed import compile
from fxsplit.weights import Weights
from tests.ranks import models
from tests.ranks.harness import TOLERANCE, Pair, folder, from_each_rank, held, report, run, whole
from tests.ranks.models import TiedTransformer, mlp, rows, text

PP, DP, TP = {"pp": 2}, {"dp": 2}, {"tp": 2}
EVERY_WAY = [{"mesh": PP}, {"mesh": TP}, *({"mesh": DP, "data_parallel": each} for each in ("sharded", "replicated"))]
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, foreach=True)


@scenario
def ties_ignored_labels_accumulation_and_clipping_match_one_process():
    # A measured cut may leave a busy rank only the tied head, and so every weight on the other.
    for options in [{"mesh": PP, "split_at": "blocks.1"}, *EVERY_WAY[1:]]:
        pair = Pair(TiedTransformer(), text, adamw, microbatches=4, **options)
        pair.backward()
        pair.backward()
        pair.assert_same_norm(0.5)
        pair.assert_same_norm(0.01, float("inf"))
        pair.update()
        pair.train(steps=1)
        assert report(pair.model)["microbatches"] == 4
        is_divided = held(pair.model) < sum(each.numel() for each in pair.plain.parameters())
        assert is_divided == (options.get("data_parallel") != "replicated")


@scenario
def smaller_batches_and_other_lengths_match():
    for mesh in (PP, TP):
        pair = Pair(TiedTransformer(), text, mesh=mesh, microbatches=4)
        for batch, length, count in [(8, 5, 4), (7, 5, 4), (3, 9, 3), (1, 4, 1), (6, 7, 4), (8, 5, 4)]:
            pair.train(batch, length, steps=1)
            assert report(pair.model)["microbatches"] == count


@scenario
def sums_weighted_and_nonlinear_losses_match_and_stay_pipelined():
    pair = Pair(models.Skips(), rows, mesh=PP, microbatches=4, split_at="c")
    for loss_fn in [
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.1, 2.0]), label_smoothing=0.1),
        lambda scores, labels: F.cross_entropy(scores, labels).sqrt(),
        lambda scores, labels: (scores @ scores.t()).logsumexp(0).mean(),
    ]:
        pair.train(7, steps=1, loss_fn=loss_fn)
        assert report(pair.model)["microbatches"] == 4


@scenario
def batch_norm_sees_the_whole_batch_with_a_warning():
    pair = Pair(models.with_batch_norm(), rows, mesh=PP, microbatches=4)
    with pytest.warns(UserWarning, match="batch_norm in 1 can mix"):
        pair.train()
    x = rows()[0]
    torch.testing.assert_close(pair.model.eval()(x), pair.plain.eval()(x), **TOLERANCE)
    assert report(pair.model)["microbatches"] == 4


@scenario
def a_tensor_that_was_filled_in_place_carries_its_gradient_over_a_cut():
    Pair(models.Filled(), rows, mesh=PP, microbatches=1, split_at="recurrent").train(steps=1)


@scenario
def a_loss_that_keeps_changing_is_traced_again_with_a_warning():
    def scaled(scale):
        return lambda scores, labels: scale * F.cross_entropy(scores, labels)

    pair = Pair(mlp(6, 4), rows, mesh=DP)
    few_traces = mock.patch.multiple("fxsplit.capture.program_cache", _BURST=3, _TRACING_SHARE=0)
    with few_traces, pytest.warns(UserWarning, match="Pass numbers that change as tensors"):
        for scale in range(5):
            pair.backward(loss_fn=scaled(scale))


@scenario
def replicas_share_the_first_ones_running_statistics():
    plain = models.with_batch_norm()
    model = compile(copy.deepcopy(plain), rows()[:1], mesh=DP)
    batches = [rows(), rows()]
    x, y = batches[model.dp_rank]
    model.train_step(x, target=y, loss_fn=F.cross_entropy)
    plain(batches[0][0])
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


@scenario
def evaluation_gives_every_rank_the_results_between_steps():
    for options in EVERY_WAY:
        pair = Pair(mlp(6, 8, 8, 4), rows, microbatches=2, **options)
        for size, mode in [(8, torch.inference_mode), (8, torch.enable_grad), (5, torch.no_grad)]:
            x = [rows(size)[0] for _ in range(2)][pair.model.dp_rank]
            with mode():
                torch.testing.assert_close(pair.model(x), pair.plain(x), **TOLERANCE)
            pair.train(steps=1)


@scenario
def ranks_start_from_the_first_ones_weights():
    torch.manual_seed(dist.get_rank())
    model = compile(mlp(6, 8, 4), (torch.randn(8 - dist.get_rank(), 6),), mesh=TP)
    torch.manual_seed(0)
    torch.testing.assert_close(model.full_state_dict(), dict(mlp(6, 8, 4).state_dict()))
    assert bool(model.full_state_dict(rank0_only=True)) == (dist.get_rank() == 0)


@scenario
def dropout_is_the_same_where_replicated_and_independent_where_divided():
    plain = nn.Sequential(nn.Linear(6, 64), nn.Dropout(), nn.Linear(64, 64, bias=False), nn.Dropout(0.2))
    nn.init.eye_(plain[2].weight)
    x = rows(256)[0]
    model = compile(copy.deepcopy(plain), (x,), mesh=TP, microbatches=2)
    torch.manual_seed(dist.get_rank())
    kept, again = model(x) != 0, model(x) != 0
    assert torch.equal(*from_each_rank(kept))
    assert kept.float().mean().item() == pytest.approx(0.4, abs=0.02)
    for one, other in [kept.chunk(2, 0), kept.chunk(2, 1), (kept, again)]:
        assert (one & other).float().mean().item() == pytest.approx(0.16, abs=0.02)
    torch.testing.assert_close(model.eval()(x), plain.eval()(x), **TOLERANCE)


@scenario
def each_call_draws_new_dropout():
    x = rows()[0]
    model = compile(mlp(6, 8, 8, 4, dropout=0.5), (x,), mesh=PP)
    assert not torch.equal(model(x), model(x))


@scenario
def replicas_draw_their_own_dropout():
    x = rows()[0]
    assert not torch.equal(*from_each_rank(compile(mlp(6, 8, 4, dropout=0.5), (x,), mesh=DP)(x)))


@scenario
def recomputation_repeats_the_draws():
    plain, (x, y), gradients = mlp(6, 8, 8, 8, 8, 4, dropout=0.3), rows(), []
    for recompute in (False, True):
        model = compile(copy.deepcopy(plain), (x,), mesh=TP, microbatches=2, recompute=recompute)
        torch.manual_seed(1)
        model.train_step(x, target=y, loss_fn=F.cross_entropy)
        gradients.append([whole(each.grad) for each in model.parameters()])
        assert report(model)["stages"][0]["recompute"] == recompute
    torch.testing.assert_close(*gradients)


@scenario
def autocast_matches_with_divided_layers():
    pair = Pair(mlp(6, 8, 4), rows, mesh=TP, microbatches=2)
    with torch.autocast("cpu", torch.bfloat16):
        pair.backward(tolerance={"rtol": 0.03, "atol": 0.005})
        assert pair.model(rows()[0]).dtype == torch.bfloat16


@scenario
def a_frozen_first_stage_gets_no_gradients():
    plain = mlp(6, 8, 8, 4)
    plain[0].requires_grad_(False)
    pair = Pair(plain, rows, mesh=PP, microbatches=2, split_at="3").train()
    pair.model.requires_grad_(True)
    with pytest.raises(FxsplitError, match=r"0\.weight was frozen"):
        pair.backward()


@scenario
def only_the_named_layers_are_divided():
    pair = Pair(TiedTransformer(), text, mesh=TP, tensor_parallel=["blocks.1.gate", "blocks.1.up", "*.1.down"])
    assert report(pair.train(steps=1).model)["tensor_parallel"] == [
        [f"blocks.1.{each}" for each in ("gate", "up", "down")]
    ]


@scenario
def without_a_mesh_all_ranks_follow_the_fastest_that_fits():
    plain = mlp(6, *[256] * 5, 4)
    roomy = report(Pair(copy.deepcopy(plain), rows).train(steps=1).model)
    assert len(roomy["meshes"]) == 3
    assert all(each == roomy for each in from_each_rank(roomy))
    tight = report(Pair(plain, rows, max_memory="4MiB", data_parallel="replicated").train(steps=1).model)
    assert [each["mesh"]["dp"] for each in tight["meshes"]] == [1, 1]


@scenario
def a_rank_reads_only_its_own_stage_of_a_meta_model():
    plain, path = TiedTransformer(), folder() / f"weights{dist.get_rank()}.safetensors"
    save_model(plain, path)
    with torch.device("meta"):
        empty = TiedTransformer()
    with mock.patch.object(Weights, "read", autospec=True, side_effect=Weights.read) as read:
        model = compile(empty, text()[:1], mesh=PP, weights=path, split_at="blocks.1")
    blocks = {call.args[1].split(".")[1] for call in read.call_args_list if call.args[1].startswith("blocks")}
    assert blocks == {str(dist.get_rank())}
    Pair(plain, text, compiled=model).train(steps=1)


@scenario
def a_checkpoint_resumes_under_other_meshes_and_loads_into_the_plain_model():
    pair, path = Pair(TiedTransformer(), text, adamw, mesh=PP).train(), folder() / "checkpoint"
    for options in [*EVERY_WAY[1:], EVERY_WAY[0]]:
        pair.model.save_checkpoint(path, pair.optimizers[0])
        pair.model = compile(TiedTransformer(), text()[:1], **options)
        pair.optimizers[0] = torch.optim.AdamW(pair.model.parameters(), lr=5.0)
        pair.model.load_checkpoint(path, pair.optimizers[0])
        pair.train(steps=1)
    pair.model.save_checkpoint(path, pair.optimizers[0])
    plain = TiedTransformer()
    dcp.load(plain.state_dict(), checkpoint_id=path, no_dist=True)
    torch.testing.assert_close(plain.state_dict(), pair.plain.state_dict(), **TOLERANCE)
    with pytest.raises(FxsplitError, match="Cannot load the checkpoint"):
        pair.model.load_checkpoint(folder() / "missing")


@scenario
def a_save_that_fails_leaves_the_folders_earlier_checkpoint():
    pair, path = Pair(mlp(6, 8, 4), rows, mesh=TP), folder() / "overwritten"
    pair.model.save_checkpoint(path)
    files = len(list(path.iterdir()))
    nn.init.zeros_(pair.model.get_parameter("0.weight"))
    failing = mock.patch.object(dcp.FileSystemWriter, "finish", side_effect=OSError("full"))
    with failing, pytest.raises(FxsplitError, match=r"Cannot save the checkpoint.*full"):
        pair.model.save_checkpoint(path)
    pair.model.load_checkpoint(path)
    pair.assert_same_state()
    pair.model.save_checkpoint(path)
    assert len(list(path.iterdir())) == files


@scenario
def a_submodule_can_be_put_in_eval_mode():
    pair = Pair(models.with_batch_norm(), rows, mesh=DP)
    for each in (pair.model, pair.plain):
        each.get_submodule("1").eval()
    pair.train(steps=1)


@scenario
def torchs_own_checkpoint_helpers_work_too():
    pair, path = Pair(mlp(6, 8, 4), rows, adamw, mesh=PP).train(), folder() / "by_hand"
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(pair.model, pair.optimizers[0], options=options)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=path)
    pair.model = compile(mlp(6, 8, 4), rows()[:1], mesh=TP)
    pair.optimizers[0] = adamw(pair.model.parameters())
    weights, moments = get_state_dict(pair.model, pair.optimizers[0], options=options)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=path)
    set_state_dict(pair.model, pair.optimizers[0], model_state_dict=weights, optim_state_dict=moments, options=options)
    pair.train(steps=1)


@scenario
def bad_options_raise_on_every_rank_and_leave_the_model():
    plain = mlp(6, 9, 4)
    before = copy.deepcopy(plain.state_dict())
    for options, message in [
        ({"mesh": {"pp": 2, "dp": 2}}, "needs 4 ranks, but the world size is 2"),
        ({"mesh": TP}, "tp=2 does not divide the width 9 of 0, 3"),
        ({"mesh": PP if dist.get_rank() else DP}, "Ranks 0 and 1 have different"),
        ({"mesh": PP, "microbatches": dist.get_rank()}, "microbatches must be"),
        ({"devices": "cpu"}, "no option devices"),
    ]:
        with pytest.raises(FxsplitError, match=message):
            compile(plain, rows()[:1], **options)
    with pytest.raises(DoesNotFitError, match="too little") as raised:
        compile(plain, rows()[:1], max_memory=100)
    assert raised.value.needed_bytes > raised.value.available_bytes > 0
    torch.testing.assert_close(plain.state_dict(), before)


@scenario
def an_optimizer_built_too_early_raises_on_every_rank():
    plain = mlp(6, 8, 4)
    early = torch.optim.SGD(plain.parameters())
    compile(plain, rows()[:1], mesh=TP)
    for optimizer in (early, torch.optim.SGD(plain.parameters())):
        with pytest.raises(FxsplitError, match="Build the optimizer after compile"):
            optimizer.step()
    with pytest.raises(FxsplitError, match="already been compiled"):
        compile(plain, rows()[:1], mesh=TP)


@scenario
def calls_that_cannot_be_exact_raise_on_every_rank_and_training_goes_on():
    pair, (x, y) = Pair(mlp(6, 8, 4), rows, mesh=PP), rows()
    scale = torch.ones((), requires_grad=True)
    for inputs, loss_fn, message in [
        (x + dist.get_rank(), F.cross_entropy, "given different batches"),
        (x[:, : 6 - dist.get_rank()], F.cross_entropy, "raises RuntimeError"),
        (x, lambda *pair: F.cross_entropy(*pair) * scale, "does not reach through the model"),
        (x.clone().requires_grad_(), F.cross_entropy, "requires a gradient"),
        (x, lambda *pair: F.cross_entropy(*pair).detach(), "needs a loss with a gradient"),
    ]:
        with pytest.raises(FxsplitError, match=message):
            pair.model.train_step(inputs, target=y, loss_fn=loss_fn)
    with pytest.raises(FxsplitError, match="no gradient through the results"):
        (pair.model(x).sum() + scale).backward()
    with pytest.raises(FxsplitError, match=r"Call model\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(pair.model.parameters(), 1.0)
    with next(pair.model.children()).register_forward_hook(print), pytest.raises(FxsplitError, match="never run"):
        pair.model(x)
    with pytest.raises(FxsplitError, match="made different calls"):
        pair.model(x) if dist.get_rank() else pair.model.train_step(x, target=y, loss_fn=F.cross_entropy)
    pair.train(steps=1)


@scenario
def the_example_finds_its_pair_and_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "convnet_mesh.py"))
    model, losses = example["train"]("tp=2", steps=12)
    assert report(model)["tensor_parallel"] == [["fc1", "fc2"]]
    assert losses[-1] < losses[0] / 2
    assert torch.equal(*from_each_rank(model.conv1.weight.to_local().detach()))


if __name__ == "__main__":
    run(SCENARIOS)
    dist.destroy_process_group()
