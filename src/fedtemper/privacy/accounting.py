"""DP epsilon of rounds of Poisson sampling and Gaussian noise, from `dp-accounting`."""

from functools import cache
from typing import Any, NamedTuple

DEFAULT_DELTA = 1e-5
_DISCRETISATION = 1e-3  # it rounds pessimistically
_MIN_NOISE, _MAX_NOISE = 0.3, 5000


class SampledGaussian(NamedTuple):
    sampling_rate: float
    noise_multiplier: float
    rounds: int


@cache
def compute_dp_epsilon(
    spent: tuple[SampledGaussian, ...], delta: float, *, replaces_unit: bool = False
) -> float:
    """Return the DP epsilon for adding or removing one unit or, with `replaces_unit`, for replacing one.

    It uses privacy-loss distributions, so all of `spent` must have been fixed in advance.
    """
    import dp_accounting as dp  # slow to import

    relations = dp.NeighboringRelation
    relation = relations.REPLACE_ONE if replaces_unit else relations.ADD_OR_REMOVE_ONE
    return _compute_epsilon(dp.pld.PLDAccountant(relation, _DISCRETISATION), spent, delta)


@cache
def compute_renyi_epsilon(spent: tuple[SampledGaussian, ...], order: int) -> float:
    """Return the DP epsilon at the usual delta by Renyi DP at `order`, which allows for adaptive choices."""
    import dp_accounting as dp

    return _compute_epsilon(dp.rdp.RdpAccountant([order]), spent, DEFAULT_DELTA)


@cache
def choose_renyi_order(epsilon: float) -> int:
    """Return the order at which Renyi DP is tightest for a Gaussian mechanism with this DP `epsilon`."""
    import dp_accounting as dp

    event = dp.GaussianDpEvent(dp.get_sigma_gaussian(epsilon, DEFAULT_DELTA))
    accountant = dp.rdp.RdpAccountant(list(range(2, 257))).compose(event)
    return int(accountant.get_epsilon_and_optimal_order(DEFAULT_DELTA)[1])


@cache
def calibrate_noise_multiplier(epsilon: float, delta: float, sampling_rate: float, rounds: int) -> float:
    """Return about the smallest noise multiplier for which `rounds` rounds stay within
    (`epsilon`, `delta`).
    """

    import dp_accounting as dp

    def create_event(noise_multiplier: float) -> Any:
        return _create_event(SampledGaussian(sampling_rate, noise_multiplier, rounds))

    def is_enough(noise_multiplier: float) -> bool:
        return (
            compute_dp_epsilon((SampledGaussian(sampling_rate, noise_multiplier, rounds),), delta) <= epsilon
        )

    # The bracket is narrowed from above, since accounting for little noise is slow.
    high: float = _MAX_NOISE
    if not is_enough(high):
        raise ValueError("no amount of noise reaches it")
    while high > _MIN_NOISE and is_enough(high / 2):
        high /= 2
    if high <= _MIN_NOISE:
        return high
    return dp.calibrate_dp_mechanism(
        lambda: dp.pld.PLDAccountant(value_discretization_interval=_DISCRETISATION),
        create_event,
        epsilon,
        delta,
        dp.ExplicitBracketInterval(high / 2, high),
        tol=high / 1000,
    )


def _compute_epsilon(accountant: Any, spent: tuple[SampledGaussian, ...], delta: float) -> float:
    """Compose `spent` into `accountant`, and return its epsilon at `delta`."""
    for rounds in spent:
        if rounds.rounds:
            accountant.compose(_create_event(rounds))
    return float(accountant.get_epsilon(delta))


def _create_event(rounds: SampledGaussian) -> Any:
    import dp_accounting as dp

    noised = dp.GaussianDpEvent(rounds.noise_multiplier)
    sampled = dp.PoissonSampledDpEvent(rounds.sampling_rate, noised) if rounds.sampling_rate < 1 else noised
    return dp.SelfComposedDpEvent(sampled, rounds.rounds)
