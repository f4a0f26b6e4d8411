"""`torch.compile` for a trainer's attack and loss, at one fixed batch size."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtemper.errors import UsageError

# One process may train many models and methods, and each needs its own graph of the same code object.
_RECOMPILE_LIMIT = 256


def choose_compiled_size(batch_size: int, max_pass_size: int) -> int:
    """Return `batch_size`, halved until it is at most `max_pass_size`."""
    while batch_size > max_pass_size:
        batch_size = -(-batch_size // 2)
    return batch_size


def compile_function[**P](function: Callable[P, Tensor], device: torch.device) -> Callable[P, Tensor]:
    """Return `function` compiled for static shapes, and replayed as a CUDA graph if `device` is a GPU.

    On a GPU, a result is valid only until the next call of `torch.compiler.cudagraph_mark_step_begin`.
    The returned function raises `UsageError` if compilation fails.
    """
    from torch._dynamo.exc import TorchDynamoException  # slow to import

    mode = "reduce-overhead" if device.type == "cuda" else "default"
    compiled = torch.compile(function, dynamic=False, mode=mode)
    patched = torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT)(compiled)

    def call_compiled(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        try:
            return patched(*args, **kwargs)
        except TorchDynamoException as error:
            cause = str(error).strip().splitlines()[0]
            raise UsageError(f"torch.compile failed ({cause}). Train with --no-compile.") from error

    return call_compiled
