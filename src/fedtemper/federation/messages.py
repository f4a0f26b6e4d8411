"""The messages between the server and a client in one round."""

from dataclasses import dataclass, field

from pydantic import NonNegativeInt

from fedtemper.attacks.threat import ThreatModel
from fedtemper.tensors import Tensors

NO_THREAT = ThreatModel(0)


@dataclass(frozen=True)
class RoundPlan:
    """One client's configuration for one round."""

    round: int  # from 1; round 0 collects the discriminators' trunks
    client: int
    weight: float  # its fraction of this round's clients
    images: int = 0  # real images to train on, counting repeats
    population_weight: float = 0  # its fraction of all clients, sampled or not
    threat: ThreatModel = NO_THREAT
    attack_steps: int = 0
    step_size: float = 0
    probe_images: int = 0  # to try a stronger attack on
    group: int = 1  # the clients of this round


@dataclass(frozen=True)
class TrainMetrics:
    """Totals over a client's round, or over all clients'."""

    images: NonNegativeInt = 0
    loss: float = 0
    probed: NonNegativeInt = 0
    broken_by_training_attack: NonNegativeInt = 0
    broken_by_any_attack: NonNegativeInt = 0

    def __add__(self, other: "TrainMetrics") -> "TrainMetrics":
        return TrainMetrics(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class ClientUpdate:
    """A client's update and training metrics, or their aggregate over a round.

    In `update`, "parameters" points uphill: a gradient, or global minus local weights. Any other tensor is a
    change to add to the broadcast one of that name.
    """

    update: Tensors
    metrics: TrainMetrics = field(default_factory=TrainMetrics)


@dataclass(frozen=True)
class ClientSize:
    """A client's numbers of real and synthetic images, which are all that the server knows of its data."""

    real: int
    synthetic: int = 0

    @property
    def total(self) -> int:
        return self.real + self.synthetic

    @property
    def real_fraction(self) -> float:
        return self.real / self.total
