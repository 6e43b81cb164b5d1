import json

import pytest

BLOCKS = {"block_out_channels": [32], "layers_per_block": 1, "sample_size": 16}
UNET = BLOCKS | {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
XL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}
CONFIGS = {
    "UNet2DModel": BLOCKS | {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]},
    "UNet2DConditionModel": UNET | XL,
    "FluxTransformer2DModel": {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True},
    "PixArtTransformer2DModel": {"num_layers": 1, "caption_channels": 64},
    "CogVideoXTransformer3DModel": {"num_layers": 1},
    "WanTransformer3DModel": {"num_layers": 1},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gets_the_inputs_that_its_model_takes(explain, tmp_path, name):
    (tmp_path / "model.json").write_text(json.dumps({"_class_name": name} | CONFIGS[name]))
    report = explain("model.json", "--inference", "--dtype", "bf16", "-d", "h100", "--json").report
    assert (report["model"], report["mode"], report["fits"]) == (name, "graph", True)


@pytest.mark.parametrize(("words", "change"), [(["-i", "1x16x8x8"], {}), ([], {"sample_height": "tall"})])
def test_inputs_that_do_not_suit_are_refused_and_not_said_to_fit(explain, tmp_path, words, change):
    config = {"_class_name": "CogVideoXTransformer3DModel", "num_layers": 1}
    (tmp_path / "model.json").write_text(json.dumps(config | change))
    result = explain("model.json", "--inference", "-d", "h100", *words)
    assert (result.code, result.out) == (1, "")


def test_a_pipelines_folder_stands_for_its_denoiser_and_a_shape_for_the_latents(explain, tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionPipeline", "unet": []}))
    (tmp_path / "unet" / "config.json").write_text(json.dumps({"_class_name": "UNet2DConditionModel"} | UNET))
    report = explain(".", "--inference", "-i", "2x4x8x24", "-d", "t4", "--json").report
    prompt = "encoder_hidden_states: float32[2, 77, 1280]"
    assert report["inputs"] == ["sample: float32[2, 4, 8, 24]", "timestep: float32[2]", prompt]
