"""The GEAR paper's networks. They pool before ReLU: the same function on a quarter of the values."""

from torch import Tensor, nn

Shape = tuple[int, int, int]


def build_linear_head(width: int, sides: list[int], largest_side: int, num_classes: int) -> list[nn.Module]:
    """Return the layers of a linear head.

    Feature maps larger than `largest_side` are average-pooled first.
    """
    height, breadth = (min(side, largest_side) for side in sides)
    pooling = [nn.AdaptiveAvgPool2d((height, breadth))] if max(sides) > largest_side else []
    return [*pooling, nn.Flatten(), nn.Linear(width * height * breadth, num_classes)]


class Centre(nn.Module):
    """Subtracts 0.5, which prevents dead units in the first rounds at GEAR's logit scale.

    It also cuts off the last `unused` rows and columns, which pooling would drop only after the work on them.
    """

    def __init__(self, unused: list[int]) -> None:
        super().__init__()
        self.rows, self.columns = (slice(-count or None) for count in unused)

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, self.rows, self.columns] - 0.5


def build_cnn(shape: Shape, num_classes: int) -> nn.Module:
    """Return the GEAR authors' network, which has 319,242 parameters at 32x32."""
    channels, *sides = shape
    padding = 0 if min(sides) >= 24 else 1
    lost = 2 - 2 * padding
    last_sides = [((side - lost) // 2 - lost) // 2 - lost for side in sides]
    unused = [0 if padding else (side - 3 * lost) % 4 for side in sides]
    return nn.Sequential(
        Centre(unused),
        nn.Conv2d(channels, 128, 3, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(128, 128, 3, padding=padding),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(128, 128, 3, padding=padding),
        nn.ReLU(inplace=True),
        *build_linear_head(128, last_sides, 4, num_classes),
    )


def build_mcmahan(shape: Shape, num_classes: int) -> nn.Module:
    """Return the two-convolution network of the FedAvg paper, which has 1,663,370 parameters on MNIST."""
    channels, *sides = shape
    return nn.Sequential(
        nn.Conv2d(channels, 32, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        *build_linear_head(64, [side // 4 for side in sides], 8, 512),
        nn.ReLU(),
        nn.Linear(512, num_classes),
    )
