"""Computes a result from counts, for simulations and deployments alike."""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from fedtemper.attacks.auto import get_attack_suite
from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.types import format_epsilon
from fedtemper.evaluation.breakdown import compute_class_metrics, compute_subgroup_metrics
from fedtemper.evaluation.clinical import (
    DEFAULT_CONTEXT,
    DecisionContext,
    compute_detection_metrics,
    compute_probability_metrics,
)
from fedtemper.metrics.counts import CLEAN, WORST, EvalCounts, WeightedAccuracy
from fedtemper.metrics.statistics import (
    compute_quadratic_kappa,
    estimate_balanced_accuracy,
    estimate_proportion,
)

COLLAPSE_FRACTION = 0.98
CLIENT, SITE = "<client>", "Site"  # among the columns of subgroups
CURVE_MULTIPLES = (0, 0.125, 0.25, 0.5, 1, 1.5, 2, 4)
WARNINGS = {
    "collapsed": "The model gives nearly every image the same class. Its accuracy under attack is that "
    "class's share of the images, not robustness.",
    "probabilities": "The model returns probabilities, which stall attacks. Their logarithm was attacked "
    "instead; remove the last softmax.",
    "random": "The model answers differently each time, which misleads these attacks. Its robust accuracy "
    "is not reliable; switch its randomness off in eval mode.",
    "zero-gradients": "The loss has no gradient on many images, so gradient attacks overstate robustness. "
    "Only the worst case counts.",
    "black-box": "An attack that uses no gradients broke images that survived the gradient attacks. It was "
    "then run on every survivor. Only the worst case counts, and it may still be too high.",
    "flat-curve": "Many images survive an attack that may change every pixel at will. The attacks are "
    "failing, and robust accuracy is not reliable.",
    "unchecked": "The test images were not compared with the training images of every other site, so any "
    "duplicates across sites inflate these metrics. That check needs secure aggregation and every site's "
    "consent, and is off under differential privacy.",
}
_LABELS = {
    "fgsm": "FGSM",
    "bim": "BIM-20",
    "pgd": "PGD-20",
    "cw": "CW-20",
    "triage": "Triage",
    WORST: "Worst case",
}


class EvaluationResult(TypedDict):
    """The metrics of result.json. Accuracies are fractions, and None where sites withheld a class."""

    natural: float
    balanced: float | None
    natural_of_attacked: float
    robust_balanced: float | None
    robust: dict[str, float]  # by attack, and `worst`
    epsilon: float
    norm: str
    collapsed: bool
    warnings: dict[str, str]
    samples: dict[str, int]
    patients: int | None
    left_out: int
    intervals: dict[str, list[float] | None]
    attack_labels: dict[str, str]
    per_class: list[dict[str, Any]]
    per_client: list[dict[str, Any]]
    epsilon_curve: list[dict[str, Any]]
    subgroups: dict[str, list[dict[str, Any]]]  # by column
    baseline: float | None  # what always predicting the most common class would score
    operating_point: str | None  # None for a model that was not calibrated
    detection: dict[str, Any] | None  # for two classes: missed cases, sensitivity, PPV and the like
    auroc: float | None  # for two classes
    log_loss: float
    calibration_error: NotRequired[float]
    reliability: NotRequired[list[dict[str, float]]]
    roc: NotRequired[dict[str, list[list[float]]]]
    confusion: NotRequired[list[list[int]]]
    kappa: NotRequired[float | None]  # quadratic weighted, in an ordinal task


class MonitoringResult(TypedDict):
    """What a line of metrics.jsonl says of accuracy."""

    natural: float
    balanced: float | None
    robust: float
    held_out_loss: float
    natural_images: int
    robust_images: int
    collapsed: bool


def get_attack_label(name: str, class_count: int) -> str:
    return name if ":" in name else _LABELS.get(name) or get_attack_suite(name, class_count)[0]


def list_curve_radii(threat: ThreatModel) -> list[float]:
    unit, max_radius = (2 / 255, 1) if threat.norm == "linf" else (0.125, math.inf)
    return sorted({min(max_radius, multiple * (threat.epsilon or unit)) for multiple in CURVE_MULTIPLES})


def is_above_chance(by_class: Sequence[WeightedAccuracy]) -> bool:
    recalls = [count.accuracy for count in by_class if count.images]
    return len(recalls) > 1 and sum(recalls) / len(recalls) >= 1 / len(recalls) + 0.05


def has_collapsed(counts: EvalCounts) -> bool:
    """Return whether the model predicts one class for nearly all images and is no better than chance."""
    if max(counts.answers.values(), default=0) < COLLAPSE_FRACTION * counts.natural.weight:
        return False
    shown = [count for count in counts.natural_by_class if count]
    if len(shown) < len(counts.natural_by_class):
        return not counts.parts_above_chance and counts.natural.accuracy < 1
    return sum(count.images > 0 for count in shown) > 1 and not is_above_chance(shown)


def build_monitoring_result(counts: EvalCounts) -> MonitoringResult:
    return {
        "natural": counts.natural.accuracy,
        "balanced": estimate_balanced_accuracy(counts.natural_by_class)["value"],
        "robust": counts.attacked[WORST].accuracy,
        "held_out_loss": counts.loss / counts.natural.weight,
        "natural_images": counts.natural.images,
        "robust_images": counts.attacked[WORST].images,
        "collapsed": has_collapsed(counts),
    }


