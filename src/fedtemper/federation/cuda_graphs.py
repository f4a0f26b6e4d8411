"""Runs local steps as a CUDA graph, since the kernels of a small network are bound by launch overhead."""

import threading
from collections.abc import Callable, Iterator
from itertools import batched, groupby

import torch
from torch import Tensor

from fedtemper.data.dataset import Images

Step = Callable[[Images, Tensor], None]  # on those rows of these images

_MIN_STEPS = 4  # recording costs as much as two
_MAX_STEPS = 256  # whose images are on the GPU at once
_recording = threading.Lock()  # torch records one graph at a time in a process


class CudaGraphRunner:
    """Runs one client's steps at a time on its own CUDA stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None  # keeps the memory that later ones reuse

    def run(self, step: Step, images: Images, batches: list[Tensor], generator: torch.Generator) -> None:
        """Run `step` on each of `batches`. It must not synchronize, and must draw only from `generator`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            try:
                for alike in _group_by_size(batches):
                    self._run_equal_batches(step, images.take(torch.cat(alike)), len(alike), generator)
            finally:
                self._stream.synchronize()

    def _run_equal_batches(self, step: Step, images: Images, steps: int, generator: torch.Generator) -> None:
        """Run `step` on `steps` equal slices of `images`, by capturing it once and replaying the graph."""
        rows = torch.arange(len(images), device=self._device)
        resident = Images(images.get_stored().to(self._device), rows, images.labels.to(self._device))
        index = rows[: len(images) // steps].clone()

        def step_and_advance() -> None:
            step(resident, index)
            index.add_(len(index))

        with _recording:
            step_and_advance()  # lets the libraries choose and load their kernels
            if steps < _MIN_STEPS:
                for _ in range(steps - 1):
                    step_and_advance()
                return
            graph = self._capture_graph(step_and_advance, generator)
        try:
            for _ in range(steps - 1):
                graph.replay()
        finally:
            self._stream.synchronize()
            with _recording:
                del graph

    def _capture_graph(self, work: Callable[[], None], generator: torch.Generator) -> torch.cuda.CUDAGraph:
        """Capture `work` as a graph. Unlike `torch.cuda.graph`, this does not wait for other streams."""
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.16":  # later ones find it themselves
            graph.register_generator_state(generator)
        pool = self._first_graph.pool() if self._first_graph else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph


def _group_by_size(batches: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    for _, alike in groupby(batches, len):
        yield from batched(alike, _MAX_STEPS)
