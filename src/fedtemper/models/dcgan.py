"""The DCGAN's networks. The discriminator and the `dcgan` classifier share one trunk design."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedtemper.models.classic import Shape

NOISE_SIZE = 100


def _list_widths(shape: Shape) -> list[int]:
    """Return the channel count of each stride-2 stage down to at most 4x4, such as 64, 128,
    256 at 32 pixels.
    """
    halvings = max(1, math.ceil(math.log2(max(shape[1:]) / 4)))
    widest = 256 if halvings >= 3 else 128
    return [max(16, widest >> n) for n in reversed(range(halvings))]


def _compute_min_map_size(shape: Shape) -> list[int]:
    return [math.ceil(side / 2 ** len(_list_widths(shape))) for side in shape[1:]]


class Trunk(nn.Module):
    """The convolutional feature extractor. It has no BatchNorm, whose statistics label skew would bias."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        widths, (height, width) = _list_widths(shape), _compute_min_map_size(shape)
        rows, columns = (height << len(widths)) - shape[1], (width << len(widths)) - shape[2]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([shape[0], *widths]):
            convolution = nn.Conv2d(inputs, outputs, 4, 2, 1)
            nn.init.kaiming_normal_(convolution.weight, a=0.2)
            layers += [convolution, nn.LeakyReLU(0.2, inplace=True)]
        self.pad = nn.ZeroPad2d((columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        self.layers = nn.Sequential(*layers)
        self.features = widths[-1] * height * width

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.pad(x) * 2 - 1).permute(0, 2, 3, 1).flatten(1)


class DcganClassifier(nn.Module):
    def __init__(self, shape: Shape, num_classes: int) -> None:
        super().__init__()
        self.trunk = Trunk(shape)
        self.head = nn.Linear(self.trunk.features, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x))


class Discriminator(DcganClassifier):
    """A real-or-fake score that all classes share, one for the image's own class, and one for variety.

    Without the last, which sees how much a batch varies within its classes, the generator collapses.
    """

    def __init__(self, shape: Shape, num_classes: int) -> None:
        super().__init__(shape, 1 + num_classes)
        self.variety = nn.Parameter(torch.zeros(self.trunk.features))

    def score(self, x: Tensor, labels: Tensor) -> Tensor:
        features = self.trunk(x)
        scores = self.head(features).float()
        is_alike = (labels[:, None] == labels).float()
        deviations = features - (is_alike / is_alike.sum(1, keepdim=True)) @ features
        spread = (deviations.float().square().mean(0) + 1e-8).sqrt()
        return scores[:, 0] + scores[:, 1:].gather(1, labels[:, None])[:, 0] + (spread * self.variety).sum()


class Generator(nn.Module):
    def __init__(self, shape: Shape, num_classes: int) -> None:
        super().__init__()
        widths = _list_widths(shape)[::-1]
        self.shape, self.first_map = shape, (*_compute_min_map_size(shape), widths[0])
        self.embedding = nn.Embedding(num_classes, NOISE_SIZE)
        self.project = nn.Linear(NOISE_SIZE, math.prod(self.first_map), bias=False)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([*widths, shape[0]]):
            layers += [
                nn.BatchNorm2d(inputs, track_running_stats=False),
                nn.ReLU(inplace=True),
                nn.ConvTranspose2d(inputs, outputs, 4, 2, 1),
            ]
        self.layers = nn.Sequential(*layers)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        first = self.project(noise + self.embedding(labels)).view(-1, *self.first_map).permute(0, 3, 1, 2)
        images = self.layers(first)[:, :, : self.shape[1], : self.shape[2]]
        return (torch.tanh(images.float()) + 1) / 2


def build_classifier(shape: Shape, num_classes: int) -> nn.Module:
    return DcganClassifier(shape, num_classes)
