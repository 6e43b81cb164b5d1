"""``weights=`` on a host, and ``fxsplit serve``."""

import copy
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fxsplit
from tests import zoo
from tests.backends.ssh.loopback import running
from tests.backends.ssh.models import Net, address_of, is_remote, train
from tests.support import assert_close, assert_same_state, assert_same_step, split


def loaded(reference, device, source):
    model = copy.deepcopy(reference)
    model.far.to("meta")
    return fxsplit.compile(model, devices=["cpu", device], pin={"near": "cpu", "far": device}, weights={"far": source})


def test_a_checkpoint_that_only_the_host_has_is_read_there(host, caplog):
    caplog.set_level("INFO", "fxsplit")
    reference = Net(width=16384)
    save_file(reference.far.state_dict(), host.folder / "only-there.safetensors")
    fxsplit.plan(Net(), devices=["cpu", host.cpu], example_args=torch.randn(2, 8))
    before = host.relay.bytes
    model = loaded(reference, host.cpu, "only-there.safetensors")
    assert is_remote(model.far[0].weight)
    assert "loading weights on other machines" in caplog.messages
    assert host.relay.bytes - before < reference.far[2].weight.nbytes / 4
    assert_same_step(model, reference, torch.randn(4, 8))


def test_each_machine_reads_its_part_of_one_checkpoint(host, tmp_path):
    build, make_inputs, _ = zoo.MODELS["llama"]
    reference = build()
    reference.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = build()
    inputs = make_inputs(2, 0)[1]
    fxsplit.compile(
        model, devices=["cpu", host.cpu], split_at="model.layers.1", weights=tmp_path, example_kwargs=inputs
    )
    assert is_remote(model.lm_head.weight)
    assert_same_step(model, reference, **inputs)


def test_a_missing_checkpoint_names_the_host(host):
    with pytest.raises(fxsplit.FxsplitError, match=r"127\.0\.0\.1.*no such file"):
        loaded(Net(), host.cpu, "./missing.safetensors")


@pytest.fixture(scope="module")
def served(server, tmp_path_factory):
    """``fxsplit serve``, and an interpreter whose logins find it."""
    state = tmp_path_factory.mktemp("state")
    command, environment = [sys.executable, "-m", "fxsplit", "serve"], os.environ | {"XDG_STATE_HOME": str(state)}
    with running(command, env=environment, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True) as process:
        assert "Serving" in process.stdout.readline()
        yield process, state, server.script("finds-serve", f'XDG_STATE_HOME={state} exec {sys.executable} "$@"')


def test_a_server_keeps_weights_and_keeps_clients_apart(machine, served, monkeypatch, tmp_path):
    reference, file = Net(), tmp_path / "far.safetensors"
    device = machine.url(python=served[2])
    save_file(reference.far.state_dict(), file)
    first = loaded(reference, device, file)
    # Another ssh command is another login, and so another client.
    monkeypatch.setenv("FXSPLIT_SSH_COMMAND", f"ssh -q -F {machine.folder}/config")
    second = loaded(reference, device, file)
    handles = [each.far[0].weight.handle for each in (first, second)]
    assert handles[0].stream.connection is not handles[1].stream.connection
    assert len({each.stream.evaluate(address_of, held=[each]) for each in handles}) == 1

    train(first, torch.optim.SGD(first.parameters(), 0.5), steps=1)
    assert not torch.equal(first.far[0].weight, reference.far[0].weight)
    assert_same_state(second, reference)
    assert_same_state(loaded(reference, device, file), reference)

    changed = Net()
    save_file(changed.far.state_dict(), file)
    assert_close(loaded(changed, device, file).far[0].weight, changed.far[0].weight)


def test_only_the_user_can_read_a_servers_key(served):
    (record,) = (served[1] / "fxsplit").iterdir()
    assert stat.S_IMODE(record.stat().st_mode) == 0o600


def test_one_model_spans_two_hosts(host, machine, served):
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    model, reference = split(layers, [host.cpu, machine.url(python=served[2]), "cpu"], split_at=[1, 2], microbatches=2)
    assert_same_step(model, reference, torch.randn(4, 8))
    for each in (model, reference):
        fxsplit.clip_grad_norm_(each, 0.1)
        torch.optim.AdamW(each.parameters(), foreach=True).step()
    assert_same_state(model, reference)


def test_a_worker_killed_in_mid_step_is_named_and_no_weight_changes(machine, served):
    process, _, python = served
    model, reference = split(Net(), ["cpu", machine.url(python=python)], split_at="far", microbatches=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = model(torch.randn(4, 8)).sum()
    loss.backward(retain_graph=True)
    process.kill()
    with pytest.raises(fxsplit.FxsplitError, match=r"Lost 127\.0\.0\.1"):
        loss.backward()
    with pytest.raises(fxsplit.FxsplitError, match=r"not applied.*Lost 127\.0\.0\.1"):
        optimizer.step()
    assert torch.equal(model.near.weight, reference.near.weight)
