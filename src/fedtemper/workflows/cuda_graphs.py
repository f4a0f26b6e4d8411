"""Whether a run's local steps are replayed as CUDA graphs, and by how many clients at once."""

import os

import torch

from fedtemper.config.recipes import METHODS, MODELS
from fedtemper.federation.algorithms import load_algorithm_class
from fedtemper.models.profile import ModelProfile

_MAX_ACTIVATIONS = 64_000_000  # in a batch; a larger one keeps a GPU busy without a graph
_BYTES_PER_ACTIVATION = 32  # with gradients, in float32, in a graph's memory and outside it, twice over
_MAX_STREAMS = 10


def can_use_cuda_graphs(
    device: str, model: str, method: str, aggregator: str, batch_size: int, profile: ModelProfile
) -> bool:
    """Return whether local steps run as CUDA graphs. A graph skips Python code, so custom code never does."""
    is_enabled = device != "cpu" and os.environ.get("FEDTEMPER_CUDA_GRAPHS") == "1"
    is_built_in = model in MODELS and method in METHODS
    is_small = batch_size * profile.activations <= _MAX_ACTIVATIONS
    return is_enabled and is_built_in and is_small and load_algorithm_class(aggregator).trains_locally


def count_max_streams(device: str, batch_size: int, profile: ModelProfile) -> int:
    """Return how many clients can run their graphs concurrently in half of the free GPU memory."""
    bytes_per_stream = _BYTES_PER_ACTIVATION * (batch_size * profile.activations + profile.parameters)
    return max(1, min(_MAX_STREAMS, torch.cuda.mem_get_info(device)[0] // 2 // bytes_per_stream))
