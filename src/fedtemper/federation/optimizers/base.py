"""What a server optimizer provides, and its rate in each round."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fedtemper.tensors import Tensors


class Optimizer(Protocol):
    def init(self, weights: Tensor) -> Tensors:
        """Return the state before round one."""

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        """Return the step to subtract at rate 1, and the new state. No argument is changed."""


@dataclass(frozen=True)
class ConstantRate:
    rate: float

    def __call__(self, round_number: int) -> float:
        return self.rate


@dataclass(frozen=True)
class WarmupAndDecay:
    """A linear warm-up over `warmup_rounds`, and a linear decay to `final_fraction` of `rate`."""

    rate: float
    rounds: int
    warmup_rounds: int = 5
    final_fraction: float = 0.03

    def __call__(self, round_number: int) -> float:
        progress = (round_number - 1) / self.rounds
        return (
            self.rate * min(1, round_number / self.warmup_rounds) * (1 - (1 - self.final_fraction) * progress)
        )
