"""Out-of-distribution detection by the Mahalanobis distance of image features.

The features describe layout, color and texture, so the detector needs no model and only sums over the
training images.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedtemper.config.types import Positive, Schema
from fedtemper.data.dataset import Images

_GRID, _COLORS, _TEXTURE_SCALES = 4, 3, (1, 2, 4)
_FEATURE_COUNT = _GRID**2 + _COLORS + 3 * len(_TEXTURE_SCALES)
MOMENT_COUNT = (1 + _FEATURE_COUNT) ** 2
DISTANCE_BINS, _BINS_PER_OCTAVE = 400, 20
OOD_SAMPLE_SIZE = 4000
_IN_DISTRIBUTION_QUANTILE = 0.98
_VALUES_PER_PASS = 2**22


class OodDetector(Schema):
    mean: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]
    threshold: Positive | None = None  # known only once the training images' distances are

    @classmethod
    def from_moments(cls, moments: Tensor) -> Self:
        """Return a detector with the mean and the shrunk precision matrix that the summed `moments` imply."""
        moments = moments.view(1 + _FEATURE_COUNT, -1)
        count = moments[0, 0]
        mean = moments[0, 1:] / count
        covariance = moments[1:, 1:] / count - mean.outer(mean)
        shrinkage = 0.005 + 0.1 * _FEATURE_COUNT / count
        precision = (covariance + torch.diag(shrinkage * covariance.diag() + 1e-6)).inverse()
        return cls(mean=mean.tolist(), precision=precision.tolist())  # type: ignore[arg-type]

    def with_threshold(self, histogram: Tensor) -> Self:
        """Return a copy with a threshold from the `histogram` of training distances, inflated for a small
        sample.
        """
        count = float(histogram.sum())
        edge = 1 + int(torch.searchsorted(histogram.cumsum(0), _IN_DISTRIBUTION_QUANTILE * count))
        inflation = (count + _FEATURE_COUNT) / max(count - _FEATURE_COUNT, count / 4)
        return self.model_copy(update={"threshold": 2 ** (edge / _BINS_PER_OCTAVE) * inflation})

    def compute_distances(self, features: Tensor) -> Tensor:
        centered = features - features.new_tensor(self.mean)
        return (centered @ features.new_tensor(self.precision) * centered).sum(1)

    def is_out_of_distribution(self, pixels: Tensor) -> Tensor:
        assert self.threshold
        return self.compute_distances(extract_image_features(pixels)) > self.threshold


def extract_image_features(pixels: Tensor) -> Tensor:
    """Return a row of layout, color and texture features for each of the N,C,H,W `pixels`."""
    grey = pixels.mean(1, keepdim=True)
    tint = (pixels - grey).mean((2, 3))[:, :_COLORS]
    parts = [F.adaptive_avg_pool2d(grey, _GRID).flatten(1), F.pad(tint, (0, _COLORS - tint.shape[1]))]
    for scale in _TEXTURE_SCALES:
        coarse = F.avg_pool2d(grey, scale)
        steps = (coarse.diff(dim=2), coarse.diff(dim=3), coarse.diff(dim=2).diff(dim=3))
        parts += [(step.abs().mean((2, 3)) + 1e-3).log() for step in steps]
    return torch.cat(parts, 1).double()


def compute_feature_statistics(images: Images, fitted: OodDetector | None) -> Tensor:
    """Return the feature moments of `images` or, given a `fitted` detector, the histogram
    of their distances.
    """
    chunks = torch.arange(len(images)).split(max(1, _VALUES_PER_PASS // images.store[0].numel()))
    features = torch.cat([extract_image_features(images.get_pixels(chunk).cpu()) for chunk in chunks])
    if fitted is None:
        with_ones = F.pad(features, (1, 0), value=1)
        return (with_ones.T @ with_ones).flatten()
    bins = (fitted.compute_distances(features).clamp(min=1).log2() * _BINS_PER_OCTAVE).long()
    return torch.bincount(bins.clamp(max=DISTANCE_BINS - 1), minlength=DISTANCE_BINS).double()
