"""The images and patients that a site has trained on under differential privacy.

Metrics on held-out images are released without noise, so a protected unit must never be held out later.
"""

from pathlib import Path

import torch
from filelock import FileLock

from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.storage import exists
from fedtemper.tensors import read_tensors, write_tensors


def load_protected_units(identity_file: Path) -> TrainingFingerprints | None:
    """Return the record beside the site's `identity_file`, or None if it has none."""
    if not exists(path := _get_path(identity_file)):
        return None
    return TrainingFingerprints(**{name: tensor.numpy() for name, tensor in read_tensors(path)[0].items()})  # type: ignore[arg-type]


def record_protected_units(identity_file: Path, trained: TrainingFingerprints) -> None:
    """Add `trained` to the record. It holds the signatures too, so only its owner can read it."""
    path = _get_path(identity_file)
    with FileLock(path.with_suffix(".lock")):
        history = trained.join(load_protected_units(identity_file))
        arrays = {name: getattr(history, name) for name in ("hashes", "patients", "signatures")}
        write_tensors(path, {name: torch.tensor(array) for name, array in arrays.items()}, is_secret=True)


def _get_path(identity_file: Path) -> Path:
    return identity_file.with_suffix(".trained.safetensors")
