"""Local SGD: FedAvg (McMahan et al., 2017) and FedProx (Li et al., 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtemper.federation.algorithms.base import ClientAlgorithm, Workload
from fedtemper.federation.estimator import MIN_IMAGE_COUNT, GradientEstimator
from fedtemper.federation.messages import RoundPlan
from fedtemper.tensors import Tensors

Correction = Callable[[Tensor, Tensor], object]  # changes a gradient in place, given it and the weights


class FedAvg(ClientAlgorithm):
    """Sends the change in its weights after local SGD, whose momentum starts anew each round.

    Uses `learning_rate`, `momentum`, `batch_size`, and `local_epochs` or `local_steps`.
    """

    def planned_images(self, workload: Workload) -> int:
        size, config = workload.size, self.config
        if config.local_steps:
            rows = config.local_steps * min(config.batch_size, size.total)
            return max(min(size.real, MIN_IMAGE_COUNT), round(rows * size.real_fraction))
        return config.local_epochs * max(1, round(workload.counted * size.real_fraction))

    def train(
        self, estimator: GradientEstimator, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> Tensors:
        return {"parameters": self.run_local_sgd(estimator, broadcast, self.sample_batches(estimator, plan))}

    def sample_batches(self, estimator: GradientEstimator, plan: RoundPlan) -> list[Tensor]:
        """Return the index batches of one client's local steps or epochs."""
        if self.config.local_steps:
            return estimator.sample_steps(self.config.local_steps, self.config.batch_size)
        return estimator.sample_epochs(plan.images, self.config.batch_size)

    def run_local_sgd(
        self,
        estimator: GradientEstimator,
        broadcast: Tensors,
        batches: list[Tensor],
        correct: Correction | None = None,
    ) -> Tensor:
        """Take one SGD step on each of `batches`, and return the global minus the local weights."""
        weights = estimator.trainer.flat.parameters
        velocity = torch.zeros_like(weights)

        def step(gradient: Tensor) -> None:
            if correct:
                correct(gradient, weights)
            torch.add(gradient, velocity, alpha=self.config.momentum, out=velocity)
            weights.sub_(velocity, alpha=self.config.learning_rate)

        estimator.run_steps(batches, step)
        return broadcast["parameters"] - weights


class FedProx(FedAvg):
    """FedAvg, with `mu` times the distance from the global weights added to each gradient."""

    def train(
        self, estimator: GradientEstimator, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> Tensors:
        def add_proximal_term(gradient: Tensor, weights: Tensor) -> None:
            gradient.add_(weights - broadcast["parameters"], alpha=self.config.mu)

        return {
            "parameters": self.run_local_sgd(
                estimator, broadcast, self.sample_batches(estimator, plan), add_proximal_term
            )
        }
