"""A faster input gradient for a convolution that max-pooling and ReLU follow, on a CPU in bfloat16.

Torch's own spends its time on the zeros that those two leave, and fills few vector lanes with an image's
few channels.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.models.convolution import has_few_input_channels


class PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, convolution: nn.Conv2d, x: Tensor) -> Tensor:
        outputs = convolution(x)
        pooled, winners = F.max_pool2d(outputs, 2, return_indices=True)
        ctx.convolution, ctx.input_shape, ctx.output_sides = convolution, x.shape, outputs.shape[2:]
        ctx.save_for_backward(pooled.relu_(), winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        (pooled, winners), convolution = ctx.saved_tensors, ctx.convolution
        at_pooled = torch.ops.aten.threshold_backward(*gradients, pooled, 0)
        at_outputs = F.max_unpool2d(at_pooled, winners, (2, 2), output_size=ctx.output_sides)
        rows = at_outputs.permute(0, 2, 3, 1).flatten(0, 2)
        kernel = convolution.weight.permute(0, 2, 3, 1).flatten(1).to(rows.dtype)
        patches = (
            rows @ kernel if has_few_input_channels(convolution.weight) else _multiply_sparse(rows, kernel)
        )
        return None, _fold(patches, ctx.input_shape, convolution)


def _multiply_sparse(rows: Tensor, dense: Tensor) -> Tensor:
    """Return `rows @ dense` in bfloat16, using only the nonzero entries of `rows`."""
    count, width = rows.shape
    bits = rows.flatten().view(torch.int16).numpy()
    indices = np.flatnonzero(bits != 0)
    row_of = indices // width
    lengths = np.bincount(row_of, minlength=count)
    columns = torch.from_numpy(indices - row_of * width)
    starts = torch.from_numpy(lengths.cumsum() - lengths)
    values = torch.from_numpy(bits.take(indices)).view(rows.dtype)
    return F.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)


def _fold(patches: Tensor, shape: torch.Size, convolution: nn.Conv2d) -> Tensor:
    """Add up overlapping patches as `F.fold` does, but with channels last."""
    count, channels, height, width = shape
    cells = patches.view(-1, channels)
    order, starts = _index_cells_by_pixel(height, width, convolution.kernel_size, convolution.padding)
    image = torch.arange(count)[:, None]
    all_order = order + image * (len(cells) // count)
    all_starts = starts + image * len(order)
    pixels = F.embedding_bag(all_order.flatten(), cells, all_starts.flatten(), mode="sum")
    return pixels.view(count, height, width, channels).permute(0, 3, 1, 2)


@lru_cache
def _index_cells_by_pixel(
    height: int, width: int, kernel: tuple[int, int], padding: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the patch cells sorted by the pixel that they cover, and the offset of each
    pixel's first cell.
    """
    numbers = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, height, width)
    covered = F.unfold(numbers, kernel, padding=padding).T.flatten().long()
    ends = covered.bincount().cumsum(0)
    on_padding = ends[0]
    return covered.argsort(stable=True)[on_padding:], ends[:-1] - on_padding
