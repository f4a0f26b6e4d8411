"""A result's metrics for each class and each subgroup."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from natsort import natsorted

from fedtemper.evaluation.clinical import DecisionContext
from fedtemper.metrics.counts import EvalCounts, WeightedAccuracy
from fedtemper.metrics.scores import compute_histogram_auroc, compute_log_odds, get_histogram
from fedtemper.metrics.statistics import (
    Estimate,
    build_auroc_estimate,
    estimate_auroc,
    estimate_proportion,
)


def compute_subgroup_metrics(
    counts: EvalCounts, classes: Sequence[str], decision_context: DecisionContext
) -> dict[str, list[dict[str, Any]]]:
    """Return the accuracies of each subgroup in `counts`, by column."""
    subgroups: dict[str, list[dict[str, Any]]] = {}
    for (column, value), (natural, robust, *by_class) in natsorted(counts.groups.items()):
        row: dict[str, Any] = {
            "name": value,
            "natural": estimate_proportion(natural),
            "robust": estimate_proportion(robust),
        }
        if by_class and decision_context.positive_class:
            positive = classes.index(decision_context.positive_class)
            row |= {
                "sensitivity": estimate_proportion(by_class[positive]),
                "specificity": estimate_proportion(by_class[1 - positive]),
            }
        elif by_class:
            row["recall"] = dict(zip(classes, map(estimate_proportion, by_class), strict=True))
        subgroups.setdefault(column, []).append(row)
    return subgroups


def compute_class_metrics(counts: EvalCounts, label: int) -> dict[str, Estimate]:
    """Return sensitivity, specificity and AUROC of class `label`, clean and under attack."""
    natural, robust, details = counts.natural_by_class[label], counts.robust_by_class[label], counts.details
    metrics = {"sensitivity": estimate_proportion(natural)}
    if natural and details:
        others = details.specificity[label]
        metrics["specificity"] = estimate_proportion(others)
        metrics["auroc"] = estimate_auroc(
            compute_log_odds(details.logits, label), details.labels == label, (natural, others)
        )
    elif natural and "confusion" in counts.tables:
        metrics |= _compute_from_tables(counts, label, natural)
    metrics["robust_sensitivity"] = estimate_proportion(robust)
    # With more classes an untargeted attack is not the worst case for either of these.
    if len(counts.robust_by_class) == 2 and robust and (robust_others := counts.robust_by_class[1 - label]):
        metrics["robust_specificity"] = estimate_proportion(robust_others)
        if details and details.attacked_logits is not None:
            scores, is_member = (
                compute_log_odds(details.attacked_logits, label),
                details.attacked_labels == label,
            )
            metrics["robust_auroc"] = estimate_auroc(scores, is_member, (robust, robust_others))
    return metrics


def _compute_from_tables(counts: EvalCounts, label: int, natural: WeightedAccuracy) -> dict[str, Estimate]:
    """Return specificity and AUROC from summed histograms. Scores in one bin count as ties."""
    others = sum(
        (count for n, count in enumerate(counts.natural_by_class) if count and n != label), WeightedAccuracy()
    )
    predicted = counts.tables["confusion"][:, label]
    others = replace(others, hits=others.weight - float(predicted.sum() - predicted[label]))
    metrics = {"specificity": estimate_proportion(others)}
    if "histograms" in counts.tables:
        area = (
            compute_histogram_auroc(get_histogram(counts.tables, label))
            if natural.images and others.images
            else None
        )
        metrics["auroc"] = (
            estimate_proportion(None) if area is None else build_auroc_estimate(area, natural, others)
        )
    return metrics
