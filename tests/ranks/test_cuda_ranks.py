"""What one real GPU can show of ranks. They start under ``mp.spawn``, which sets no ``LOCAL_RANK``."""

import copy
import datetime
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

from fxsplit import FxsplitError
from fxsplit.distributed import compile
from tests.ranks.harness import TOLERANCE, Pair, from_each_rank, report
from tests.ranks.models import TiedTransformer, mlp, rows, text

pytestmark = pytest.mark.cuda


def spawn(scenario, ranks, folder):
    mp.spawn(in_a_job, (scenario, ranks, folder), nprocs=ranks)


def in_a_job(rank, scenario, ranks, folder):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{folder}/store", timeout, ranks, rank)
    torch.manual_seed(0)
    scenario(folder)
    dist.destroy_process_group()


def train_on_every_gpu(folder):
    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, foreach=True)

    ranks = dist.get_world_size()
    for mesh in [{"pp": 1}] if ranks == 1 else [{axis: ranks} for axis in ("pp", "dp", "tp")]:
        plain = TiedTransformer()
        model = compile(copy.deepcopy(plain), text()[:1], mesh=mesh, microbatches=4)
        own = torch.device("cuda", dist.get_rank())
        assert {each.device for each in model.parameters()} == {own}
        assert from_each_rank(torch.cuda.current_device()) == list(range(ranks))
        pair = Pair(plain.to(own), lambda *sizes, own=own: [each.to(own) for each in text(*sizes)], adamw, model)
        for sizes in [(8, 5), (7, 9)]:
            pair.backward(*sizes)
            pair.assert_same_norm(0.1)
            pair.update()
        assert report(model)["microbatches"] == 4
        model.save_checkpoint(folder / str(mesh), pair.optimizers[0])
        model.load_checkpoint(folder / str(mesh), pair.optimizers[0])
        # A new thread's current device is GPU 0.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(pair.backward).result()
        tokens, _ = text()
        torch.testing.assert_close(model.eval()(tokens), plain.eval()(tokens.to(own)).cpu(), **TOLERANCE)
        torch.testing.assert_close(model.full_state_dict(), dict(plain.cpu().state_dict()), **TOLERANCE)


def repeat_dropout_when_recomputing(_):
    plain, (x, y), gradients = mlp(6, 8, 8, 8, 8, 4, dropout=0.3), rows(), []
    for recompute, seed in [(False, 1), (True, 1), (True, 2)]:
        model = compile(copy.deepcopy(plain), (x,), microbatches=2, recompute=recompute)
        torch.manual_seed(seed)
        model.train_step(x, target=y, loss_fn=F.cross_entropy)
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(gradients[0], gradients[1])
    assert not torch.equal(gradients[1][0], gradients[2][0])


def be_refused(_):
    with pytest.raises(FxsplitError, match=r"would share a GPU.*one rank for each GPU"):
        compile(mlp(6, 8, 4), rows()[:1])


def test_a_job_with_nccl_trains_as_the_plain_model_does(tmp_path):
    spawn(train_on_every_gpu, min(torch.cuda.device_count(), 2), tmp_path)


def test_recomputation_repeats_a_gpus_draws(tmp_path):
    spawn(repeat_dropout_when_recomputing, 1, tmp_path)


def test_more_ranks_than_gpus_are_refused_on_every_rank(tmp_path):
    spawn(be_refused, torch.cuda.device_count() + 1, tmp_path)
