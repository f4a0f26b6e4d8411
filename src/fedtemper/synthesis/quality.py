"""Quality checks of a GAN's images, from nearest-neighbor distances."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.data.dataset import Images

_MAX_COMPARED = 1000
_COLLAPSED_BELOW = 0.4
_DIVERGED_ABOVE = 2.0
_COPYING_BELOW = 0.5


@dataclass(frozen=True)
class GanQuality:
    """Both metrics are near 1 for a good GAN."""

    verdict: str  # good, copying, collapsed, diverged or too few images
    diversity: float | None = None  # distance between generated images, over that between real ones
    novelty: float | None = None  # generated images' distance to the training set, over held-out images'

    @property
    def is_usable(self) -> bool:
        """Copies are no worse to train on than repeats, and stay at the client."""
        return self.verdict in ("good", "copying")


def _compute_nearest_distance(rows: Tensor, others: Tensor | None = None) -> float:
    """Return the median distance from each of `rows` to its nearest neighbor in `others`,
    or else in `rows`.
    """
    distances = (
        torch.cdist(rows, rows).fill_diagonal_(torch.inf) if others is None else torch.cdist(rows, others)
    )
    return float(distances.amin(1).median())


def assess_quality(generated: Images, trained_on: Images, held_out: Images) -> GanQuality:
    """Return the diversity and novelty of `generated`, relative to the real images."""
    fake, real, unseen = (
        part.get_pixels(slice(_MAX_COMPARED)).flatten(1).cpu() for part in (generated, trained_on, held_out)
    )
    count = min(len(fake), len(real))  # neighbours are nearer in a larger set
    diversity = _compute_nearest_distance(fake[:count]) / max(_compute_nearest_distance(real[:count]), 1e-6)
    novelty = _compute_nearest_distance(fake, real) / max(_compute_nearest_distance(unseen, real), 1e-6)
    if diversity < _COLLAPSED_BELOW:
        return GanQuality("collapsed", diversity, novelty)
    if novelty > _DIVERGED_ABOVE:
        return GanQuality("diverged", diversity, novelty)
    return GanQuality("copying" if novelty < _COPYING_BELOW else "good", diversity, novelty)
