"""The GEAR paper's baselines."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.attacks.objectives import compute_kl_divergence
from fedtemper.methods.base import Batch, Method, PredictionAttackMethod


class Plain(Method):
    """Cross-entropy on clean images."""

    has_adversary = False


class Pgd(Method):
    """Cross-entropy on PGD examples (Madry et al., 2018)."""


class NaiveFat(Method):
    """PGD on a fraction of each batch. The round planner handles a fraction of the clients."""

    def attack(self, model: Model, batch: Batch) -> Tensor:
        fraction = self.config.adversarial_share if self.config.share_of == "batch" else 1
        count = max(1, round(fraction * len(batch.images)))
        attacked_batch = replace(
            batch, images=batch.images[:count], labels=batch.labels[:count], noise=batch.noise[:count]
        )
        return torch.cat([super().attack(model, attacked_batch), batch.images[count:]])


class Trades(PredictionAttackMethod):
    """Clean cross-entropy, plus the KL between clean and attacked predictions (Zhang et al., 2019)."""

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        weight = 6 if self.config.kl_weight is None else self.config.kl_weight
        clean, attacked = (self.logit_scale * model(images) for images in (batch.images, adversarial))
        return self.task.compute_loss(clean, batch.labels) + weight * compute_kl_divergence(attacked, clean)


class Mart(Method):
    """Boosted cross-entropy, plus a KL that counts most for doubtful images (Wang et al., 2020)."""

    def loss(self, model: Model, batch: Batch, adversarial: Tensor) -> Tensor:
        weight = 5 if self.config.kl_weight is None else self.config.kl_weight
        clean, attacked = (self.logit_scale * model(images) for images in (batch.images, adversarial))
        true = batch.labels[:, None]
        runner_up = attacked.scatter(1, true, -torch.inf).argmax(1, keepdim=True)
        # -log(1 - p_rival), as a difference of log-sums, which cannot reach log 0.
        boost = attacked.logsumexp(1) - attacked.scatter(1, runner_up, -torch.inf).logsumexp(1)
        misclassification_weight = 1 - clean.softmax(1).gather(1, true)[:, 0]
        return (
            self.task.compute_loss(attacked, batch.labels)
            + boost
            + weight * misclassification_weight * compute_kl_divergence(attacked, clean)
        )
