"""BatchNorm in a federation: each batch's statistics, frozen ones, or GroupNorm in its place."""

import math

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def list_batch_norm_layers(network: nn.Module) -> list[_BatchNorm]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def has_trained_statistics(network: nn.Module) -> bool:
    variances = (layer.running_var for layer in list_batch_norm_layers(network))
    return any(variance is not None and bool((variance != 1).any()) for variance in variances)


def is_replaceable(network: nn.Module) -> bool:
    """Return whether all BatchNorm layers are torch's. Subclasses such as timm's also apply activations."""
    return all(type(layer).__module__.startswith("torch.") for layer in list_batch_norm_layers(network))


def replace_with_group_norm(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _BatchNorm):
                width = child.num_features
                groups = math.gcd(width, max(1, min(8, width // 8)))
                replacement = nn.GroupNorm(groups, width, child.eps, child.affine)
                if child.affine:
                    replacement.weight, replacement.bias = child.weight, child.bias
                setattr(parent, name, replacement)
