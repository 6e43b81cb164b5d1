"""Published architectures with random weights, shrunk where their builders allow it, and a batch for each."""

from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers
from torch import nn
from torchvision import models
from torchvision.models import detection, optical_flow, quantization, segmentation, video
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.efficientnet import FusedMBConvConfig, MBConvConfig
from torchvision.models.video.mvit import MSBlockConfig

BATCH, LENGTH, VOCABULARY, CLASSES = 4, 8, 128, 5

#: For each name, what builds the model and what makes its arguments: a tuple or a dict.
ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], Callable[[], tuple | dict]]] = {}


def add(library, inputs, **builders):
    ARCHITECTURES.update({f"{library}/{name}": (build, inputs) for name, build in builders.items()})


def images(*size):
    return lambda: (torch.randn(BATCH, 3, *size),)


# ---- torchvision ---------------------------------------------------------------------------------


def narrowed(model, features):
    """Classifiers of 4096 units would be most of the run time."""
    model.classifier = nn.Sequential(nn.Dropout(), nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, CLASSES))
    return model


def vgg():
    widths = [width if width == "M" else width // 16 for width in models.vgg.cfgs["A"]]
    return narrowed(models.VGG(models.vgg.make_layers(widths), init_weights=False), 32 * 49)


def resnet(block=models.resnet.Bottleneck, **settings):
    return models.ResNet(block, [1, 1, 1, 1], CLASSES, **settings)


def regnet():
    blocks = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(blocks, CLASSES)


def efficientnet(first):
    return models.EfficientNet([first(1, 3, 1, 8, 8, 1), MBConvConfig(4, 5, 2, 8, 16, 2)], 0.0, num_classes=CLASSES)


def convnext():
    stages = [models.convnext.CNBlockConfig(8, 16, 2), models.convnext.CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(stages, layer_scale=0.5, num_classes=CLASSES)


def swin(**settings):
    return models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=CLASSES, **settings)


def backbone(width=16):
    layers = (models.resnet.BasicBlock(width, width) for _ in range(2))
    features = nn.Sequential(nn.Conv2d(3, width, 8, 8), *layers)
    features.out_channels = width
    return features


def segmenter(kind, head):
    return kind(models._utils.IntermediateLayerGetter(backbone(), {"2": "out"}), head(16, CLASSES))


def detector(kind, **settings):
    return kind(backbone(), min_size=64, max_size=64, **settings)


def two_stage(kind, **settings):
    box_head = detection.faster_rcnn.TwoMLPHead(16 * 49, 32)
    predictor = detection.faster_rcnn.FastRCNNPredictor(32, 2)
    anchors = {"rpn_anchor_generator": AnchorGenerator(((16, 32),), ((1.0,),)), "rpn_post_nms_top_n_train": 4}
    return detector(kind, box_head=box_head, box_predictor=predictor, **anchors, **settings)


def scenes():
    def target():
        return {
            "boxes": torch.tensor([[8.0, 8.0, 40.0, 44.0]]),
            "labels": torch.tensor([1]),
            "masks": torch.randint(2, (1, 64, 64), dtype=torch.uint8),
            "keypoints": torch.tensor([[[20.0, 20.0, 1.0]] * 17]),
        }

    return [torch.rand(3, 64, 64) for _ in range(2)], [target() for _ in range(2)]


def video_resnet(convolutions, stem):
    return video.VideoResNet(video.resnet.BasicBlock, convolutions, [1, 1, 1, 1], stem, CLASSES)


def s3d():
    model = video.S3D(CLASSES)
    model.avgpool = nn.AdaptiveAvgPool3d(1)
    return model


def mvit():
    blocks = [MSBlockConfig(1, 16, 16, [3, 3, 3], [3, 3, 3], [1, 1, 1], [1, 2, 2]) for _ in range(3)]
    return video.MViT((32, 32), 4, blocks, True, True, True, True, 0.0, num_classes=CLASSES)


add(
    "torchvision",
    images(64, 64),
    alexnet=lambda: narrowed(models.AlexNet(), 256 * 36),
    vgg=vgg,
    resnet=partial(resnet, models.resnet.BasicBlock),
    resnext=partial(resnet, groups=4, width_per_group=4),
    wide_resnet=partial(resnet, width_per_group=80),
    quantizable_resnet=lambda: quantization.QuantizableResNet(quantization.resnet.QuantizableBasicBlock, [1] * 4),
    squeezenet=partial(models.squeezenet1_1, num_classes=CLASSES),
    densenet=partial(models.DenseNet, 8, (2, 2, 2), 16, num_classes=CLASSES),
    googlenet=partial(models.GoogLeNet, CLASSES, init_weights=False),
    shufflenet=partial(models.ShuffleNetV2, [2, 2, 2], [8, 16, 32, 64, 64], CLASSES),
    mobilenet_v2=partial(models.MobileNetV2, CLASSES, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]),
    mobilenet_v3=partial(models.mobilenet_v3_small, num_classes=CLASSES, width_mult=0.25),
    mnasnet=partial(models.MNASNet, 0.2, CLASSES),
    efficientnet=partial(efficientnet, MBConvConfig),
    efficientnet_v2=partial(efficientnet, FusedMBConvConfig),
    regnet=regnet,
    convnext=convnext,
    vit=partial(models.VisionTransformer, 64, 16, 3, 2, 32, 64, num_classes=CLASSES),
    swin=swin,
    swin_v2=partial(
        swin,
        block=models.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=models.swin_transformer.PatchMergingV2,
    ),
    maxvit=partial(models.MaxVit, (64, 64), 8, 4, [16, 32], [1, 1], 8, 0.0, num_classes=CLASSES),
    fcn=partial(segmenter, segmentation.FCN, segmentation.fcn.FCNHead),
    deeplabv3=partial(segmenter, segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead),
    lraspp=lambda: segmentation.LRASPP(
        models._utils.IntermediateLayerGetter(backbone(), {"1": "low", "2": "high"}), 16, 16, CLASSES
    ),
)
add("torchvision", images(107, 107), inception_v3=partial(models.Inception3, CLASSES, False, init_weights=False))
add(
    "torchvision",
    scenes,
    faster_rcnn=partial(two_stage, detection.FasterRCNN),
    mask_rcnn=lambda: two_stage(detection.MaskRCNN, mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(256, 8, 2)),
    keypoint_rcnn=lambda: two_stage(
        detection.KeypointRCNN,
        keypoint_head=detection.keypoint_rcnn.KeypointRCNNHeads(16, (16,)),
        keypoint_predictor=detection.keypoint_rcnn.KeypointRCNNPredictor(16, 17),
    ),
    retinanet=lambda: detector(
        detection.RetinaNet, num_classes=2, anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),))
    ),
    fcos=lambda: detection.FCOS(backbone(32), 2, 64, 64, anchor_generator=AnchorGenerator(((8,),), ((1.0,),))),
    ssd=lambda: detection.ssd.SSD(
        backbone(), DefaultBoxGenerator([[2]], scales=[0.4, 0.6]), (64, 64), 2, head=detection.ssd.SSDHead([16], [4], 2)
    ),
)
add(
    "torchvision",
    images(4, 32, 32),
    r3d=partial(video_resnet, [video.resnet.Conv3DSimple] * 4, video.resnet.BasicStem),
    r2plus1d=partial(video_resnet, [video.resnet.Conv2Plus1D] * 4, video.resnet.R2Plus1dStem),
    mvit=mvit,
    swin3d=partial(video.SwinTransformer3d, [2, 4, 4], 16, [2, 2], [2, 4], [2, 4, 4], num_classes=CLASSES),
)
add("torchvision", images(8, 64, 64), s3d=s3d)
add(
    "torchvision",
    lambda: {"image1": torch.rand(2, 3, 128, 128), "image2": torch.rand(2, 3, 128, 128), "num_flow_updates": 2},
    raft=optical_flow.raft_small,
)

