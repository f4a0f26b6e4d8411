"""Training for randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.attacks.objectives import compute_kl_divergence
from fedtemper.methods.base import Batch, Method

_KL_WEIGHT = 6


class Smoothing(Method):
    """Cross-entropy on images with Gaussian noise of deviation `sigma`, for `certify` to vote under.

    A radius grows with the agreement of the votes, so two noisy copies of each image are also drawn towards
    their mean prediction (after Jeong and Shin, 2020). Opposite noises show the most disagreement.
    """

    has_adversary = False

    def draw_noise(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return torch.empty_like(images).normal_(generator=generator)

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        weight = _KL_WEIGHT if self.config.kl_weight is None else self.config.kl_weight
        noise = self.config.sigma * batch.noise
        if not weight:
            return super().loss(model, batch, batch.images + noise)
        copies = [self.logit_scale * model(batch.images + sign * noise) for sign in (1, -1)]
        mean = torch.logaddexp(*(logits.log_softmax(1) for logits in copies))
        losses = [
            self.task.compute_loss(logits, batch.labels) + weight * compute_kl_divergence(logits, mean)
            for logits in copies
        ]
        return torch.stack(losses).mean(0)
