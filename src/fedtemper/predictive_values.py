"""Positive and negative predictive values at a given prevalence.

The report uses this module without torch.
"""

from collections.abc import Mapping
from typing import Any


def compute_predictive_values(
    sensitivity: Mapping[str, Any], specificity: Mapping[str, Any], prevalence: float
) -> dict[str, Any]:
    """Return `ppv` and `npv`.

    Each interval combines both lower and both upper bounds, so it is conservative.
    """

    def estimate(
        true_rate: Mapping[str, Any], other_rate: Mapping[str, Any], fraction: float
    ) -> dict[str, Any]:
        def compute_value(hit_rate: float, clearing_rate: float) -> float | None:
            predicted_rate = hit_rate * fraction + (1 - clearing_rate) * (1 - fraction)
            return hit_rate * fraction / predicted_rate if predicted_rate else None

        low, high = map(compute_value, true_rate["interval"], other_rate["interval"])
        return {
            "value": compute_value(true_rate["value"], other_rate["value"]),
            "samples": true_rate["samples"] + other_rate["samples"],
            "interval": [low or 0.0, high or 1.0],
        }

    return {
        "ppv": estimate(sensitivity, specificity, prevalence),
        "npv": estimate(specificity, sensitivity, 1 - prevalence),
    }
