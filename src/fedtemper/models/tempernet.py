"""A wide, shallow network that learns much in few steps. It has no batch statistics for skew to act on."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.models.classic import Shape


def _build_convolution(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padding: int = 1
) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding)
    nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def _is_small_and_grey(shape: Shape) -> bool:
    return shape[0] == 1 and max(shape[1:]) <= 32


def choose_tempernet(shape: Shape, train_images: int) -> str:
    """Return the model name for `--model auto`. The medium size costs twice as much and needs more data."""
    if _is_small_and_grey(shape):
        return "tempernet-grey"
    return "tempernet-medium" if train_images >= 10_000 else "tempernet"


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = _build_convolution(width, width)
        self.gain = nn.Parameter(torch.full((width,), 0.6))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, self.gain.to(x.dtype)[:, None, None], F.silu(self.convolution(x)))


class ToneCurve(nn.Module):
    """A learnt S-curve on each pixel. It starts gentle; on ink and paper it steepens into a threshold.

    Softsign, unlike tanh, keeps a gradient everywhere, so attacks still see through it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steepness = nn.Parameter(torch.zeros(1))
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        # The server moves it by about 0.3 in 150 rounds. In a longer run it must not grow without end.
        slope = (20 * self.steepness.clamp(-0.35, 0.35)).exp()
        return F.softsign(slope * (x - self.offset)) / (2 * F.softsign(slope / 2))


class TemperNet(nn.Module):
    """The stem brings any image to at most 28x28; stages halve that to about 4x4, doubling the width.

    `blocks` counts the residual blocks at 1, 2 and 4 times `width`.
    """

    def __init__(
        self,
        shape: Shape,
        num_classes: int,
        width: int,
        blocks: tuple[int, int, int],
        tone_curve: bool = False,
        always_strided: bool = False,
    ) -> None:
        super().__init__()
        channels, *sides = shape
        side = max(sides)
        stride = 1 if side <= 16 else 2 * math.ceil(side / 56)
        # Small grey images hold less to learn, and at their large epsilon each pixel needs its own threshold.
        if _is_small_and_grey(shape) and not always_strided:
            width, stride = width // 2, 1
        widths = [width, 2 * width, 4 * width] if side > 8 else [width, 2 * width]
        if side / stride > 20:
            widths.insert(0, width // 2)
        stem = (3, 1, 1) if stride == 1 else (3 * stride, stride, stride)
        blocks_at = dict(zip((width, 2 * width, 4 * width), blocks, strict=True))

        def build_stage(inputs: int, outputs: int, *geometry: int) -> list[nn.Module]:
            first = _build_convolution(inputs, outputs, *geometry)
            return [first, nn.SiLU(), *(Residual(outputs) for _ in range(blocks_at.get(outputs, 0)))]

        layers = build_stage(channels, widths[0], *stem)
        for inputs, outputs in pairwise(widths):
            layers += [nn.AvgPool2d(2, ceil_mode=True), *build_stage(inputs, outputs)]
        self.tone = ToneCurve() if tone_curve else None
        self.trunk = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.head = nn.Linear(4 * widths[-1], num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        centered = x - 0.47
        return self.head(self.trunk((self.tone(centered) if self.tone else centered) * 4))


def build_small(shape: Shape, num_classes: int) -> nn.Module:
    return TemperNet(shape, num_classes, width=32, blocks=(0, 1, 1))


def build_base(shape: Shape, num_classes: int) -> nn.Module:
    return TemperNet(shape, num_classes, width=64, blocks=(0, 1, 1))


def build_grey(shape: Shape, num_classes: int) -> nn.Module:
    return TemperNet(shape, num_classes, width=64, blocks=(0, 1, 1), tone_curve=True)


def build_medium(shape: Shape, num_classes: int) -> nn.Module:
    return TemperNet(shape, num_classes, width=96, blocks=(1, 1, 0))


def build_large(shape: Shape, num_classes: int) -> nn.Module:
    return TemperNet(shape, num_classes, width=192, blocks=(0, 2, 2))


def build_private(shape: Shape, num_classes: int, tone_curve: bool = False) -> TemperNet:
    """Return a small network for DP-SGD. Only convolutions and the head train, since they clip fastest."""
    network = TemperNet(shape, num_classes, 32, (0, 1, 1), tone_curve, always_strided=True)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name.endswith((".weight", ".bias")))
    return network


def build_ink(shape: Shape, num_classes: int) -> nn.Module:
    """Return the private network with a tone curve that is initialized as a threshold."""
    network = build_private(shape, num_classes, tone_curve=True)
    assert network.tone
    nn.init.constant_(network.tone.steepness, 0.2)
    return network