# ---- timm ----------------------------------------------------------------------------------------

_TRANSFORMER = {"img_size": 64, "embed_dim": 32, "depth": 3, "num_heads": 2}
_TIMM = {
    "test_byobnet": {},
    "test_efficientnet_evos": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 32, 64)},
    "deit_tiny_distilled_patch16_224": _TRANSFORMER,
    "beit_base_patch16_224": _TRANSFORMER,
    "eva02_tiny_patch14_224": _TRANSFORMER | {"patch_size": 16},
    "cait_xxs24_224": _TRANSFORMER,
    "xcit_nano_12_p16_224": _TRANSFORMER,
    "pvt_v2_b0": {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 40, 64)},
    "edgenext_xx_small": {"depths": (1, 2, 2, 1)},
    "resnest14d": {},
    "inception_next_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 32, 64)},
}
add(
    "timm",
    images(64, 64),
    **{name: partial(timm.create_model, name, num_classes=CLASSES, **sizes) for name, sizes in _TIMM.items()},
)
add(
    "timm",
    images(64, 64),
    mixer=partial(timm.models.MlpMixer, CLASSES, 64, embed_dim=32, num_blocks=3),
    poolformer=partial(timm.models.MetaFormer, num_classes=CLASSES, depths=(1, 2), dims=(8, 16)),
    focalnet=partial(timm.models.FocalNet, num_classes=CLASSES, embed_dim=8, depths=(1, 1, 1, 1)),
    convmixer=partial(timm.models.ConvMixer, 16, 3, num_classes=CLASSES),
)

# ---- transformers --------------------------------------------------------------------------------

