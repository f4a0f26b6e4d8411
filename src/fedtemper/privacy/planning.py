"""The sampling rate and noise multiplier for a DP epsilon, and their expected cost in accuracy."""

import math

from fedtemper.config.resolved import PrivacyConfig
from fedtemper.errors import UsageError
from fedtemper.privacy.accounting import (
    DEFAULT_DELTA,
    SampledGaussian,
    calibrate_noise_multiplier,
    compute_dp_epsilon,
)

_ROUND_UNITS = 8000  # of 32x32 colour images without an adversary
_MAX_SAMPLING_RATE = 0.5
# Units times DP epsilon, for each class: a rough guide.
_MIN_USABLE_SIGNAL, _AMPLE_SIGNAL = 3000, 100_000


def choose_round_units(unit_count: int, image_values: int, attack_steps: int) -> int:
    """Return the expected batch size of a private round. Larger batches reduce the noise but cost time."""
    affordable = _ROUND_UNITS * min(1, math.sqrt(3 * 32 * 32 / image_values)) / math.sqrt(1 + attack_steps)
    return max(1, round(min(_MAX_SAMPLING_RATE * unit_count, affordable)))


def plan_privacy(
    epsilon: float, delta: float | None, unit_count: int, round_units: int, rounds: int, **others: object
) -> PrivacyConfig:
    """Return the `PrivacyConfig` that samples `round_units` of `unit_count` units a round
    within `epsilon`.
    """
    if delta and delta > 1 / unit_count:
        raise UsageError(
            f"--dp-delta should be at most {1 / unit_count:.2g}, or it allows a whole record to leak."
        )
    delta, rate = delta or min(DEFAULT_DELTA, 1 / unit_count), min(1, round_units / unit_count)
    try:
        noise = calibrate_noise_multiplier(epsilon, delta, rate, rounds)
    except ValueError as error:
        raise UsageError(f"--dp-epsilon cannot be {epsilon:g}: {error}. Raise it.") from None
    spent = compute_dp_epsilon((SampledGaussian(rate, noise, rounds),), delta)
    values = {
        "epsilon": spent,
        "delta": delta,
        "units": unit_count,
        "sampling_rate": rate,
        "noise_multiplier": noise,
    }
    return PrivacyConfig.from_values(values | {"rounds": rounds} | others)


def describe_expected_cost(config: PrivacyConfig, class_count: int) -> str:
    """Return a sentence on how much accuracy the noise of `config` is likely to cost."""
    signal = config.units * config.epsilon / class_count
    if signal < _MIN_USABLE_SIGNAL:
        needed = math.ceil(_MIN_USABLE_SIGNAL * class_count / config.epsilon)
        return (
            f"{config.units:,} privacy units ({config.unit}) of {class_count} classes are too few for DP "
            f"epsilon {config.epsilon:.3g}: from scratch, the model will not learn. That takes about "
            f"{needed:,}, a higher --dp-epsilon, or a pretrained model."
        )
    if signal < _AMPLE_SIGNAL:
        return "The noise is likely to cost a few points on a simple task, and 15 or more on photographs."
    return "The noise is likely to cost little on a simple task, and some points on photographs."
