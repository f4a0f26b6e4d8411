"""What an aggregation provides, and the engine through which it reaches the clients."""

from collections.abc import Callable, Iterator
from typing import Protocol

from fedtemper.federation.aggregation.fixed_point import Exponents, FixedPointEncoding
from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan
from fedtemper.privacy.summand import Summand
from fedtemper.tensors import Tensors

# From a scale to the sum on it and the number of its parts, or to None if one of them is missing.
RequestSum = Callable[[Exponents | None], tuple[Summand, int] | None]


class Engine(Protocol):
    """Where client updates run. It carries messages, and keeps the clients' states."""

    sizes: list[ClientSize]
    states: list[Tensors]  # what a checkpoint must hold for each client

    def run(self, broadcast: Tensors, plans: list[RoundPlan]) -> Iterator[tuple[RoundPlan, ClientUpdate]]:
        """Yield each client's update in the order of `plans`, so that sums are reproducible.

        Some may be missing.
        """

    def begin_sum(
        self, broadcast: Tensors, plans: list[RoundPlan], encoding: FixedPointEncoding
    ) -> RequestSum:
        """Train the clients, and return a function that requests the sum of their encoded updates."""


class Aggregation(Protocol):
    def aggregate_updates(
        self, engine: Engine, broadcast: Tensors, plans: list[RoundPlan], state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        """Request the clients' updates from `engine`, and return their mean with the summed metrics.

        Returns:
            The aggregate, whose update is empty if the round failed, and the `state` for the next round.
        """
