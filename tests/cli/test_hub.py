import json

import pytest

from fxsplit.cli.adapting import bits_per_weight

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("architecture", "fields", "inputs"),
    [
        ("LlamaForCausalLM", SMALL, ["input_ids: int64[4, 16]", "labels: int64[4, 16]"]),
        ("BertForSequenceClassification", SMALL, ["input_ids: int64[4, 16]", "labels: int64[4]"]),
        (
            "ViTForImageClassification",
            SMALL | {"image_size": 32, "dtype": "bfloat16"},
            ["pixel_values: bfloat16[4, 3, 32, 32]", "labels: int64[4]"],
        ),
        (
            "T5Model",
            {"d_model": 16, "d_ff": 16, "num_layers": 1},
            ["input_ids: int64[4, 16]", "decoder_input_ids: int64[4, 16]"],
        ),
    ],
    ids=["llama", "bert", "vit", "t5"],
)
def test_a_folder_with_only_a_config_gets_inputs_for_its_task(explain, architecture, fields, inputs):
    getattr(transformers, architecture).config_class(architectures=[architecture], **fields).save_pretrained("model")
    report = explain("model", "--batch", "4", "--seq", "16", "-d", "2x T4", "--json").report
    assert (report["model"], report["inputs"], report["mode"]) == (architecture, inputs, "graph")


def test_one_shape_is_the_models_main_input(explain):
    transformers.BertConfig(**SMALL).save_pretrained("model")
    assert explain("model", "-i", "2x8", "-d", "t4", "--json").report["inputs"] == ["input_ids: int64[2, 8]"]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("{", "config.json"),
        ('{"model_type": "toaster"}', "toaster"),
    ],
)
def test_a_config_that_cannot_be_built_is_named(explain, tmp_path, config, said):
    (tmp_path / "config.json").write_text(config)
    result = explain("config.json", "-d", "t4")
    assert result.code == 1
    assert said in result.err


#: One layer of Llama 2 7B, and the parameters of its linear layers and of all the rest.
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "torch_dtype": "float16"}
LINEAR, OTHER = 4096 * (4 * 4096 + 3 * 11008), 4096 * (2 * 32000 + 3)


@pytest.fixture
def llama(explain, tmp_path):
    def run(flags, **fields):
        (tmp_path / "my llama.json").write_text(json.dumps(LLAMA | fields))
        return explain("my llama.json", *flags.split())

    return run


def held(report, kind):
    return sum(device["memory_bytes"][kind] for device in report["devices"])


def test_qlora_trains_only_adapters_on_all_layers_but_the_head(llama):
    report = llama("--batch 2 --seq 64 --lora 8 --quantize 4BIT -d 3090 --json").report
    adapters = 4 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert held(report, "gradients") == adapters
    assert held(report, "weights") == pytest.approx(LINEAR * 4.5 / 8 + 2 * OTHER + adapters, rel=1e-4)
    assert report["tokens_per_s"] == 64 * report["samples_per_s"] == pytest.approx(128 / report["step_time_s"])


def test_a_step_that_writes_to_a_buffer_is_not_counted_as_replayed(explain):
    long = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0}
    speeds = []
    for rope in ({"rope_type": "default"}, long):
        transformers.Phi3Config(architectures=["Phi3ForCausalLM"], rope_parameters=rope, **SMALL).save_pretrained("phi")
        speeds.append(explain("phi", "--seq", "8", "--generate", "32", "-d", "h100", "--json").report["tokens_per_s"])
    assert speeds[1] < 0.8 * speeds[0]


def test_generation_reads_the_configs_own_quantization_and_an_old_architecture(llama):
    fields = {"architectures": ["LLaMAForCausalLM"], "quantization_config": {"quant_method": "awq", "bits": 4}}
    result = llama("--seq 1000 --generate 3000 -d t4 --json", **fields)
    assert "planned as LlamaForCausalLM" in result.err
    assert held(result.report, "cache") == pytest.approx(2 * 4000 * 4096 * 2, rel=1e-3)
    assert result.report["first_token_s"] > 2 * 1000 * LINEAR / 65e12
    # A token reads the packed layer and the head, and on average a cache of 2,500 tokens.
    least_s = (LINEAR / 2 + 2 * 4096 * 32000 + 2 * 2500 * 4096 * 2) / 300e9
    generate_s = 1e-3
    assert least_s < 1 / result.report["tokens_per_s"] - generate_s < 2 * least_s


def test_a_refusal_for_full_training_offers_lora(llama):
    result = llama("--batch 1 --seq 64 -d 3090 --max-memory 2GiB")
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("It does not fit. Not even a batch of 1 fits.")
    assert "With --lora 16, it fits." in result.err


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, 8),
        ({"quant_method": "gptq", "bits": 3, "group_size": -1}, 3),
        ({"quant_method": "awq", "w_bit": 4, "group_size": 128}, 4.16),
        ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, 8),
        ({"config_groups": {"0": {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}}}, 4),
        ({"quant_method": "quanto", "activations": "int8", "weights": "int2"}, 2),
        ({"quant_method": "mxfp4"}, 4.25),
    ],
)
def test_a_configs_quantization_gives_the_width_of_a_weight(settings, bits):
    assert bits_per_weight(settings) == pytest.approx(bits, abs=0.01)


def test_a_refusal_offers_offloading_which_then_fits_and_is_saved(llama, explain):
    flags = "--batch 1 --seq 64 --inference -d 3090 --max-memory 640MiB"
    assert "With --offload it would run" in llama(flags).err
    report = llama(f"{flags} --offload --json --save plan.json").report
    assert report["fits"]
    assert report["offload"]["host_bytes"] > 256 << 20
    assert explain("plan.json", "--json").report["offload"] == report["offload"]
    assert "on the host, which has" in llama(f"{flags} --offload --max-memory cpu=100MiB").err


def test_generating_past_the_last_position_warns(llama):
    assert "past the 64 positions" in llama("--generate 9 -d t4", max_position_embeddings=64).err
