"""A result summarized in sentences."""

from collections.abc import Mapping
from typing import Any

from fedtemper.config.types import format_epsilon
from fedtemper.report.tables import format_estimate, get_detection

_UNRELIABLE = ("random", "flat-curve")


def format_threat(metrics: Mapping[str, Any]) -> str:
    """Return the norm and epsilon of `metrics` as text. A result without a norm is L-infinity."""
    if metrics.get("norm") == "l2":
        return f"L2 epsilon {metrics['epsilon']:.3g}"
    return f"epsilon {format_epsilon(metrics['epsilon'])}"


def format_summary(metrics: Mapping[str, Any]) -> str:
    """Return a paragraph with the accuracy, the errors and the robustness in `metrics`."""
    natural, samples = metrics["natural"], metrics["samples"]
    if metrics["collapsed"]:
        return (
            "The model collapsed: it gives nearly every image the same class. Its "
            f"{natural:.1%} on {samples['natural']:,} images is that class's share, and it has no robustness "
            "to speak of. Train for more rounds, or with a smaller epsilon."
        )
    patients = f", from {metrics['patients']:,} patients," if metrics.get("patients") else ""
    text = f"The model classifies {natural:.1%} of {samples['natural']:,} held-out images{patients} correctly"
    if metrics["balanced"] is not None and abs(natural - metrics["balanced"]) > 0.02:
        text += f" ({metrics['balanced']:.1%} if every class counts equally)"
    if metrics.get("baseline"):
        text += f"; always predicting the most common class would score {metrics['baseline']:.1%}"
    if "folds" in metrics:
        text = f"Over {len(metrics['folds'])} folds, t{text[1:]}"
    seen = [row for row in metrics["per_class"] if row["sensitivity"]["samples"]]
    if detection := get_detection(metrics):
        text += (
            f". It misses {detection['missed']:,} of {detection['sensitivity']['samples']:,} images of class "
            f"{detection['positive']}, and wrongly flags {detection['false_alarms']:,} of the "
            f"{detection['specificity']['samples']:,} others"
        )
    elif len(metrics["per_class"]) == len(seen) == 2:
        text += ". It recognises " + " and ".join(map(_format_recall, seen))
    elif seen:
        hardest = min(seen, key=lambda row: row["sensitivity"]["value"])
        cases, recall = hardest["sensitivity"]["samples"], hardest["sensitivity"]["value"]
        if recall < 1:
            missed = round((1 - recall) * cases)
            text += f". Of its weakest class, {hardest['name']}, it misses {missed:,} images in {cases:,}"
    # A user may bring adversarially pretrained weights, so the measured figure has the last word.
    if metrics.get("is_undefended") and (
        not metrics["epsilon"] or metrics["robust"]["worst"] < 0.75 * natural
    ):
        text += ". This model is NOT robust, since it was not trained against an attacker"
    if not metrics["epsilon"]:
        return f"{text}. It was not attacked, since epsilon is 0."
    change = f"change every pixel by up to {format_epsilon(metrics['epsilon'])}"
    if metrics.get("norm") == "l2":
        change = f"move an image by up to {metrics['epsilon']:.3g} in the L2 norm"
    text += (
        f". When an attacker may {change}, "
        f"{metrics['robust']['worst']:.1%} of {samples['robust']:,} stay correct under every attack tried."
    )
    if "epsilon" in metrics["warnings"]:
        text += " That is no better than the most common class."
    if any(key in metrics["warnings"] for key in _UNRELIABLE):
        text += " Do not rely on that figure: the attacks do not work properly on this model."
    measured = [row for row in metrics["per_class"] if row["sensitivity"]["samples"] >= 5]
    if missed := [row["name"] for row in measured if row["sensitivity"]["value"] < 0.1]:
        names = f"the class {missed[0]}" if len(missed) == 1 else f"{len(missed)} of the classes"
        text += f" It almost never recognises {names}."
    return text


def _format_recall(class_metrics: Mapping[str, Any]) -> str:
    recall, image_count = (class_metrics["sensitivity"][key] for key in ("value", "samples"))
    return f"{round(recall * image_count):,} of {image_count:,} images of class {class_metrics['name']}"


def format_poisoning(result: dict[str, Any]) -> str:
    sentences = []
    if poisoning := result.get("poisoning"):
        sentences.append(f"Simulated poisoners ({poisoning['poison']}): {', '.join(poisoning['poisoners'])}.")
        if success := poisoning.get("backdoor_success"):
            rate = format_estimate(success)
            sentences.append(f"The backdoor turns {rate} of other classes' images into the first class.")
    if "distrusted" in result:
        named = [f"{name} in {rounds} rounds" for name, rounds in result["distrusted"].items()]
        sentences.append(f"The robust rule distrusted {', '.join(named) or 'nobody'}.")
        if named:
            sentences.append("That is no proof: an honest site that alone holds a class can look the same.")
    return " ".join(sentences)
