"""Classification with exactly one class for each image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedtemper.metrics.scores import compute_score_tables
from fedtemper.metrics.state import MetricState
from fedtemper.tasks.base import Task


class Multiclass(Task):
    """Labels are class indices, and probabilities are the softmax of the logits."""

    def __repr__(self) -> str:
        return "Multiclass()"

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of each image."""
        return F.cross_entropy(logits, labels, reduction="none")

    def compute_margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the largest incorrect logit minus the true one (Carlini and Wagner, 2017)."""
        true_index = labels[:, None]
        return logits.scatter(1, true_index, -torch.inf).amax(1) - logits.gather(1, true_index)[:, 0]

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predict_labels(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def get_strata(self, labels: Tensor) -> np.ndarray:
        return labels.numpy()

    def create_metrics(
        self, logits: Tensor, labels: Tensor, predictions: Tensor, *, is_final: bool
    ) -> MetricState:
        return compute_score_tables(logits, labels, predictions, is_final=is_final)


MULTICLASS = Multiclass()
