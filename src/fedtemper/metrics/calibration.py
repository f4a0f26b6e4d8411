"""From validation scores to calibrated probabilities and an operating point.

Two classes get Platt's scaling (1999), and more get a temperature (Guo et al., 2017). Both work on tables
that add up, so a deployment needs only their sum.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.metrics.scores import SCALES, SCORE_BINS, get_bin_edges, get_histogram
from fedtemper.metrics.state import MetricState

_RARE_CLASS_RATIO = 0.5  # of the most common class's size
_BIAS_DEVIATION = 2.0  # of its prior, which steadies it on a few dozen images


@dataclass(frozen=True)
class CalibrationFit:
    scale: float
    bias: list[float]
    loss: float  # the mean, once calibrated
    sizes: list[float]  # of the classes


def fit_calibration(tables: MetricState, image_count: int) -> CalibrationFit | None:
    """Fit the scale and bias on `tables` of `image_count` images. Return None with fewer than two classes."""
    sizes = tables["sizes"] if "sizes" in tables else tables["histograms"][0].sum(1)
    if (sizes > 0).sum() < 2:
        return None
    unit = image_count / float(sizes.sum())
    if "losses" in tables:
        # As if one more image had been wrong, or a set without errors would ask for certainty.
        true, wrong = tables["losses"] / sizes.sum()
        best = int((image_count * true + wrong).argmin())
        return CalibrationFit(
            float(SCALES[best]), [0.0] * len(sizes), float(true[best]), (sizes * unit).tolist()
        )
    scale, bias, loss = _fit_platt(tables["histograms"][0] * unit)
    return CalibrationFit(scale, [0.0, bias], loss, (sizes * unit).tolist())


def fit_operating_point(
    tables: MetricState, image_count: int, operating_point: str, positive: int | None
) -> CalibrationParameters | None:
    """Return the calibration and the logit offsets for `operating_point`, or None if no fit is possible."""
    if (fitted := fit_calibration(tables, image_count)) is None:
        return None
    sizes, warning = np.array(fitted.sizes), None
    if unseen := int((sizes == 0).sum()):
        warning = f"{unseen} of the classes have no validation images, and so are not calibrated. Add images."
        sizes[sizes == 0] = sizes.max()
    if operating_point == "auto":
        operating_point = "balanced" if sizes.min() < _RARE_CLASS_RATIO * sizes.max() else "accuracy"
    offset = np.zeros(len(sizes))
    if operating_point == "balanced":  # the most likely class, were all equally common
        offset = np.log(sizes.max() / sizes)
    elif operating_point != "accuracy":
        metric_name, _, level = operating_point.partition("=")
        assert positive is not None
        label = positive if metric_name == "sensitivity" else 1 - positive
        threshold, warning = _find_conformal_threshold(
            get_histogram(tables, label), fitted.sizes[label], float(level)
        )
        offset[label] = -(fitted.scale * threshold + fitted.bias[label] - fitted.bias[1 - label])
    return CalibrationParameters(
        scale=fitted.scale,
        bias=tuple(fitted.bias),
        offset=tuple(offset.tolist()),
        operating_point=operating_point,
        validation_images=image_count,
        doubt=warning,
    )


def _fit_platt(histogram: Tensor) -> tuple[float, float, float]:
    """Return the scale, bias and mean loss of Platt scaling on a score `histogram`."""
    used = (histogram.sum(0) > 0).nonzero()[:, 0]
    scores, (others, members) = get_bin_edges(used + 0.5).numpy(), histogram[:, used].numpy()
    # Platt's targets, which keep classes that are perfectly apart from asking for certainty.
    ones = members * (members.sum() + 1) / (members.sum() + 2) + others / (others.sum() + 2)

    def compute_loss(point: np.ndarray, targets: np.ndarray) -> float:
        odds = math.exp(point[0]) * scores + point[1]
        return float(((others + members) * np.logaddexp(0, odds) - targets * odds).sum())

    best = minimize(
        lambda point: compute_loss(point, ones) + (point[1] / _BIAS_DEVIATION) ** 2 / 2,
        np.zeros(2),
        bounds=[(math.log(SCALES[0]), math.log(SCALES[-1])), (None, None)],
    ).x
    return math.exp(best[0]), float(best[1]), compute_loss(best, members) / float(histogram.sum())


def _find_conformal_threshold(histogram: Tensor, cases: float, level: float) -> tuple[float, str | None]:
    """Return the score that a new positive exceeds with probability `level`, and a warning if `cases` is too
    small.

    Of n cases, a new one falls below the k-th lowest with a chance of k / (n + 1).
    """
    rank, members = math.floor((1 - level) * (cases + 1) + 1e-9), histogram[1]
    below = members.cumsum(0) * cases / members.sum()
    index = torch.searchsorted(below, torch.tensor(max(1, rank) - 0.5, dtype=below.dtype)).clamp(
        max=SCORE_BINS - 1
    )
    warning = (
        f"The operating point stands on {cases:.0f} validation cases, and {level:.0%} needs "
        f"{math.ceil(level / (1 - level) - 1e-9)}. It may fall short; raise --validation."
    )
    return float(get_bin_edges(index)), None if rank else warning
