"""What runs on a host, and what crosses the link."""

import gc
import threading

import pytest
import torch
from torch import nn

import fxsplit
from tests import zoo
from tests.backends.ssh.loopback import wait_until
from tests.backends.ssh.models import Net, is_remote, spread
from tests.support import assert_close, assert_same_state, assert_same_step, report, split


def test_bert_matches_on_new_shapes_and_in_eval(host):
    build, make_inputs, _ = zoo.MODELS["bert_masked_lm"]
    model, reference = split(build(), ["cpu", host.cpu], split_at="bert.encoder.layer.2", microbatches=3)
    for batch, growth in ((4, 0), (5, 1)):
        assert_same_step(model, reference, **make_inputs(batch, growth)[1])
    assert (report(model)["mode"], report(model)["microbatches"]) == ("graph", 3)
    with torch.inference_mode():
        assert_same_step(model.eval(), reference.eval(), **make_inputs(4, 0)[1])


@pytest.mark.parametrize("recompute", [False, True])
def test_one_sequence_is_divided_along_its_tokens(host, recompute):
    model, reference = split(
        zoo.llama(), ["cpu", host.cpu], split_at="model.layers.1", microbatches=3, recompute=recompute
    )
    tokens = zoo.tokens(1, 12)
    assert_same_step(model, reference, tokens, labels=tokens)
    assert (report(model)["mode"], report(model)["microbatches"]) == ("graph", 3)
    assert report(model)["divided"] == "tokens"
    with torch.inference_mode():
        assert_same_step(model.eval(), reference.eval(), tokens)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_accelerators_at_both_ends_work_with_recomputation(host, microbatches):
    model, reference = spread(Net(), host.gpus[0], "sim:0", microbatches=microbatches, recompute=True)
    for device in ("cpu", "sim:0"):
        assert_same_step(model, reference, torch.randn(4, 8), device=device)
    for each in (model, reference):
        torch.optim.Adam(each.parameters()).step()
    assert_same_state(model, reference)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_data_between_two_devices_of_a_host_stays_there(host, microbatches):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4096), nn.Linear(4096, 4))
    model, reference = split(layers, ["cpu", *host.gpus], split_at=[1, 2], microbatches=microbatches)
    x = torch.randn(32, 8)
    assert_same_step(model, reference, x)
    before = host.relay.bytes
    model(x).sum().backward()
    assert host.relay.bytes - before < 32 * 4096 * 4 / 8


def test_every_microbatch_is_sent_before_any_reply_is_needed(host):
    model, _ = spread(Net(), host.cpu, microbatches=4)
    x = torch.randn(4096, 8)
    model(x)
    link, before, results = host.relay, host.relay.up.bytes, []
    caller = threading.Thread(target=lambda: results.append(model(x)))
    link.down.open.clear()
    try:
        caller.start()
        wait_until(lambda: link.up.bytes - before > 4096 * 16 * 4, limit_s=10)
        assert not results
    finally:
        link.down.open.set()
        caller.join()
    assert results[0].shape == (4096, 4)


def test_without_pins_the_cut_is_where_little_data_crosses(host):
    widths = [8, 2048, 2048, 4, 2048, 2048]
    layers = nn.Sequential(*map(nn.Linear, widths, widths[1:]), nn.Linear(2048, 1)).requires_grad_(False).to("meta")
    plan = fxsplit.plan(
        layers,
        devices=["cpu", host.cpu],
        example_args=torch.empty(256, 8, device="meta"),
        max_memory={"cpu": "30MiB", host.cpu: "30MiB"},
        microbatches=1,
    )
    stages = fxsplit.explain(plan).to_dict()["stages"]
    assert {stage["device"] for stage in stages} == {"cpu", host.cpu}
    assert plan.weights["1.weight"].device == plan.weights["2.weight"].device != plan.weights["3.weight"].device


class Ragged(Net):
    def forward(self, rows):
        kept = [row for row in rows if row.sum().item() != 0]
        batch = {"input": nn.utils.rnn.pad_sequence([self.near(row) for row in kept], batch_first=True)}
        return self.far(**batch).sum(1)


