"""Adam (Kingma and Ba, 2015) on the server, as in FedAdam (Reddi et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.tensors import Tensors


@dataclass(frozen=True)
class Adam:
    """Adam with smaller betas than usual, since a run has only a few hundred steps."""

    beta: float = 0.8
    square_beta: float = 0.95

    def init(self, weights: Tensor) -> Tensors:
        return {"mean": torch.zeros_like(weights), "square": torch.zeros_like(weights)}

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        mean = opt_state["mean"].lerp(gradient, 1 - self.beta)
        square = opt_state["square"].lerp(gradient.square(), 1 - self.square_beta)
        deviation = (square / (1 - self.square_beta**round_number)).sqrt_().add_(1e-8)
        return mean / (1 - self.beta**round_number) / deviation, {"mean": mean, "square": square}

    def compute_step_and_momentum(
        self, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Return Adam's step, the Nesterov momentum and the new state."""
        step, new_state = self.update(gradient, gradient, opt_state, round_number)
        return step, gradient.lerp(new_state["mean"], self.beta), new_state


@dataclass(frozen=True)
class FinetuningAdam:
    """Adam on a gradient of at most unit norm, with a factor on each parameter's rate.

    The first adversarial gradients of a pretrained network are far larger than later ones. Unclipped, they
    would dominate the second moment for much of a short run.
    """

    rate_factors: Tensor

    def init(self, weights: Tensor) -> Tensors:
        return Adam().init(weights)

    def update(
        self, weights: Tensor, gradient: Tensor, opt_state: Tensors, round_number: int
    ) -> tuple[Tensor, Tensors]:
        clipped = gradient / gradient.norm().clamp(min=1)
        step, new_state = Adam().update(weights, clipped, opt_state, round_number)
        return step * self.rate_factors, new_state
