"""Other readings of GEAR, to see whether one of them explains its miss of the paper's robust accuracy."""

from dataclasses import replace

from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.methods.base import Batch
from fedtemper.methods.margin import Gear


class ScaledAttack(Gear):
    """The training attack sees the logits at the scale that the loss does."""

    def attack(self, model: Model, batch: Batch) -> Tensor:
        return super().attack(lambda images: self.logit_scale * model(images), batch)


class FlooredCounts(Gear):
    """An absent class counts as one image, as in CalFAT's code. That shrinks the other classes' margins."""

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        return super().loss(model, replace(batch, class_counts=batch.class_counts.clamp(min=1)), adversarial)
