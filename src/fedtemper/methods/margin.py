"""Methods that adjust the logits for a client's class counts."""

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.methods.base import Batch, Method, PredictionAttackMethod


def compute_margins(class_counts: Tensor, delta: float) -> Tensor:
    """Return the class margins of GEAR's Eq. 11. The minimum count ignores absent classes."""
    rarest = class_counts.masked_fill(class_counts == 0, torch.inf).min()
    return delta * (rarest / class_counts.clamp(min=rarest)) ** 0.25


class Temper(Method):
    """GEAR's margin loss on examples that attack the label."""

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        true = batch.labels[:, None]
        margin = compute_margins(batch.class_counts, self.config.margin)[true]
        return self.task.compute_loss(
            self.logit_scale * model(adversarial).scatter_add(1, true, -margin), batch.labels
        )


class Gear(PredictionAttackMethod, Temper):
    """The margin loss on examples that attack the model's own prediction (Chen, Zhang and Lyu, 2022)."""

    default_logit_scale = 10.0


class CalFat(PredictionAttackMethod):
    """Attack and loss on logits that are calibrated by the client's class counts (Chen et al., 2022)."""

    default_logit_scale = 10.0

    def _add_log_prior(self, model: Model, batch: Batch) -> Model:
        prior = batch.class_counts.clamp(min=1).log() / self.logit_scale
        return lambda images: model(images) + prior

    def attack(self, model: Model, batch: Batch) -> Tensor:
        return super().attack(self._add_log_prior(model, batch), batch)

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        return super().loss(self._add_log_prior(model, batch), batch, adversarial)
