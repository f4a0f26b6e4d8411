"""One gradient a round: FedSGD (McMahan et al., 2017).

The size-weighted mean of the clients' gradients is the pooled gradient, so label skew cannot pull them apart.
"""

import torch

from fedtemper.federation.algorithms.base import ClientAlgorithm, Workload
from fedtemper.federation.estimator import MIN_IMAGE_COUNT, GradientEstimator
from fedtemper.federation.messages import ClientSize, RoundPlan
from fedtemper.tensors import Tensors

_GROWTH = 0.6


class Gradient(ClientAlgorithm):
    """Sends the mean gradient of the next slice of the client's shuffled images.

    Uses `round_images`, the average round's images over all clients, and `class_balance`.
    """

    trains_locally = False

    def planned_images(self, workload: Workload) -> int:
        # Early gradients agree with one another, so the images are better spent late.
        growth = 1 + _GROWTH * (2 * workload.round_number - 1 - workload.rounds) / workload.rounds
        target = round(self.config.round_images * growth * workload.weight * workload.size.real_fraction)
        return min(workload.size.real, max(MIN_IMAGE_COUNT, target))

    def train(
        self, estimator: GradientEstimator, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> Tensors:
        if self.config.class_balance:
            batch = estimator.sample_balanced(plan.images, self.config.class_balance)
        else:
            batch = estimator.sample_slice(_get_position(state), plan.images)
        return {"parameters": estimator.compute_gradient(batch)}

    def finish(
        self, update: Tensors, plan: RoundPlan, state: Tensors, size: ClientSize
    ) -> tuple[Tensors, Tensors]:
        return update, {"position": torch.tensor((_get_position(state) + plan.images) % size.real)}


def _get_position(state: Tensors) -> int:
    return int(state.get("position", 0))
