"""Plain averaging, and server momentum (FedAvgM: Hsu, Qi and Brown, 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.tensors import Tensors


class Sgd:
    """At rate 1, the new weights are the mean of the clients' local ones."""

    def init(self, weights: Tensor) -> Tensors:
        return {}

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        return gradient, opt_state


@dataclass(frozen=True)
class Momentum:
    """Steps by a running mean of the updates or, with `accumulates`, by their decaying sum."""

    accumulates: bool
    beta: float = 0.7

    def init(self, weights: Tensor) -> Tensors:
        return {"mean": torch.zeros_like(weights)}

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        mean = opt_state["mean"].lerp(gradient, 1 - self.beta)
        return mean / (1 - self.beta) if self.accumulates else mean, {"mean": mean}
