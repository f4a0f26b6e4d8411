"""A network whose convolutions are fused with the max-pooling and ReLU that follow them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from fedtemper.models.convolution import is_plain_convolution
from fedtemper.models.pooled_convolution import PooledConvolution

Forward = Callable[[Tensor], Tensor]

# Beyond these, torch's own is as fast: few outputs leave little to skip, and more data leaves the caches.
_MIN_OUTPUTS, _MAX_WEIGHTS, _MAX_PIXELS = 128, 200_000, 64 * 64


def fuse_for_input_gradients(network: nn.Module) -> Forward:
    """Return `network` with fused blocks for CPU autocast. The fused weights get no gradient."""
    return _fuse_layers(network, PooledConvolution.apply)


def with_gpu_kernels(network: nn.Module, device: torch.device, *, trains: bool) -> Forward:
    """Return a built-in `network` with Triton kernels. With `trains`, the weights get gradients too."""
    fused = _fuse_layers(network, partial(_with_triton, trains=trains))
    return fused if fused is network or _can_run_triton(device) else network


def _with_triton(convolution: nn.Conv2d, x: Tensor, *, trains: bool) -> Tensor:
    from fedtemper.models.pooled_kernels import run_pooled_convolution

    return run_pooled_convolution(convolution, x, trains=trains)


@cache
def _can_run_triton(device: torch.device) -> bool:
    """Return whether Triton runs on `device`. It needs Linux, a C compiler and a recent GPU."""
    with torch.random.fork_rng(devices=[]):
        convolution = nn.Conv2d(1, 16, 1).to(device)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            _with_triton(convolution, torch.zeros(1, 1, 2, 2, device=device), trains=False)
    except Exception:
        return False
    return True


def _fuse_layers(network: nn.Module, block: Callable[[nn.Conv2d, Tensor], Tensor]) -> Forward:
    """Return `network` as a function, with `block` in place of each convolution, max-pool
    and ReLU sequence.
    """
    if type(network) is not nn.Sequential or any(map(_has_hooks, network.modules())):
        return network
    layers: list[Any] = list(network)
    for index in reversed(range(len(layers) - 2)):
        convolution, pooling, activation = layers[index : index + 3]
        if _can_fuse(convolution, pooling, activation) and _is_worth_fusing(convolution):
            layers[index : index + 3] = [partial(block, convolution)]

    def forward(x: Tensor) -> Tensor:
        for layer in layers if x.shape[2:].numel() <= _MAX_PIXELS else network:
            x = layer(x)
        return x

    return forward if len(layers) < len(network) else network


def _has_hooks(module: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.endswith("_hooks"))


def _can_fuse(convolution: nn.Conv2d, pooling: nn.Module, activation: nn.Module) -> bool:
    return (
        is_plain_convolution(convolution)
        and convolution.stride == convolution.dilation == (1, 1)
        and (type(pooling), type(activation)) == (nn.MaxPool2d, nn.ReLU)
        and pooling.extra_repr() == nn.MaxPool2d(2).extra_repr()
    )


def _is_worth_fusing(convolution: nn.Conv2d) -> bool:
    return convolution.out_channels >= _MIN_OUTPUTS and convolution.weight.numel() <= _MAX_WEIGHTS
