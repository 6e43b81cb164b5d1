import json

import transformers
from PIL import Image

from examples import batch_norm, bert_trainer, lora_one_sequence, style_transfer
from examples.benchmarks import sweep
from tests import simdev, zoo
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.integrations.models import tokenizer
from tests.support import TWO, devices_of, report


def test_bert_learns_under_trainer_and_is_saved(tmp_path):
    model, metrics = bert_trainer.main(["--devices=sim:0,sim:1", "--tiny", "--steps=30", f"--output={tmp_path}"])
    assert metrics["eval_accuracy"] > 0.7
    assert devices_of(model) == set(TWO)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert saved.classifier.weight.equal(model.classifier.weight.cpu())


def test_lora_learns_on_one_sequence_at_a_time(tmp_path):
    zoo.llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("3 4 5 6 " * 16)
    paths = [f"--model={tmp_path}", f"--text={tmp_path / 'text.txt'}", f"--output={tmp_path / 'adapter'}"]
    _, before, after = lora_one_sequence.main([*paths, "--devices=sim:0,sim:1", "--length=16", "--steps=5"])
    assert after < before
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def paint(tmp_path, *arguments):
    small = ["--random-weights", "--size=32", "--steps=4", f"--output={tmp_path / 'painted.png'}"]
    network, history = style_transfer.main([*small, *arguments])
    assert history[-1] < 0.95 * history[0]
    return network, Image.open(tmp_path / "painted.png")


def test_style_transfer_begins_a_stage_at_each_index(tmp_path):
    network, picture = paint(tmp_path, "--devices=sim:0,sim:1,sim:2,sim:3", "--split-at=4,9,14")
    assert picture.size == (32, 32)
    assert [network[index].weight.device.index for index in (1, 4, 7, 10, 13, 16)] == [0, 1, 1, 2, 2, 3]


def test_style_transfer_divides_the_rows_of_any_picture(tmp_path):
    for index in (0, 1):
        simdev.set_device(index, slowdown=300)
    Image.effect_noise((60, 60), 50).save(tmp_path / "grey.jpg")
    network, picture = paint(tmp_path, "--devices=sim:0,sim:1", f"--content={tmp_path / 'grey.jpg'}")
    assert picture.size == (32, 32)
    assert report(network)["sharded"] == "rows"


def test_a_conv_net_with_batch_norm_learns_on_cpu_workers():
    model, accuracy = batch_norm.main(["--devices=cpu:0,cpu:1", "--steps=25", "--batch=32", "--side=16", "--width=8"])
    assert accuracy > 0.7
    assert report(model)["sharded"] == "samples"


def test_the_sweep_finds_a_difference():
    model, inputs = sweep.prepare("timm/mixer")
    want = sweep.step(model, inputs, "cpu")
    got = want | {"gradient": want["gradient"] | {"head.bias": 1.01 * want["gradient"]["head.bias"]}}
    assert "head.bias" in sweep.difference(got, want)


def test_experts_and_collected_hidden_states_pass_the_sweep(tmp_path):
    names = ["transformers/MixtralForCausalLM", "transformers/LlavaForConditionalGeneration"]
    assert not sweep.main([*names, f"--results={tmp_path / 'sweep.json'}"])
    assert json.loads((tmp_path / "sweep.json").read_text())[names[0]]["fxsplit"]["mode"] == "graph"