def test_local_code_may_be_any_python_and_new_lengths_send_no_weights(host):
    model, reference = spread(Ragged(width=4096), host.cpu)
    for lengths in ((2, 3), (4, 2, 5), (7, 3)):
        rows = [torch.randn(length, 8) for length in lengths]
        before = host.relay.bytes
        model(rows)
        sent = host.relay.bytes - before
        assert_same_step(model, reference, rows)
    assert sent < model.far[2].weight.nbytes / 2
    assert report(model)["mode"] == "eager"
    x = torch.randn(3, 16)
    torch.testing.assert_close(model.far(x), reference.far(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.layer = nn.Parameter(torch.ones(16)), nn.Linear(16, 4)

    def forward(self, x):
        return self.layer(self.scale * (x if x.sum() > 0 else -x))


def test_a_pinned_part_that_cannot_be_captured_says_what_to_do(host):
    model, _ = spread(Net(Branching()), host.cpu)
    with pytest.raises(fxsplit.FxsplitError, match=r"far cannot run on ssh://.*test_stages.py.*inner layers"):
        model(torch.randn(4, 8))


def test_python_between_layers_that_the_planner_sent_away_runs_here(host):
    model, reference = split(Net(Branching()), ["cpu", host.cpu], split_at="far")
    assert_same_step(model, reference, torch.randn(4, 8))
    assert is_remote(model.far.scale)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.used, self.unused = nn.BatchNorm1d(16), nn.Linear(16, 4), nn.Linear(16, 4)
        self.shifts = nn.ParameterList(torch.zeros(4, 4) for _ in range(2))

    def forward(self, x):
        x = self.norm(x)
        return self.used(x) + self.shifts[0] + self.shifts[1], self.unused(x)


def test_buffers_update_and_gradients_stay_apart_or_none(host):
    model, reference = spread(Net(Heads()), host.cpu)
    for x in torch.randn(2, 4, 8):
        for each in (model, reference):
            each(x)[0].square().sum().backward()
    assert model.far.unused.weight.grad is None
    assert_same_state(model, reference)


def test_dropout_on_the_host_follows_the_seed_here(host):
    model, _ = spread(Net(nn.Sequential(nn.Linear(16, 64), nn.Dropout())), host.cpu)

    def kept(seed):
        torch.manual_seed(seed)
        return model(torch.ones(8, 8)) != 0

    assert torch.equal(kept(1), kept(1))
    assert not torch.equal(kept(1), kept(2))
    assert 0.4 < kept(1).float().mean() < 0.6


def test_autocast_and_a_retained_graph_work(host):
    model, reference = spread(Net(), host.cpu)
    x = torch.randn(4, 8)
    with torch.autocast("cpu"):
        outputs = model(x), reference(x)
    assert_close(*outputs)
    for output in outputs:
        output.sum().backward(retain_graph=True)
        output.sum().backward()
    assert_same_state(model, reference)


def test_a_result_that_is_dropped_frees_its_activations(host):
    model, _ = spread(Net(width=4096), host.gpus[0], microbatches=1)
    x = torch.randn(64, 8)
    model(x)
    stream = model.far[0].weight.handle.stream
    gc.collect()
    idle = stream.ask("free_bytes")
    output = model(x)
    assert stream.ask("free_bytes") <= idle - 64 * 4096 * 4
    del output
    assert stream.ask("free_bytes") == idle


def test_a_remote_layer_can_be_called_before_there_is_a_plan(host):
    layers = nn.ModuleDict({"near": nn.Linear(64, 64), "far": nn.Linear(4, 4)})
    model, reference = spread(layers, host.cpu)
    for x in (torch.randn(3, 4), torch.randn(0, 4)):
        torch.testing.assert_close(model.far(x), reference.far(x))
    assert is_remote(model.far.weight)


def test_eager_mode_is_refused(host):
    model, _ = spread(Net(), host.cpu, mode="eager")
    with pytest.raises(fxsplit.FxsplitError, match="runs only graphs"):
        model(torch.randn(4, 8))
