import diffusers
import pytest
import torch
import transformers as T

import fxsplit
from tests import zoo
from tests.device_memory import cap
from tests.integrations.models import tokenizer
from tests.recipes import run_recipe
from tests.support import TWO, assert_close, devices_of, report

MODELS = ("text_encoder", "unet", "vae")


def stable_diffusion():
    """Its three models have weights of similar sizes."""
    small = {"layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        4,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=64,
        **small,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), mid_block_add_attention=False, **small)
    text = T.CLIPTextModel(T.CLIPTextConfig(**zoo.SMALL | {"num_hidden_layers": 2}, bos_token_id=1, eos_token_id=2))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(
        vae.eval(), text.eval(), tokenizer(), unet.eval(), scheduler, None, None, requires_safety_checker=False
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def paint(pipe, side=8):
    generator = torch.Generator().manual_seed(0)
    settings = {"height": side, "width": side, "num_inference_steps": 2, "output_type": "pt"}
    return pipe("3 4 5", generator=generator, **settings).images


def weights_bytes(pipe):
    return sum(each.nbytes for name in MODELS for each in getattr(pipe, name).parameters())


def homes(pipe):
    return [each.device for name in MODELS for each in getattr(pipe, name).parameters()]


def test_the_recipe(tmp_path):
    pipe = stable_diffusion()
    pipe.unet.register_to_config(sample_size=8)
    pipe.save_pretrained(tmp_path)
    got, want = (run_recipe("huggingface.md", "diffusers", split=each, name=tmp_path) for each in (True, False))
    pipe = got["pipe"]
    assert got["image"].size == want["image"].size
    assert_close(paint(pipe), paint(want["pipe"]))
    assert (set(map(str, homes(pipe))), report(pipe)["mode"]) == (set(TWO), "graph")
    assert diffusers.StableDiffusionImg2ImgPipeline(**pipe.components).device == torch.device("sim:0")
    assert_close(paint(fxsplit.restore(pipe)), paint(want["pipe"]))
    assert pipe.device == torch.device("cpu")


@pytest.mark.filterwarnings("error:fxsplit tries the call again", "error:.*keep moving")
@pytest.mark.parametrize(("devices", "share", "offload"), [(TWO, 0.8, False), (TWO[:1], 0.7, True)])
def test_no_device_holds_it_all_and_the_weights_come_to_rest(devices, share, offload):
    pipe = stable_diffusion()
    want = paint(pipe)
    cap(devices, share * weights_bytes(pipe))
    fxsplit.compile(pipe, devices=devices, offload=offload)
    placements = []
    for _ in range(3):
        assert_close(paint(pipe), want)
        placements.append(homes(pipe))
    assert placements[1] == placements[2]
    assert report(pipe)["mode"] == "graph"


def test_max_memory_is_for_all_the_models_and_pins_name_them():
    pipe = stable_diffusion()
    want, limit = paint(pipe), int(0.8 * weights_bytes(pipe))
    with pytest.raises(fxsplit.DoesNotFitError, match=r"unet.*offload=True"):
        fxsplit.compile(pipe, devices=TWO, max_memory={"sim": limit // 2})
    assert set(homes(pipe)) == {torch.device("cpu")}
    pipe.enable_model_cpu_offload(device="sim:0")
    fxsplit.compile(pipe, devices=TWO, max_memory={"sim": limit}, pin={"vae": "sim:1"})
    assert_close(paint(pipe), want)
    assert devices_of(pipe.vae) == {"sim:1"}
    for device in TWO:
        weights = (each for name in MODELS for each in getattr(pipe, name).parameters())
        assert 0 < sum(each.nbytes for each in weights if str(each.device) == device) < limit


@pytest.mark.filterwarnings("ignore:fxsplit runs the model eagerly")
@torch.no_grad()
def test_a_step_cache_that_is_enabled_later_skips_the_same_blocks():
    def denoise(wrap):
        torch.manual_seed(0)
        widths = {"joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
        model = wrap(diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 8, 1, **widths).eval())
        x, text, ids = torch.randn(1, 3, 4), torch.randn(1, 3, 4), torch.zeros(3, 3)
        for step in range(4):
            if step == 1:
                model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
            with model.cache_context("cond"):
                x = x - 0.05 * model(x, text, text[:, 0], torch.ones(1), ids, ids).sample
        return x

    split = denoise(lambda model: fxsplit.compile(model, devices=TWO, split_at=["single_transformer_blocks.0"]))
    assert_close(split, denoise(lambda model: model), tolerance=1e-5)
