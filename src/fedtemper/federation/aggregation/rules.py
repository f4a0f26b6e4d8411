"""Byzantine-robust aggregation rules for up to `tolerate` malicious clients.

Each takes the updates as rows, and weights that sum to 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Rule = Callable[[Tensor, Tensor, int], Tensor]


def compute_clipped_mean(updates: Tensor, weights: Tensor, tolerate: int) -> Tensor:
    """Return the weighted mean, with the `tolerate` largest norms clipped to the next (Sun et al., 2019)."""
    return weights * compute_clipping_factors(updates, tolerate) @ updates


def compute_median(updates: Tensor, weights: Tensor, tolerate: int) -> Tensor:
    """Return the coordinate-wise median (Yin et al., 2018)."""
    return compute_trimmed_mean(updates, weights, (len(updates) - 1) // 2)


def compute_trimmed_mean(updates: Tensor, weights: Tensor, tolerate: int) -> Tensor:
    """Return the coordinate-wise mean without the `tolerate` highest and lowest values (Yin et al., 2018)."""
    return updates.sort(0).values[tolerate : len(updates) - tolerate].mean(0)


def get_honest_bound(lengths: Tensor, tolerate: int) -> Tensor:
    """Return the largest of `lengths` that cannot exceed every honest client's."""
    return lengths.sort().values[-tolerate - 1]


def compute_clipping_factors(updates: Tensor, tolerate: int) -> Tensor:
    """Return the factor that clips each row of `updates` to the honest bound. It is 0 if that bound is."""
    lengths = torch.linalg.vector_norm(updates, dim=1, dtype=torch.float64)  # tiny values' squares underflow
    limit = get_honest_bound(lengths, tolerate)
    return torch.where(lengths > limit, limit / lengths, 1).to(updates.dtype)


def clip_by_layer(updates: Tensor, sizes: list[int], tolerate: int) -> Tensor:
    """Clip each layer of `updates` separately, since Muon moves every layer equally far."""
    return torch.cat(
        [layer * compute_clipping_factors(layer, tolerate)[:, None] for layer in updates.split(sizes, 1)], 1
    )


BUILT_IN_RULES: dict[str, Rule] = {
    "clip": compute_clipped_mean,
    "median": compute_median,
    "trimmed-mean": compute_trimmed_mean,
    "robust": compute_clipped_mean,
}
