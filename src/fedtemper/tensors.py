"""Named tensors: the form of all weights, state and updates, in memory and on disk."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock

from fedtemper.storage import build_checksum_header, get_cache_directory, read_arrays, write_atomically

Tensors = dict[str, torch.Tensor]


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: Any = None, *, is_secret: bool = False
) -> None:
    """Write `tensors` atomically, with a checksum. With `is_secret`, only the owner can read the file."""
    packed = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    content = {name: tensor.numpy() for name, tensor in packed.items()}
    with write_atomically(path) as partial:
        partial.touch(mode=0o600 if is_secret else 0o666)
        partial.write_bytes(safetensors.torch.save(packed, build_checksum_header(content, metadata)))


def read_tensors(path: Path) -> tuple[Tensors, Any]:
    """Return the tensors and metadata in `path`. Raise OSError if it fails its checksum."""
    arrays, metadata = read_arrays(path)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, metadata


def compute_tensors_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the SHA-256 of the names, types, shapes and values of `tensors`."""
    content = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        content.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        content.update(tensor.detach().cpu().contiguous().reshape(-1).numpy().data)
    return content.hexdigest()


def get_cache_path(purpose: str, key: str) -> Path:
    return get_cache_directory(purpose) / f"{key}.safetensors"


def load_or_compute(purpose: str, key: str, compute: Callable[[], Tensors]) -> Tensors:
    """Return the cached tensors for `key`.

    If they are missing or corrupt, call `compute` and cache its result.
    """
    path = get_cache_path(purpose, key)
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError):
            return read_tensors(path)[0]
        tensors = compute()
        write_tensors(path, tensors)
        return tensors


def add_key_prefix(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Return the `tensors` whose names start with `prefix/`, with that prefix removed."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether the squared L2 norm of `tensor` is finite."""
    return math.isfinite(tensor.square().sum())


def add_weighted(total: Tensors, summand: Tensors, weight: float) -> None:
    """Add `weight` times each tensor of `summand` to the one of the same name in `total`, in place."""
    for name, value in summand.items():
        if name in total:
            total[name].add_(value, alpha=weight)
        else:
            total[name] = value * weight


def normalize_covariance(covariance: torch.Tensor, damping: float = 0) -> torch.Tensor:
    """Return `covariance` scaled to a mean variance of 1, with `damping` added to its diagonal."""
    scaled = covariance / covariance.diagonal().mean().clamp(min=1e-30)
    scaled.diagonal().add_(damping)
    return scaled
