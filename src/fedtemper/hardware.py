"""Detection and configuration of cores, device and precision."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fedtemper.errors import UsageError


def count_available_cores() -> int:
    """Return torch's thread count (physical cores or OMP_NUM_THREADS), limited by the CPU affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, torch.get_num_threads())


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if _has_usable_gpu() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"This machine has no device {name}. Use --device cpu or --device auto.")
    return device


def _has_usable_gpu() -> bool:
    """Return whether a kernel runs on the GPU. `is_available` is also true for unsupported GPUs."""
    if not torch.cuda.is_available():
        return False
    try:
        return bool(torch.ones(1, device="cuda").add(1).item())
    except RuntimeError:
        return False


def retry_on_out_of_memory(function: Callable[[Tensor], Tensor], index: Tensor) -> Tensor:
    """Return `function(index)`, halving `index` recursively on out-of-memory errors.

    The function must return one row for each index.
    """
    try:
        return function(index)
    except torch.OutOfMemoryError:
        if len(index) == 1:
            raise create_out_of_memory_error() from None
    # Outside the handler, whose traceback would keep the failed pass's tensors alive.
    return torch.cat([retry_on_out_of_memory(function, half) for half in index.tensor_split(2)])


def create_out_of_memory_error() -> UsageError:
    return UsageError(
        "The device has too little memory for this model. Free some, or use a smaller --image-size or "
        "--batch-size, or --device cpu."
    )


def choose_precision(device: torch.device) -> str:
    """Return "bfloat16" if `device` has native instructions for it, and otherwise "float32"."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.backends.mkldnn.is_available() and _has_cpu_bfloat16()
    return "bfloat16" if native else "float32"


def _has_cpu_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # private, so it may be missing


@cache
def tune_malloc() -> None:
    """Stop glibc from returning large blocks to the system, which causes page faults in every pass.

    The previous settings cannot be read, so the change is permanent. FEDTEMPER_TUNE_MALLOC=0 disables it.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("FEDTEMPER_TUNE_MALLOC") != "0":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes * 2**20)


@contextmanager
def use_torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `thread_count` threads, with BLAS limited to one thread to avoid oversubscription."""
    with _get_blas_controller().limit(limits=1), ThreadPoolExecutor(thread_count) as pool:
        yield pool


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def configure_kernels(*, deterministic: bool) -> Iterator[None]:
    """Temporarily disable TF32 and cuDNN autotuning, which varying batch sizes would keep triggering.

    Only the `fp32_precision` settings are touched, since torch raises once they are mixed with `allow_tf32`.
    """
    backends, cudnn = torch.backends, torch.backends.cudnn
    kernels = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    target = [(item, "fp32_precision", "ieee") for item in kernels]
    target += [(cudnn, "benchmark", False), (cudnn, "deterministic", deterministic)]  # type: ignore[list-item]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in target]
    try:
        for owner, name, value in target:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
