"""Head statistics as 32-bit words for a secure sum, on a scale that follows from public sizes alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedtemper.config.resolved import PrivacyConfig
from fedtemper.privacy.summand import Summand

_HEADROOM = 4  # since the sizes are estimates
_MAX_NOISE_DEVIATIONS = 8


@dataclass(frozen=True)
class HeadEncoding:
    unit: float  # the value of one integer step

    @classmethod
    def from_sizes(cls, image_count: int, client_count: int, privacy: PrivacyConfig | None) -> Self:
        """Return the finest encoding that holds a sum over `image_count` images, with any noise."""
        noise = _MAX_NOISE_DEVIATIONS * privacy.noise_multiplier * client_count**0.5 if privacy else 0
        return cls((_HEADROOM * image_count + noise) / 2**31)

    def encode(self, values: Tensor) -> Summand:
        return Summand.from_numbers([], (values / self.unit).round().long().int().numpy().view(np.uint32))

    def decode(self, total: Summand) -> Tensor:
        return torch.from_numpy(total.words.view(np.int32)).double() * self.unit
