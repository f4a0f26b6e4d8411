"""Detects whether a network has been trained."""

from torch import nn

from fedtemper.models.batch_norm import has_trained_statistics


def is_pretrained(network: nn.Module) -> bool:
    """Return whether `network` appears trained, from its BatchNorm statistics or the
    kurtosis of its weights.
    """
    if has_trained_statistics(network):
        return True
    matrices = [p.detach().flatten() for p in network.parameters() if p.dim() > 1 and p.numel() >= 4096]
    kurtoses = [float((m - m.mean()).pow(4).mean() / m.var() ** 2) for m in matrices if m.var() > 0]
    return sum(kurtosis > 3.5 for kurtosis in kurtoses) > len(kurtoses) / 3
