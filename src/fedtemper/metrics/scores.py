"""Additive tables of a model's scores, and the curves that follow from them."""

import torch
from torch import Tensor

from fedtemper.metrics.state import MetricState

_BINS_PER_UNIT, _MAX_ASINH = 128, 6  # of the inverse sinh of the log odds: fine near 0, and out to 200
SCORE_BINS = 2 * _MAX_ASINH * _BINS_PER_UNIT
_RELIABILITY_BINS = 10
_MAX_CURVES, _MAX_CONFUSED = 10, 1000  # classes, since the tables grow with them
_CURVE_POINTS = 100
SCALES = 2 ** torch.linspace(-6, 4, 81, dtype=torch.float64)  # that a temperature is chosen among


def get_table_shapes(class_count: int, *, is_final: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each table: the report's if `is_final`, and otherwise those for calibration."""
    histograms: dict[str, tuple[int, ...]] = {
        "histograms": (1 if class_count == 2 else class_count, 2, SCORE_BINS)
    }
    if not is_final:
        return histograms if class_count == 2 else {"losses": (2, len(SCALES)), "sizes": (class_count,)}
    shapes: dict[str, tuple[int, ...]] = {"reliability": (3, _RELIABILITY_BINS)}
    confusion = {"confusion": (class_count, class_count)} if class_count <= _MAX_CONFUSED else {}
    return shapes | confusion | (histograms if class_count <= _MAX_CURVES else {})


def compute_score_tables(
    logits: Tensor, labels: Tensor, predictions: Tensor, *, is_final: bool
) -> MetricState:
    """Return the score tables. `logits` are calibrated, so their argmax can differ from `predictions`."""
    logits, classes = logits.double().nan_to_num(), logits.shape[1]
    makers = {
        "histograms": lambda: _compute_histograms(logits, labels),
        "losses": lambda: _compute_losses(logits, labels),
        "sizes": lambda: torch.bincount(labels, minlength=classes),
        "reliability": lambda: _compute_reliability(logits.softmax(1), labels),
        "confusion": lambda: torch.bincount(labels * classes + predictions, minlength=classes**2),
    }
    shapes = get_table_shapes(classes, is_final=is_final)
    return MetricState({name: makers[name]().double().view(shape) for name, shape in shapes.items()})


def compute_log_odds(logits: Tensor, label: int) -> Tensor:
    """Return the log odds of class `label`, which rank like probabilities but do not saturate."""
    others = logits.index_fill(1, torch.tensor([label]), -torch.inf)
    return logits[:, label] - others.logsumexp(1)


def get_bin_edges(bins: Tensor) -> Tensor:
    """Return the log odds at the lower edge of each of `bins`."""
    return (bins.double() / _BINS_PER_UNIT - _MAX_ASINH).sinh()


def get_histogram(tables: MetricState, label: int) -> Tensor:
    """Return the score histograms for class `label`, with the negatives in row 0 and the
    positives in row 1.
    """
    histograms = tables["histograms"]
    if len(histograms) > 1:
        return histograms[label]
    return histograms[0] if label else histograms[0].flip(0, 1)


def compute_histogram_auroc(histogram: Tensor) -> float:
    others, members = histogram
    return float((members * (others.cumsum(0) - others / 2)).sum() / (members.sum() * others.sum()))


def compute_roc_points(histogram: Tensor) -> list[list[float]]:
    """Return (false positive rate, true positive rate) pairs from `histogram`, from the
    strictest threshold.
    """
    cumulative = histogram[:, histogram.sum(0) > 0].flip(1).cumsum(1)
    rates = (cumulative / cumulative[:, -1:]).T
    retained = torch.linspace(0, len(rates) - 1, min(_CURVE_POINTS, len(rates))).round().long()
    return [[0.0, 0.0], *rates[retained].round(decimals=5).tolist()]


def _compute_histograms(logits: Tensor, labels: Tensor) -> Tensor:
    rows = []
    for label in range(1 if logits.shape[1] == 2 else 0, logits.shape[1]):
        bins = (
            ((compute_log_odds(logits, label).asinh() + _MAX_ASINH) * _BINS_PER_UNIT)
            .long()
            .clamp(0, SCORE_BINS - 1)
        )
        rows.append(torch.bincount((labels == label) * SCORE_BINS + bins, minlength=2 * SCORE_BINS))
    return torch.stack(rows)


def _compute_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return, for each temperature, the summed loss of the true class and that of the best
    incorrect class.
    """
    true = logits.gather(1, labels[:, None])
    wrong = logits.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    totals = torch.stack([(scale * logits).logsumexp(1).sum() for scale in SCALES])
    return totals - SCALES * torch.stack([true.sum(), wrong.sum()])[:, None]


def _compute_reliability(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the image count, summed probability and positive count of each probability bin.

    It is the second class's probability for two classes, and else the most likely one's.
    """
    if probabilities.shape[1] == 2:
        predicted, observed = probabilities[:, 1], labels == 1
    else:
        predicted, observed = probabilities.amax(1), probabilities.argmax(1) == labels
    bins = (predicted * _RELIABILITY_BINS).long().clamp(max=_RELIABILITY_BINS - 1)
    weights = (torch.ones_like(predicted), predicted, observed.double())
    return torch.stack([torch.bincount(bins, item, _RELIABILITY_BINS) for item in weights])
