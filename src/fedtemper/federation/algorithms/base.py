"""What every client algorithm provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fedtemper.config.resolved import ClientConfig
from fedtemper.federation.estimator import GradientEstimator
from fedtemper.federation.messages import ClientSize, RoundPlan
from fedtemper.tensors import Tensors


@dataclass(frozen=True)
class Workload:
    """The inputs from which an algorithm decides how many images a client trains on."""

    size: ClientSize
    counted: int  # the images that the client counts for, which stratified sampling makes equal
    weight: float  # its fraction of this round's clients
    round_number: int
    rounds: int


class ClientAlgorithm(ABC):
    """How a client turns the global weights into an update. It keeps no state of its own.

    Attributes:
        trains_locally: Whether the update is a change of weights, and not a gradient. The defaults for the
            server's step and for BatchNorm follow from this.
        population_keys: Broadcast tensors that are a mean over all clients, sampled in this round or not.
    """

    trains_locally: ClassVar[bool] = True
    population_keys: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, config: ClientConfig) -> None:
        self.config = config

    def initial_broadcast(self, weights: Tensors) -> Tensors:
        """Return what the server sends in round one: the weights, and any tensors of the algorithm's own."""
        return weights

    @abstractmethod
    def planned_images(self, workload: Workload) -> int:
        """Return how many real images a client should train on, counting repeats. The server calls this."""

    @abstractmethod
    def train(
        self, estimator: GradientEstimator, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> Tensors:
        """Train on one set of images, from the global weights, and return the update.

        Args:
            estimator: Gives batches and their gradients, at the weights `estimator.trainer.flat.parameters`.
            broadcast: What the server sent. It must not be changed.
            plan: This client's configuration for the round.
            state: What this client kept from its last round, and nothing before its first.
        """

    def finish(
        self, update: Tensors, plan: RoundPlan, state: Tensors, size: ClientSize
    ) -> tuple[Tensors, Tensors]:
        """Return the update to send and the client state to persist, after a round's local training."""
        return update, state
