"""Randomness for differential privacy. It cannot be mistaken for a seeded torch generator."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_TWISTER_STATE = slice(24, 24 + 624 * 8)  # within the state of torch's CPU generator


@dataclass(frozen=True)
class Randomness:
    draw_bytes: Callable[[int], bytes]

    @classmethod
    def from_system_entropy(cls) -> Self:
        """Return a source that uses the operating system's cryptographic generator."""
        return cls(secrets.token_bytes)

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """Return a reproducible source, which gives no privacy."""
        return cls(np.random.default_rng(seed).bytes)

    def sample_uniform(self, count: int) -> Tensor:
        """Return `count` float64 samples from the open interval (0, 1)."""
        return torch.from_numpy(((np.frombuffer(self.draw_bytes(8 * count), np.uint64) >> 12) + 0.5) / 2**52)

    def sample_normal(self, count: int) -> Tensor:
        return torch.special.ndtri(self.sample_uniform(count))

    def reseed(self, generator: torch.Generator) -> None:
        """Reseed `generator` secretly, since known augmentation draws would couple the images of a batch.

        On a CPU the whole state is replaced, since torch keeps only 32 bits of a seed there.
        """
        generator.manual_seed(int.from_bytes(self.draw_bytes(8)))
        if generator.device.type == "cpu":
            state = generator.get_state()
            state[_TWISTER_STATE] = torch.tensor(list(self.draw_bytes(624 * 8)), dtype=torch.uint8)
            generator.set_state(state)
