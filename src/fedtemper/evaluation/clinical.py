"""Clinical metrics: sensitivity, specificity, predictive values, ROC and reliability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedtemper.config.resolved import DecisionConfig
from fedtemper.evaluation.positive_class import assume_positive_class
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.metrics.counts import EvalCounts, WeightedAccuracy
from fedtemper.metrics.scores import compute_roc_points, get_histogram
from fedtemper.metrics.statistics import estimate_proportion
from fedtemper.predictive_values import compute_predictive_values


@dataclass(frozen=True)
class DecisionContext:
    """The positive class, prevalence and calibration under which metrics are reported."""

    positive_class: str | None = None
    prevalence: float | None = None
    decision: CalibrationParameters | None = None
    grades: tuple[int, ...] | None = None  # of each class, in an ordinal task

    @classmethod
    def from_config(cls, config: DecisionConfig, decision: CalibrationParameters | None) -> Self:
        return cls(config.positive_class, config.prevalence, decision, config.grades)


DEFAULT_CONTEXT = DecisionContext()


def compute_probability_metrics(counts: EvalCounts, classes: Sequence[str]) -> dict[str, Any]:
    """Return the calibration error, reliability diagram and ROC points that `counts` has tables for."""
    metrics: dict[str, Any] = {}
    if "reliability" in counts.tables:
        images, predicted, observed = counts.tables["reliability"]
        metrics["calibration_error"] = float((predicted - observed).abs().sum() / images.sum())
        metrics["reliability"] = [
            {"probability": total / count, "observed": hits / count, "images": round(count)}
            for count, total, hits in counts.tables["reliability"].T.tolist()
            if count
        ]
    if "histograms" in counts.tables:
        histograms = {name: get_histogram(counts.tables, label) for label, name in enumerate(classes)}
        metrics["roc"] = {
            name: compute_roc_points(item) for name, item in histograms.items() if item.sum(1).all()
        }
    return metrics


def compute_detection_metrics(
    counts: EvalCounts, classes: Sequence[str], decision_context: DecisionContext
) -> dict[str, Any] | None:
    """Return the metrics of the positive class, or None without one or without images of both classes.

    For numeric labels without a positive class, they refer to the larger label and are not displayed.
    """
    if (positive_class := decision_context.positive_class or assume_positive_class(classes)) is None:
        return None
    positive = classes.index(positive_class)
    cases, others = counts.natural_by_class[positive], counts.natural_by_class[1 - positive]
    if not (cases and others and cases.images and others.images):
        return None
    prevalence = decision_context.prevalence or cases.weight / counts.natural.weight
    sensitivity, specificity = estimate_proportion(cases), estimate_proportion(others)
    return {
        "positive": positive_class,
        "missed": _count_errors(cases),
        "false_alarms": _count_errors(others),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "prevalence": prevalence,
        **compute_predictive_values(sensitivity, specificity, prevalence),
    }


def _count_errors(count: WeightedAccuracy) -> int:
    return round((1 - count.accuracy) * count.images)
