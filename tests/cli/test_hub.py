import pytest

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
        ('{"model_type": "bert", "architectures": ["MyBert"]}', "no MyBert"),
    ],
)
def test_a_config_that_cannot_be_built_is_named(explain, tmp_path, config, said):
    (tmp_path / "config.json").write_text(config)
    result = explain("config.json", "-d", "t4")
    assert result.code == 1
    assert said in result.err