#: Small values for the settings of any config that has them.
_SMALL = {
    name: value
    for value, names in {
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
        32: "hidden_size d_model n_embd n_embed dim embedding_size image_size projection_dim pooler_hidden_size",
        64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner max_position_embeddings",
        3: "num_hidden_layers n_layer n_layers",
        2: "num_layers encoder_layers decoder_layers num_decoder_layers num_experts_per_tok eos_token_id",
        4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
        "num_key_value_heads num_experts num_local_experts n_routed_experts",
        8: "head_dim d_kv patch_size",
        16: "moe_intermediate_size shared_expert_intermediate_size",
        1: "bos_token_id decoder_start_token_id",
        0: "pad_token_id",
    }.items()
    for name in names.split()
}


def small_config(kind, **settings):
    defaults = kind()
    small = {name: value for name, value in _SMALL.items() if name in defaults.to_dict()}
    small |= {name: 0.0 for name, value in defaults.to_dict().items() if "drop" in name and isinstance(value, float)}
    parts = {name: part for name in kind.sub_configs if (part := getattr(defaults, name)) is not None}
    return kind(**small | {name: small_config(type(part)) for name, part in parts.items()} | settings)


def hub(inputs, names, **settings):
    def build(name):
        kind = getattr(transformers, name)
        return kind(small_config(kind.config_class, **settings))

    add("transformers", inputs, **{name: partial(build, name) for name in names.split()})


def text():
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(4, VOCABULARY, mask.shape), "attention_mask": mask}


def transcripts():
    labels = torch.randint(4, VOCABULARY, (BATCH, LENGTH))
    labels[0, 3:] = -100
    return {"labels": labels}


def labelled_text():
    return text() | transcripts()


def pictures():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32)}


def labelled_pictures():
    return pictures() | {"labels": torch.randint(2, (BATCH,))}


def illustrated_text():
    batch = labelled_text() | pictures()
    batch["input_ids"] = torch.cat([torch.full((BATCH, 16), 3), batch["input_ids"]], 1)
    return {"input_ids": batch["input_ids"], "labels": batch["input_ids"], "pixel_values": batch["pixel_values"]}


hub(
    labelled_text,
    "BertForMaskedLM RobertaForMaskedLM DistilBertForMaskedLM AlbertForMaskedLM ElectraForMaskedLM "
    "DebertaV2ForMaskedLM MPNetForMaskedLM ModernBertForMaskedLM RoFormerForMaskedLM ConvBertForMaskedLM "
    "GPT2LMHeadModel GPTNeoXForCausalLM OPTForCausalLM BloomForCausalLM FalconForCausalLM LlamaForCausalLM "
    "MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM PhiForCausalLM "
    "Phi3ForCausalLM Olmo2ForCausalLM CohereForCausalLM MambaForCausalLM "
    "MixtralForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM GraniteMoeForCausalLM "
    "GptOssForCausalLM BartForConditionalGeneration PegasusForConditionalGeneration "
    "M2M100ForConditionalGeneration",
)
hub(labelled_text, "GPTJForCausalLM", rotary_dim=4)
hub(labelled_text, "T5ForConditionalGeneration MT5ForConditionalGeneration", decoder_start_token_id=0)
hub(labelled_text, "SwitchTransformersForConditionalGeneration", decoder_start_token_id=0, router_jitter_noise=0.0)
hub(labelled_pictures, "ViTForImageClassification DeiTForImageClassification Dinov2ForImageClassification")
hub(labelled_pictures, "BeitForImageClassification")
hub(labelled_pictures, "SegformerForImageClassification", num_attention_heads=[1, 2, 5, 8], sr_ratios=[2, 2, 1, 1])
hub(pictures, "YolosForObjectDetection", image_size=[32, 32], num_detection_tokens=4)
hub(
    pictures,
    "DetrForObjectDetection",
    backbone_config=transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1]),
    num_queries=4,
)
hub(lambda: text() | pictures() | {"return_loss": True}, "CLIPModel SiglipModel")
hub(illustrated_text, "LlavaForConditionalGeneration", image_token_index=3)
hub(
    lambda: {"input_values": torch.randn(BATCH, 400), "labels": torch.randint(4, VOCABULARY, (BATCH, 3))},
    "Wav2Vec2ForCTC HubertForCTC WavLMForCTC",
    conv_dim=(16, 16),
    conv_stride=(5, 4),
    conv_kernel=(10, 4),
    num_conv_pos_embeddings=8,
    mask_time_prob=0.0,
)
hub(
    lambda: {"input_features": torch.randn(BATCH, 80, 32)} | transcripts(),
    "WhisperForConditionalGeneration",
    max_source_positions=16,
)
hub(
    lambda: {"input_values": torch.randn(BATCH, 32, 32), "labels": torch.randint(2, (BATCH,))},
    "ASTForAudioClassification",
    max_length=32,
    num_mel_bins=32,
)