def build_evaluation_result(
    counts: EvalCounts,
    classes: Sequence[str],
    threat: ThreatModel,
    decision_context: DecisionContext = DEFAULT_CONTEXT,
) -> EvaluationResult:
    """Return the metrics of result.json, with confidence intervals and warnings, from `counts`."""
    per_class: list[dict[str, Any]] = [
        {"name": name, **compute_class_metrics(counts, label)} for label, name in enumerate(classes)
    ]
    subgroups = compute_subgroup_metrics(counts, classes, decision_context)
    sizes = [count.weight for count in counts.natural_by_class if count]
    robust = {name: count for name, count in counts.attacked.items() if name != CLEAN}
    estimates = {
        "natural": estimate_proportion(counts.natural),
        "balanced": estimate_balanced_accuracy(counts.natural_by_class),
        "natural_of_attacked": estimate_proportion(counts.attacked[CLEAN]),
        "robust_balanced": estimate_balanced_accuracy(counts.robust_by_class),
        **{name: estimate_proportion(count) for name, count in robust.items()},
    }
    result: EvaluationResult = {
        "natural": counts.natural.accuracy,
        "balanced": estimates["balanced"]["value"],
        "natural_of_attacked": counts.attacked[CLEAN].accuracy,
        "robust_balanced": estimates["robust_balanced"]["value"],
        "robust": {name: count.accuracy for name, count in robust.items()},
        "epsilon": threat.epsilon,
        "norm": threat.norm,
        "collapsed": has_collapsed(counts),
        "warnings": _list_warnings(counts),
        "samples": {"natural": counts.natural.images, "robust": robust[WORST].images},
        "patients": counts.patients or None,
        "left_out": counts.left_out,
        "intervals": {name: estimate["interval"] for name, estimate in estimates.items()},
        "attack_labels": {name: get_attack_label(name, len(classes)) for name in robust},
        "per_class": per_class,
        "per_client": subgroups.pop(CLIENT, []),
        "subgroups": subgroups,
        "baseline": max(sizes) / counts.natural.weight
        if len(sizes) == len(classes) and sum(map(bool, sizes)) > 1
        else None,
        "operating_point": decision_context.decision.operating_point if decision_context.decision else None,
        "detection": compute_detection_metrics(counts, classes, decision_context),
        "auroc": per_class[1].get("auroc", {}).get("value") if len(classes) == 2 else None,
        "log_loss": counts.loss / counts.natural.weight,
        "epsilon_curve": [
            {"epsilon": radius, **estimate_proportion(count)}
            for radius, count in zip(list_curve_radii(threat), counts.curve, strict=True)
        ],
    }
    result.update(compute_probability_metrics(counts, classes))  # type: ignore[typeddict-item]
    if "confusion" in counts.tables:
        result["confusion"] = counts.tables["confusion"].round().long().tolist()
        if decision_context.grades:
            result["kappa"] = compute_quadratic_kappa(counts.tables["confusion"], decision_context.grades)
    if decision_context.decision and decision_context.decision.doubt:
        result["warnings"]["operating-point"] = decision_context.decision.doubt
    if len(classes) == 2 and decision_context.positive_class is None:
        result["warnings"]["positive-class"] = (
            f"The names {classes[0]} and {classes[1]} do not identify the positive class, so each class has "
            "its own recall. For sensitivity, specificity and predictive values, give --positive-class."
        )
    if advice := _suggest_smaller_epsilon(result, threat):
        result["warnings"]["epsilon"] = advice
    return result


def _suggest_smaller_epsilon(result: EvaluationResult, threat: ThreatModel) -> str | None:
    """Return a warning if robust accuracy is no better than always predicting the majority class."""
    baseline, natural, balanced_robust = result["baseline"], result["natural"], result["robust_balanced"]
    if not threat.epsilon or baseline is None or balanced_robust is None or result["collapsed"]:
        return None
    # An operating point for a rare class gives up accuracy on purpose.
    is_traded = natural <= baseline
    if result["robust"][WORST] > baseline or (is_traded and balanced_robust > 1 / len(result["per_class"])):
        return None
    curve = result["epsilon_curve"]
    needed = 0.75 * curve[0]["value"] if is_traded else baseline * max(1, curve[0]["value"] / natural)
    robust_rows = [row for row in curve if 0 < row["epsilon"] < threat.epsilon and row["value"] > needed]
    text = "Under attack the model does no better than always predicting the most common class"
    if not robust_rows:
        return f"{text}, even at an eighth of this epsilon. Train for longer or on more images."
    radius, accuracy = robust_rows[-1]["epsilon"], robust_rows[-1]["value"]
    name = format_epsilon(radius) if threat.norm == "linf" else f"{radius:.3g}"
    return (
        f"{text}: this epsilon is too large for the data. "
        f"At {name} it keeps {accuracy:.0%}; train with --epsilon {name}."
    )


def _list_warnings(counts: EvalCounts) -> dict[str, str]:
    seen = counts.signs | ({"collapsed"} if has_collapsed(counts) else set())
    warnings = {warning_key: text for warning_key, text in WARNINGS.items() if warning_key in seen}
    if counts.left_out:
        warnings["overlap"] = (
            f"{counts.left_out:,} images are left out of these metrics, since the model was trained or "
            "calibrated on them, on a copy of them, or on their patient."
        )
    return warnings
