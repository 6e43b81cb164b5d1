"""Plans for described clusters, which need no job."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import fxsplit
from cost_models.collectives import all_reduce_s
from cost_models.link import SHARED_MEMORY, Link
from cost_models.memory import Memory
from fxsplit import DoesNotFitError, FxsplitError, solve
from fxsplit.capture.inputs import Inputs
from fxsplit.cli import main
from fxsplit.distributed import compile, plan
from fxsplit.ranks.agreement import batch_checksum
from fxsplit.ranks.choice import choose
from fxsplit.ranks.mesh import Mesh, Rank, Topology, parse_meshes
from fxsplit.ranks.site_chain import SiteTraits
from fxsplit.ranks.workload import Workload
from tests.ranks.models import Branching, TiedTransformer, mistral, mlp, rows, text, with_a_transposed_tie


def planned(width=8192, layers=8, batch=4, **options):
    with torch.device("meta"):
        return fxsplit.explain(plan(mlp(*[width] * (layers + 1)), (torch.empty(batch, 256, width),), **options))


@pytest.mark.parametrize("value", [{"PP": 2, "tp": "2"}, "pp=2,tp=2", " TP = 2; pp: 2 ", "pp=2 dp=1 tp=2"])
def test_a_mesh_is_read_as_people_write_it(value):
    assert parse_meshes(value, 4) == [Mesh(pp=2, tp=2)]


@pytest.mark.parametrize(
    "value", [{"ep": 4}, {"pp": -2, "dp": -2}, {"pp": 4.0}, "pp=2,pp=2", "4", (2, 2), {"dp": True}]
)
def test_a_mesh_that_is_not_clear_is_refused(value):
    with pytest.raises(FxsplitError, match="mesh must give"):
        parse_meshes(value, 4)


def test_an_all_reduce_moves_each_byte_almost_twice():
    link = Link(latency_s=0.0, bytes_per_s=100.0)
    assert [all_reduce_s(link, ranks, 100) for ranks in (1, 2, 4)] == [0.0, 1.0, 1.5]


def synthetic(sites, slowness, capacity):
    """A chain of ``(time, size)``, on ranks that each have a speed of their own."""

    def measured(factor):
        costs = (solve.Cost(factor * time_s, memory=Memory(weights=size)) for time_s, size in sites)
        chain = tuple(solve.Value(site, (site + 1,), 0) for site in range(len(sites) - 1))
        stated = tuple(solve.SiteCosts("", (cost,)) for cost in costs)
        return {4: solve.Problem(stated, chain, (), (), 4, "inference")}

    ranks = tuple(Rank(0, kind, capacity) for kind in range(len(slowness)))
    topology = Topology(ranks, Link(0.0, 1e15), SHARED_MEMORY)
    return Workload(list(map(measured, slowness)), [SiteTraits()] * len(sites), topology)


@settings(max_examples=25)
@given(
    sites=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=4, max_size=7),
    slowness=st.lists(st.integers(1, 3), min_size=4, max_size=4),
    capacity=st.integers(9, 40),
)
@example(sites=[(1, 8), (2, 3), (1, 6), (9, 5), (1, 6), (1, 6), (1, 5)], slowness=[1, 3, 1], capacity=35)
def test_the_mesh_and_its_cuts_are_the_best_that_brute_force_finds(sites, slowness, capacity):
    def batch_time_s(mesh, cuts):
        stages = [sites[start:end] for start, end in itertools.pairwise([0, *cuts, len(sites)])]
        if any(sum(size for _, size in stage) > capacity for stage in stages):
            return np.inf
        slowest = np.reshape(slowness, (mesh.pp, mesh.dp)).max(1)
        times_s = slowest * [sum(time_s for time_s, _ in stage) for stage in stages]
        return (times_s.sum() + 3 * times_s.max()) / mesh.dp

    meshes = [mesh for mesh in parse_meshes("auto", len(slowness)) if mesh.tp == 1]
    best_s = min(
        batch_time_s(mesh, cuts)
        for mesh in meshes
        for cuts in itertools.combinations(range(1, len(sites)), mesh.pp - 1)
    )
    try:
        (best, *_), _ = choose(synthetic(sites, slowness, capacity), meshes, solve.Goal())
    except DoesNotFitError:
        assert best_s == np.inf
    else:
        assert best.batch_time_s == pytest.approx(best_s, rel=0.01)


def test_a_slower_card_gets_fewer_layers():
    slow, fast = planned(4096, devices="T4,A100 80GB", mesh="pp=2").to_dict()["stages"]
    assert len(slow["modules"]) < len(fast["modules"])


def test_the_network_decides_between_replicas_and_a_pipeline():
    cluster = {"devices": "T4", "nodes": 2, "tensor_parallel": []}
    fast, slow = (planned(layers=4, network=each, **cluster).to_dict() for each in ("nvlink4", "1gbe"))
    assert (fast["mesh"]["dp"], slow["mesh"]["pp"]) == (2, 2)


def test_the_collectives_of_tensor_parallelism_cost_more_on_a_slower_link():
    fast, slow = (
        planned(devices="2x A100 80GB", link=link, mesh="tp=2").to_dict()["step_time_s"] for link in ("nvlink", "10gbe")
    )
    # Four pairs sum 32 MiB forward and all but the first backward, at 80% of 1.25 GB/s.
    assert slow - fast == pytest.approx(7 * 2**25 / 1e9, rel=0.05)


def test_a_thousand_devices_get_a_mesh_that_fits_and_its_runners_up():
    report = planned(32768, devices="8x A100 80GB", link="nvlink", nodes=128, max_memory="20GiB")
    meshes = json.loads(json.dumps(report.to_dict()))["meshes"]
    assert len(meshes) == 6
    assert [each["relative_speed"] for each in meshes] == sorted(
        (each["relative_speed"] for each in meshes), reverse=True
    )
    for each in meshes:
        assert np.prod(list(each["mesh"].values())) == 1024
        assert 2 * 32 * 2**30 / (each["mesh"]["pp"] * each["mesh"]["tp"]) < each["peak_bytes"] <= 20 * 2**30
    assert max(map(len, str(report).splitlines())) <= 80
    assert "on 1024 ranks" in report._repr_html_()


def test_a_model_that_fits_under_no_mesh_says_by_how_much():
    with pytest.raises(DoesNotFitError, match=r"too little.*under the mesh") as raised:
        planned(32768, devices="2x T4")
    assert raised.value.needed_bytes > raised.value.available_bytes


@pytest.mark.parametrize(
    ("build", "batch", "options", "message"),
    [
        (Branching, rows, {}, r"depends on a tensor's values.*models\.py"),
        (lambda: TiedTransformer(heads=3, key_heads=3), text, {"mesh": "tp=2"}, "does not divide the 3 heads of"),
        (with_a_transposed_tie, rows, {}, r"0\.weight overlaps another"),
        (lambda: mlp(6, 4), rows, {"mesh": "tp=2"}, "nothing to divide"),
        (lambda: mlp(6, 4), rows, {"mesh": "pp=2"}, "needs as many layers"),
        (lambda: mlp(6, 8, 4), rows, {"tensor_parallel": ["0"]}, "names 0, which cannot be divided.*Found: 0, 3"),
        (lambda: mlp(6, 8, 4), rows, {"tensor_parallel": "fc1"}, "not a submodule"),
        (lambda: mlp(6, 8, 4), rows, {"split_at": "3", "mesh": "dp=2"}, "does not make the 1 stages"),
        (lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU()), rows, {"split_at": "1"}, "without parameters"),
        (lambda: mlp(6, 8, 4), rows, {"nodes": 513}, "1 to 1,024 devices"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(build, batch, options, message):
    with pytest.raises(FxsplitError, match=message):
        plan(build(), batch()[:1], devices="2x T4", **options)


@pytest.mark.parametrize("is_training", [True, False])
def test_the_cache_that_a_model_builds_does_not_keep_attention_from_being_divided(is_training):
    with torch.set_grad_enabled(is_training):
        job = plan(mistral().train(is_training), text()[:1], devices="2x T4", mesh="tp=2")
    assert [len(group) for group in job.groups] == [4, 3, 4, 3]


def test_a_change_of_any_one_element_or_number_changes_a_batchs_checksum():
    def checksum(tensor, scale=1.0):
        return batch_checksum(Inputs.of((tensor, scale), {}), tensor.device)

    x = torch.zeros(3, 5000)
    changed = [x.flatten().index_fill(0, torch.tensor(at), 1).view_as(x) for at in (0, 1, 2, 7777, 14999)]
    assert len({checksum(x), checksum(x, 2.0), *map(checksum, changed)}) == 7
    assert checksum(changed[1][0, 1:3:5]) == checksum(torch.ones(1))
    assert checksum(changed[3].t().contiguous().t()) == checksum(changed[3])


def test_compile_outside_torchrun_says_how_to_start():
    with pytest.raises(FxsplitError, match="torchrun --nproc-per-node"):
        compile(mlp(6, 4), rows()[:1])


def test_the_command_explains_a_described_cluster(capsys):
    model = ["tests.ranks.models:TiedTransformer", "--batch", "8", "--seq", "5"]
    with pytest.raises(SystemExit, match="0"):
        main(["explain", *model, "-d", "2x T4", "--nodes", "4", "--mesh", "pp=2,dp=2,tp=2", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["mesh"] == {"pp": 2, "dp": 2, "tp": 2}
    assert [stage["device"] for stage in report["stages"]] == ["ranks 0-3", "ranks 4-7"]
