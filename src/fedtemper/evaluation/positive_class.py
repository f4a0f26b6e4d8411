"""Which of two classes sensitivity refers to."""

import re
from collections.abc import Sequence

from fedtemper.data.class_names import find_name, get_comparison_key
from fedtemper.data.names import split_words
from fedtemper.errors import UsageError, format_list, suggest_closest_name

_HEALTHY = {"normal", "benign", "healthy", "control", "negative", "neg", "absent", "false", "no", "none"}
_HEALTHY |= {"uninfected", "unremarkable"}
# Nouns that do not change whether a name describes healthy subjects, as in "normal skin".
_NEUTRAL = {"subject", "patient", "case", "volunteer", "sample", "image", "scan", "tissue", "cell", "class"}
_NEUTRAL |= {"skin", "lung", "chest", "brain", "breast", "eye", "retina", "fundus", "colon", "kidney"}
_FINDINGS = {"finding", "disease", "abnormality", "pathology", "lesion", "tumor", "cancer", "malignancy"}
# For these, either the name or its negation could be the class to detect.
_FAVORABLE = {"survivor", "survival", "responder", "response", "alive", "viable", "intact", "healed"}
_FAVORABLE |= {"stable", "gradable", "readable", "adequate", "diagnostic", "remission", "recovered"}
_NEGATIONS = ("no(.+)", "no[nt](.+)", "without(.+)", "(.+?)(?:negative|neg|absent|free|-)")
_AFFIRMATIONS = ("(.+)", "with(.+)", r"(.+?)(?:positive|pos|present|\+)")


def resolve_positive_class(
    classes: Sequence[str], requested: str | None, operating_point: str = "auto"
) -> str | None:
    """Return the `requested` class, or else the one that the names identify as positive, or else None.

    Raises:
        UsageError: If `operating_point` sets a sensitivity or specificity and there is no positive class.
    """
    needs_positive_class = "=" in operating_point
    if len(classes) != 2:
        if requested or needs_positive_class:
            raise UsageError(
                f"Sensitivity and specificity are of one finding against the rest, and there are "
                f"{len(classes)} classes. Train with --positive-label NAME, or choose balanced."
            )
        return None
    if requested:
        if (match := find_name(requested, classes)) is None:
            raise UsageError(
                f"--positive-class: there is no class {requested}. {suggest_closest_name(requested, classes)}"
            )
        return match
    inferred = infer_positive_class(classes)
    if inferred is None and needs_positive_class:
        raise UsageError(
            f"--operating-point {operating_point} needs a positive class, and the names "
            f"{format_list(classes)} do not identify one. Give the class to detect as --positive-class."
        )
    return inferred


def infer_positive_class(classes: Sequence[str]) -> str | None:
    """Return the positive one of two `classes`, or None unless their names leave no doubt."""
    first, second = classes
    for name, other in ((first, second), (second, first)):
        if _find_subjects(name, _NEGATIONS) & _find_subjects(other, _AFFIRMATIONS):
            if _FAVORABLE & _get_terms(other):
                return None
            return name if _is_healthy(other) else other
    if _is_healthy(first) == _is_healthy(second):
        return None
    return second if _is_healthy(first) else first


def assume_positive_class(classes: Sequence[str]) -> str | None:
    """Return the larger of two numeric `classes`, which is the convention, or None for other names."""
    if len(classes) != 2 or not all(re.fullmatch(r"[-+]?\d+", name) for name in classes):
        return None
    return max(classes, key=int)


def _get_terms(name: str) -> set[str]:
    """Return the words of `name` in singular form, without numeric prefixes such as the 0 of 0_normal."""
    return {get_comparison_key(word) for word in split_words(name) if not word.isdigit()}


def _is_healthy(name: str) -> bool:
    """Return whether the whole of `name` describes the absence of disease. "Triple negative" does not."""
    terms = _get_terms(name) - _NEUTRAL
    return bool(terms and terms <= _HEALTHY) or bool(_FINDINGS & _find_subjects(name, _NEGATIONS))


def _find_subjects(name: str, patterns: Sequence[str]) -> set[str]:
    """Return the comparison keys of what `name` negates or affirms, by each of `patterns` that it matches."""
    text = re.sub(r"-(?=\w)", " ", name.casefold())
    matches = (re.fullmatch(pattern, text) for pattern in patterns)
    return {get_comparison_key(match[1]) for match in matches if match}
