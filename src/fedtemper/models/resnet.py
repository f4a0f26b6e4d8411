"""ResNet-18, with the CIFAR stem up to 64 pixels and the ImageNet stem above."""

from itertools import pairwise

from torch import Tensor, nn

from fedtemper.models.classic import Shape


def _build_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _build_convolution(inputs, outputs, 3, stride)
        self.second = _build_convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _build_convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def build_resnet18(shape: Shape, num_classes: int) -> nn.Module:
    channels, *sides = shape
    if max(sides) <= 64:
        stem: list[nn.Module] = [_build_convolution(channels, 64, 3, 1)]
    else:
        stem = [_build_convolution(channels, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    return nn.Sequential(
        *stem,
        nn.ReLU(inplace=True),
        *(Block(inputs, outputs) for inputs, outputs in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, num_classes),
    )
