"""Neural style transfer (Gatys, Ecker and Bethge, 2016) on a VGG-19 that is spread over several devices.

    python examples/style_transfer.py --content photo.jpg --style painting.jpg --size 1024
    python examples/style_transfer.py --split-at 4,9,14 --devices cuda:0,cuda:1,cuda:2,cuda:3
    python examples/style_transfer.py --devices cpu:0,cpu:1 --random-weights --size 128     # no GPU and no download

Each device takes some of the image's rows, so more devices paint faster, and allow a larger picture.
With --split-at they take turns instead, and a new stage begins at each index. The indices count the layers that the
script lists, losses included.
"""

import argparse

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import nn
from torchvision import models, transforms
from torchvision.transforms.functional import to_pil_image, to_tensor

import fxsplit

#: Positions in VGG-19's features: the first ReLU of each block gives the style, and relu4_2 the content.
STYLE_LAYERS, CONTENT_LAYER = (1, 6, 11, 20, 29), 22
SMOOTHING, HISTORY = 10.0, 20


class Loss(nn.Module):
    """Passes its input on. In mode "remember" it takes a target, and in "compare" it keeps its distance in ``loss``."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.mode, self.target, self.loss = weight, "off", None, None

    def summarize(self, features):
        return features

    def forward(self, features):
        if self.mode == "remember":
            self.target = self.summarize(features).detach()
        elif self.mode == "compare":
            # Relative to the target, so that one weight suits every layer and every size of picture.
            self.loss = self.weight * F.mse_loss(self.summarize(features), self.target) / self.target.square().mean()
        return features


class ContentLoss(Loss):
    pass


class StyleLoss(Loss):
    def summarize(self, features):
        channels = features[0].flatten(1)
        return channels @ channels.T / channels.shape[1]


def build_network(random_weights, style_weight):
    if random_weights:
        features = models.vgg.make_layers([each if each == "M" else each // 4 for each in models.vgg.cfgs["E"]])
        for layer in features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
    else:
        features = models.vgg19(weights="DEFAULT").features
    layers = [transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    for position, layer in enumerate(features[: STYLE_LAYERS[-1] + 1]):
        layers.append(layer)
        if position in STYLE_LAYERS:
            layers.append(StyleLoss(style_weight))
        if position == CONTENT_LAYER:
            layers.append(ContentLoss(1.0))
    return nn.Sequential(*layers).requires_grad_(False).eval()


def load(path, size):
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGB")
    return to_tensor(ImageOps.contain(picture, (size, size)))[None]


def sunset(size):
    y, x = torch.meshgrid(torch.linspace(0, 1, size), torch.linspace(0, 1, size), indexing="ij")
    picture = torch.stack([0.5 + 0.5 * y, 0.6 - 0.1 * y, 0.9 - 0.6 * y])
    picture[:, (x - 0.65).hypot(y - 0.35) < 0.16] = torch.tensor([[1.0], [0.95], [0.6]])
    picture[:, y > 0.68 + 0.1 * torch.sin(7 * x)] = torch.tensor([[0.1], [0.2], [0.15]])
    return picture[None]


def swirls(size):
    y, x = torch.meshgrid(torch.arange(size) / 3, torch.arange(size) / 3, indexing="ij")
    wave = (1 + torch.sin(y + 3 * torch.sin(x / 4) + 2 * torch.cos(y / 5))) / 2
    return torch.stack([0.05 + 0.9 * wave**3, 0.15 + 0.7 * wave**2, 0.35 + 0.4 * wave - 0.4 * wave**4])[None]


def paint(network, image, content, style, optimizer):
    """Change ``image`` in place, and return the loss at each step."""
    losses = [layer for layer in network if isinstance(layer, Loss)]
    for kind, picture in ((ContentLoss, content), (StyleLoss, style)):
        for layer in losses:
            layer.mode = "remember" if isinstance(layer, kind) else "off"
        with torch.no_grad():
            network(picture)
    for layer in losses:
        layer.mode = "compare"
    history = []

    def closure():
        optimizer.zero_grad()
        network(image)
        roughness = image.diff(dim=2).square().mean() + image.diff(dim=3).square().mean()
        total = 1e3 * (sum(layer.loss for layer in losses) + SMOOTHING * roughness)
        total.backward()
        history.append(total.item())
        return total

    optimizer.step(closure)
    return history


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--content", help="a picture; by default, a drawn one")
    parser.add_argument("--style", help="a picture; by default, a drawn one")
    parser.add_argument("--output", default="painted.png")
    parser.add_argument("--size", type=int, default=512, help="the longer side, in pixels")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--style-weight", type=float, default=5.0)
    parser.add_argument("--devices", help="such as cuda:0,cuda:1; by default, every GPU")
    parser.add_argument("--split-at", help='such as "4,9,14": a stage begins at each index; by default, automatic')
    parser.add_argument("--random-weights", action="store_true", help="a narrow, untrained VGG instead")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    content = load(options.content, options.size) if options.content else sunset(options.size)
    style = load(options.style, options.size) if options.style else swirls(options.size)
    network = build_network(options.random_weights, options.style_weight)
    print(", ".join(f"{index} {type(layer).__name__}" for index, layer in enumerate(network)))

    # The image and L-BFGS's history of it stay on one device, and the plan leaves room for them there.
    home = torch.device(options.devices.split(",")[0].strip() if options.devices else "cuda")
    image = nn.Parameter(content.to(home, copy=True))
    optimizer = torch.optim.LBFGS([image], max_iter=options.steps, history_size=HISTORY, line_search_fn="strong_wolfe")
    fxsplit.compile(network, devices=options.devices, split_at=options.split_at, optimizer=optimizer)

    history = paint(network, image, content.to(home), style.to(home), optimizer)
    print(fxsplit.explain(network))
    to_pil_image(image.detach()[0].clamp(0, 1).cpu()).save(options.output)
    print(f"The loss fell from {history[0]:.4g} to {history[-1]:.4g}. The picture is {options.output}.")
    return network, history


if __name__ == "__main__":
    main()
