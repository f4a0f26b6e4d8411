"""What keeps a client's class counts out of a secure sum.

With a last layer that starts at zero, a gradient is an exact function of a few integers, and a precise sum of
such gradients can be solved for each client's. So the loss uses the class counts of all clients together,
sizes are public estimates, and every value is dithered.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan

_MAX_RELATIVE_DITHER = 0.03  # well below the sampling noise of a gradient


@dataclass(frozen=True)
class Concealment:
    """One client's means of concealment under secure aggregation.

    Attributes:
        public_size: The size by which the client is weighted, which does not depend on its labels or pixels.
        pooled_class_counts: Of all clients' training images.
        secret: Seeds the dither.
    """

    public_size: ClientSize
    pooled_class_counts: Tensor
    secret: int

    def apply(self, reply: ClientUpdate, plan: RoundPlan) -> ClientUpdate:
        """Return `reply` with its parameters and loss dithered, and with the planned image count."""
        parameters, metrics = reply.update["parameters"], reply.metrics
        draws = np.random.default_rng([self.secret, plan.round]).random(1 + len(parameters), np.float32)
        factors = torch.from_numpy(draws).mul_(2 * _MAX_RELATIVE_DITHER).add_(1 - _MAX_RELATIVE_DITHER)
        image_count = round(plan.images / self.public_size.real_fraction)
        loss = float(factors[0]) * metrics.loss / metrics.images * image_count
        return ClientUpdate(
            reply.update | {"parameters": parameters * factors[1:].to(parameters.device)},
            replace(metrics, images=image_count, loss=loss),
        )


def derive_secret(image_hashes: np.ndarray) -> int:
    """Return a reproducible secret that only the holder of these images can compute."""
    return int.from_bytes(hashlib.sha256(b"dither" + np.sort(image_hashes).tobytes()).digest())
