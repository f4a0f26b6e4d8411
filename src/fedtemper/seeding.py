"""Random seeds, derived from the run's seed and a key that names their purpose."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that is a hash of `key`."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def create_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a torch generator on `device`, seeded from `key`."""
    return torch.Generator(device).manual_seed(derive_seed(*key))


def seed_dropout(seed: int, client: int, round_number: int) -> AbstractContextManager[None]:
    """Seed the global RNG for one client's round, so that all engines give the same weights."""
    return seed_global_rng(seed, "dropout", client, round_number)


@contextmanager
def seed_global_rng(*key: int | str) -> Iterator[None]:
    """Seed torch's global generators for code that cannot take one, and restore the caller's after."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        torch.manual_seed(derive_seed(*key))
        yield
