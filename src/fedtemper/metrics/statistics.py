"""Accuracies with sample counts and 95% confidence intervals, clustered by patient."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import torch
from torch import Tensor

from fedtemper.metrics.counts import WeightedAccuracy

Z = 1.959964


class Estimate(TypedDict):
    value: float | None  # None without samples
    samples: int
    interval: list[float] | None


def _build_estimate(value: float, samples: int, center: float, radius: float) -> Estimate:
    interval = [max(0.0, min(value, center - radius)), min(1.0, max(value, center + radius))]
    return {"value": value, "samples": samples, "interval": interval}


def _build_empty_estimate() -> Estimate:
    return {"value": None, "samples": 0, "interval": None}


def estimate_proportion(count: WeightedAccuracy | None) -> Estimate:
    """Return the accuracy of `count` with its Wilson interval."""
    if not (count and count.images):
        return _build_empty_estimate()
    fraction, n = count.accuracy, count.effective_size
    spread = Z * math.sqrt(max(0, fraction * (1 - fraction)) / n + (Z / (2 * n)) ** 2)
    return _build_estimate(
        fraction, count.images, (fraction + Z**2 / (2 * n)) / (1 + Z**2 / n), spread / (1 + Z**2 / n)
    )


def estimate_balanced_accuracy(by_class: Sequence[WeightedAccuracy | None]) -> Estimate:
    """Return the mean recall of the classes present, with Price and Bonett's adjusted Wald interval.

    Unknown if any class is withheld: a mean over the others would flatter the rare ones away.
    """
    present = [count for count in by_class if count and count.images]
    if None in by_class or not present:
        return _build_empty_estimate()
    classes = len(present)
    adjusted, variance = [], 0.0
    for count in present:
        padded = count.effective_size + 4 / classes
        adjusted.append((count.accuracy * count.effective_size + 2 / classes) / padded)
        variance += adjusted[-1] * (1 - adjusted[-1]) / padded
    recall, images = fmean(count.accuracy for count in present), sum(count.images for count in present)
    return _build_estimate(recall, images, fmean(adjusted), Z * math.sqrt(variance) / classes)


def estimate_auroc(
    scores: Tensor, is_positive: Tensor, sizes: tuple[WeightedAccuracy, WeightedAccuracy] | None = None
) -> Estimate:
    """Return the AUROC of `scores` with Hanley and McNeil's interval.

    `sizes` counts positives and negatives by patient.
    """
    positives, negatives = scores[is_positive], scores[~is_positive].sort().values
    if not (len(positives) and len(negatives)):
        return _build_empty_estimate()
    below = sum(int(torch.searchsorted(negatives, positives, right=ties).sum()) for ties in (False, True))
    area = below / (2 * len(positives) * len(negatives))
    counted = (WeightedAccuracy.from_mask(torch.ones(len(part))) for part in (positives, negatives))
    return build_auroc_estimate(area, *(sizes or counted))


def build_auroc_estimate(area: float, positives: WeightedAccuracy, negatives: WeightedAccuracy) -> Estimate:
    m, n = positives.effective_size, negatives.effective_size
    a = (area * min(m, n) + 1) / (min(m, n) + 2)  # keeps a perfect score from having no uncertainty
    among_positives = (m - 1) * (a / (2 - a) - a**2)
    among_negatives = (n - 1) * (2 * a**2 / (1 + a) - a**2)
    variance = (a * (1 - a) + among_positives + among_negatives) / (m * n)
    return _build_estimate(area, positives.images + negatives.images, area, Z * math.sqrt(variance))


def compute_quadratic_kappa(confusion: Tensor, grades: Sequence[int]) -> float | None:
    """Return Cohen's quadratic weighted kappa, or None if all labels and predictions are one class.

    `grades` has the grade of each row and column of `confusion`.
    """
    confusion, positions = confusion.double(), confusion.new_tensor(grades)
    weights = (positions[:, None] - positions).square()
    chance = float((weights * confusion.sum(1).outer(confusion.sum(0))).sum() / confusion.sum())
    return 1 - float((weights * confusion).sum()) / chance if chance else None
