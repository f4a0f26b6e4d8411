"""A penalty that keeps a fine-tuned backbone's adversarial features near the pretrained clean ones."""

import torch
from torch import Tensor, nn

from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.parameter_partition import copy_network


class FeatureDistillation:
    """The mean squared distance between features, on the scale of the head's input (Schlarmann et al., 2024).

    Args:
        student: The network that is trained. It must still have its pretrained weights.
        weight: The factor on the penalty.
    """

    def __init__(self, student: nn.Module, weight: float) -> None:
        assert isinstance(student, BackboneClassifier)
        self._student, self._weight = student, weight
        self._teacher = copy_network(student).requires_grad_(False).eval()

    def compute_logits_and_penalty(self, clean: Tensor, adversarial: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student's logits of `adversarial`, and each image's penalty."""
        student, depths = self._student, [self._student.depth]
        with torch.no_grad():
            (target,) = self._teacher.extract_features(clean, depths)
        (features,) = student.extract_features(adversarial, depths)
        penalty = self._weight * ((features - target) * student.scale).square().mean(1)
        return student.classify_features(features).float(), penalty
