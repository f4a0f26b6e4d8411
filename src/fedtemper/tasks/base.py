"""The interface between a kind of label and the code that trains, attacks and evaluates."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from fedtemper.metrics.state import MetricState


class Task(ABC):
    """Interprets logits and labels. Both have a row for each image, and a task has no state."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of each image."""

    @abstractmethod
    def compute_margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each image's distance past the decision boundary, which is positive if it
        is misclassified.
        """

    @abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return the probability for each of `logits`."""

    @abstractmethod
    def predict_labels(self, logits: Tensor) -> Tensor:
        """Return the predicted label of each image."""

    @abstractmethod
    def get_strata(self, labels: Tensor) -> np.ndarray:
        """Return an integer for each image, by which samples are stratified."""

    @abstractmethod
    def create_metrics(
        self, logits: Tensor, labels: Tensor, predictions: Tensor, *, is_final: bool
    ) -> MetricState:
        """Return the additive statistics for the report if `is_final`, and otherwise those
        for calibration.
        """

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a mask of the images whose predicted label is correct. A row with NaN is incorrect."""
        return (self.predict_labels(logits) == labels) & ~logits.isnan().any(1)
