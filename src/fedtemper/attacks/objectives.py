"""Attack objectives. Each maps logits and targets to one value for each image."""

from torch import Tensor

from fedtemper.tasks import MULTICLASS

cross_entropy = MULTICLASS.compute_loss
logit_margin = MULTICLASS.compute_margin


def compute_kl_divergence(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """Return KL(softmax(`reference_logits`) || softmax(`logits`)) per sample, computed in log space."""
    reference = reference_logits.log_softmax(1)
    return (reference.exp() * (reference - logits.log_softmax(1))).sum(1)


def compute_targeted_margin(logits: Tensor, labels_and_targets: Tensor) -> Tensor:
    """Return the target's logit minus the true one.

    Each row of `labels_and_targets` is a (label, target) pair.
    """
    return logits.gather(1, labels_and_targets).diff()[:, 0]
