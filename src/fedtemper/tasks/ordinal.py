"""Classification into ordered grades."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.tasks.multiclass import Multiclass


@dataclass(frozen=True)
class Ordinal(Multiclass):
    """Grades keep one logit each, so calibration, attacks and export treat them as classes.

    Attributes:
        grades: The grade of each label, from 0 for the lowest.
    """

    grades: tuple[int, ...]

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy plus the binary cross-entropy at each threshold between two grades.

        The second term grows with the distance from the true grade. Both are proper scoring rules.
        """
        grades = labels.new_tensor(self.grades)
        is_above = grades[None] >= torch.arange(1, len(grades), device=labels.device)[:, None]
        is_wrong_side = is_above[None] != is_above.T[labels][:, :, None]  # by image, threshold and class
        correct_side = logits.log_softmax(1)[:, None].masked_fill(is_wrong_side, -torch.inf).logsumexp(2)
        return (super().compute_loss(logits, labels) - correct_side.sum(1)) / 2
