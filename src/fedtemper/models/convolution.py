"""Predicates for convolutions that can be computed as a matrix product."""

from torch import Tensor, nn


def is_plain_convolution(module: nn.Module) -> bool:
    """Return whether `module` is a `Conv2d` without groups and with numeric zero padding."""
    return (
        type(module) is nn.Conv2d
        and module.groups == 1
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def has_few_input_channels(weight: Tensor) -> bool:
    """Return whether `weight` has so few input channels that library kernels vectorize it poorly."""
    return weight.shape[1] <= 4
