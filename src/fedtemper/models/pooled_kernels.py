"""A convolution with the max-pooling and ReLU that follow it, as Triton kernels for a GPU.

Torch's own spend their time writing and reading the outputs that pooling then drops. All tensors here are
channels-last, and a window is the 2x2 outputs that one pooled value is the largest of.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from fedtemper.models.convolution import has_few_input_channels

_NO_WINNER = tl.constexpr(4)  # in a window that ReLU silences
_ROWS, _PRODUCT_ROWS = 16, 64  # windows or pixels that one program takes, without and with a matrix product


def run_pooled_convolution(convolution: nn.Conv2d, x: Tensor, *, trains: bool) -> Tensor:
    """Return ReLU(max-pool(convolution)) under autocast.

    The kernel must be square, with a bias and 2**k outputs.
    """
    weight: Tensor = convolution.weight
    bias: Tensor = convolution.get_parameter("bias")
    if not trains:
        weight, bias = weight.detach(), bias.detach()
    if any(convolution.padding):
        rows, columns = map(int, convolution.padding)
        x = F.pad(x, (columns, columns, rows, rows))
    weight = weight.to(torch.get_autocast_dtype(x.device.type))
    return _PooledConvolution.apply(_to_dense(x), _to_dense(weight), bias)


def _to_dense(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _allocate(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _launch(kernel: Any, rows: int, *arguments: Any, **constants: int) -> None:
    item = _PRODUCT_ROWS if constants.get("SIDE") else _ROWS
    with torch.cuda.device_of(arguments[0]):
        kernel[(triton.cdiv(rows, item),)](*arguments, rows, **constants, ROWS=item)


def _pad_size(size: int) -> int:
    """Return the smallest size that `tl.dot` accepts for this one."""
    return max(16, triton.next_power_of_2(size))


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs, channels, side, _ = weight.shape
        # cuDNN is the faster on many channels, and the kernel then only pools.
        source, side = (x, side) if has_few_input_channels(weight) else (_to_dense(F.conv2d(x, weight)), 0)
        count, depth, height, width = source.shape
        sides = [(item - max(0, side - 1)) // 2 for item in (height, width)]
        pooled = _allocate(weight, count, outputs, *sides)
        winners = torch.empty_like(pooled, dtype=torch.int8)
        _launch(
            _pool,
            pooled.numel() // outputs,
            *(source, weight, bias, pooled, winners),
            HEIGHT=height,
            WIDTH=width,
            DEPTH=depth,
            POOLED_HEIGHT=sides[0],
            POOLED_WIDTH=sides[1],
            OUTPUTS=outputs,
            SIDE=side,
            PATCH=_pad_size(side * side * channels),
        )
        ctx.save_for_backward(x, weight, winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, winners), gradient = ctx.saved_tensors, _to_dense(*gradients)
        of_input, of_weight, of_bias = ctx.needs_input_grad
        if has_few_input_channels(weight) and not (of_weight or of_bias):
            return _compute_narrow_input_gradient(gradient, winners, weight, x.shape), None, None
        at_outputs = _unpooled(gradient, winners, *(item - weight.shape[2] + 1 for item in x.shape[2:]))
        geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        return torch.ops.aten.convolution_backward(
            at_outputs, x.to(weight.dtype), weight, [len(weight)], *geometry, [of_input, of_weight, of_bias]
        )


def _unpooled(gradient: Tensor, winners: Tensor, height: int, width: int) -> Tensor:
    count, outputs = gradient.shape[:2]
    result = _allocate(gradient, count, outputs, height, width)
    pixels = count * height * width
    _launch(_unpool, pixels, gradient, winners, result, HEIGHT=height, WIDTH=width, OUTPUTS=outputs)
    return result


def _compute_narrow_input_gradient(
    gradient: Tensor, winners: Tensor, weight: Tensor, shape: torch.Size
) -> Tensor:
    outputs, channels, side, _ = weight.shape
    count, windows, cells = len(gradient), gradient.shape[2:].numel(), channels * (side + 1) ** 2
    patches = gradient.new_empty((count, cells, windows), dtype=torch.float32)
    _launch(
        _patch_gradients,
        count * windows,
        *(gradient, winners, weight, patches),
        WINDOWS=windows,
        CHANNELS=channels,
        OUTPUTS=outputs,
        SIDE=side,
        PATCH=_pad_size(cells),
    )
    return F.fold(patches, (shape[2], shape[3]), side + 1, stride=2)


@triton.jit(do_not_specialize=["windows"])
def _pool(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pooled: tl.tensor,
    winners: tl.tensor,
    windows: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    POOLED_HEIGHT: tl.constexpr,
    POOLED_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    PATCH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the max-pool of `source` convolved with a kernel of side `SIDE`, or of `source` itself if that is
    0.
    """
    window = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    output, exists = tl.arange(0, OUTPUTS)[None, :], window < windows
    image = window // (POOLED_HEIGHT * POOLED_WIDTH)
    row, column = window // POOLED_WIDTH % POOLED_HEIGHT, window % POOLED_WIDTH
    corner = source + ((image * HEIGHT + 2 * row) * WIDTH + 2 * column) * DEPTH
    if SIDE:
        cell = tl.arange(0, PATCH)
        is_cell = cell < SIDE * SIDE * DEPTH
        kernel = tl.load(weight + output * (SIDE * SIDE * DEPTH) + cell[:, None], is_cell[:, None], 0.0)
        in_patch = cell // (SIDE * DEPTH) * (WIDTH * DEPTH) + cell % (SIDE * DEPTH)
    best = tl.full((ROWS, OUTPUTS), -float("inf"), tl.float32)
    winner = tl.zeros((ROWS, OUTPUTS), tl.int32)
    for index in tl.static_range(4):
        pixel = corner + (index // 2 * WIDTH + index % 2) * DEPTH
        if SIDE:
            patch = tl.load(pixel + in_patch[None, :], exists & is_cell[None, :], 0.0)
            value = tl.dot(patch.to(kernel.dtype), kernel)
        else:
            value = tl.load(pixel + output, exists, 0.0).to(tl.float32)
        winner = tl.where(value > best, index, winner)
        best = tl.maximum(best, value, tl.PropagateNan.ALL)
    best += tl.load(bias + output)
    tl.store(pooled + window * OUTPUTS + output, tl.where(best <= 0, 0.0, best), exists)
    tl.store(winners + window * OUTPUTS + output, tl.where(best <= 0, _NO_WINNER, winner), exists)


@triton.jit(do_not_specialize=["pixels"])
def _unpool(
    gradient: tl.tensor,
    winners: tl.tensor,
    result: tl.tensor,
    pixels: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pixel = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    output, exists = tl.arange(0, OUTPUTS)[None, :], pixel < pixels
    image, row, column = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH
    is_pooled = exists & (row // 2 < HEIGHT // 2) & (column // 2 < WIDTH // 2)
    at = ((image * (HEIGHT // 2) + row // 2) * (WIDTH // 2) + column // 2) * OUTPUTS + output
    has_won = tl.load(winners + at, is_pooled, 0) == row % 2 * 2 + column % 2
    value = tl.load(gradient + at, is_pooled, 0.0)
    tl.store(result + pixel * OUTPUTS + output, tl.where(has_won, value, tl.zeros_like(value)), exists)


@triton.jit(do_not_specialize=["windows"])
def _patch_gradients(
    gradient: tl.tensor,
    winners: tl.tensor,
    weight: tl.tensor,
    patches: tl.tensor,
    windows: int,
    WINDOWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    PATCH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the gradients of the pixels under each of an image's `WINDOWS` windows, in the layout of
    `F.fold`.
    """
    window = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    output, cell, exists = tl.arange(0, OUTPUTS), tl.arange(0, PATCH)[None, :], window < windows
    value = tl.load(gradient + window * OUTPUTS + output[None, :], exists, 0.0)
    winner = tl.load(winners + window * OUTPUTS + output[None, :], exists, 0)
    area: tl.constexpr = (SIDE + 1) * (SIDE + 1)
    channel = cell // area
    total = tl.zeros((ROWS, PATCH), tl.float32)
    for index in tl.static_range(4):
        row, column = cell % area // (SIDE + 1) - index // 2, cell % (SIDE + 1) - index % 2
        is_covered = (channel < CHANNELS) & (row >= 0) & (row < SIDE) & (column >= 0) & (column < SIDE)
        at = ((output[:, None] * SIDE + row) * SIDE + column) * CHANNELS + channel
        won = tl.where(winner == index, value, tl.zeros_like(value))
        total = tl.dot(won, tl.load(weight + at, is_covered, 0.0), total)
    at = (window // WINDOWS * (CHANNELS * area) + cell) * WINDOWS + window % WINDOWS
    tl.store(patches + at, total, exists & (channel < CHANNELS))
