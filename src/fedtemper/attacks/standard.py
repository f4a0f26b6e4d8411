"""The evaluation attacks of the GEAR paper."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model, ascend
from fedtemper.attacks.threat import BALLS, ThreatModel
from fedtemper.tasks import MULTICLASS, Task


@dataclass(frozen=True)
class GradientAttack:
    steps: int
    step_size: float  # as a multiple of epsilon
    random_start: bool
    objective: Literal["loss", "margin"] = "loss"

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        threat: ThreatModel,
        generator: torch.Generator,
        robust_mask: Tensor | None = None,
        reference_model: Model | None = None,
        task: Task = MULTICLASS,
    ) -> Tensor:
        epsilon, ball = threat.epsilon, BALLS[threat.norm]
        return ascend(
            model,
            task.compute_margin if self.objective == "margin" else task.compute_loss,
            images,
            labels,
            epsilon=epsilon,
            step_size=self.step_size * epsilon,
            steps=self.steps,
            norm=threat.norm,
            offset=epsilon * ball.sample_noise(images, generator) if self.random_start else None,
            unbroken=robust_mask,
            judge=reference_model,
            task=task,
        )

    def compute_robust_mask(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        threat: ThreatModel,
        generator: torch.Generator,
        approximate: Model | None = None,
        task: Task = MULTICLASS,
    ) -> Tensor:
        """Return a mask of the `images` that `model` classifies correctly at every iterate.

        If `approximate` is given, it provides the gradients, and `model` confirms each misclassification.
        """
        robust_mask, reference_model = (
            torch.ones_like(labels, dtype=torch.bool),
            model if approximate else None,
        )
        last = self(
            approximate or model, images, labels, threat, generator, robust_mask, reference_model, task
        )
        if len(last):
            robust_mask[robust_mask.clone()] = task.is_correct(model(last), labels[robust_mask])
        return robust_mask


STANDARD_ATTACKS = {
    "fgsm": GradientAttack(1, 1, random_start=False),
    "bim": GradientAttack(20, 0.25, random_start=False),
    "pgd": GradientAttack(20, 0.25, random_start=True),
    "cw": GradientAttack(20, 0.25, random_start=True, objective="margin"),
}
QUICK_PGD = GradientAttack(7, 0.3, random_start=True)
