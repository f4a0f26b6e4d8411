"""A pool of threads that each own an expensive resource, such as a network. Torch releases the GIL.

Threads share the data, start at once, die with the process, and work from a notebook.
"""

import heapq
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from fedtemper.hardware import tune_malloc, use_torch_threads

# One operation on n threads runs about n ** 0.8 times as fast, on these networks' small tensors.
_THREAD_SCALING = 0.8
_OVERSUBSCRIPTION_COST = 1.05


class CancelledError(Exception):
    """Raised inside a job to stop it when its pool is closed."""


def choose_workers(costs: Sequence[float], cores: int) -> int:
    """Return the worker count that finishes jobs of these `costs` soonest on `cores` cores.

    It may exceed the cores: two cores finish three equal jobs sooner by taking turns on all three.
    """

    def estimate_duration(workers: int) -> float:
        loads = [0.0] * workers
        for cost in sorted(costs, reverse=True):
            heapq.heapreplace(loads, loads[0] + cost)
        if workers <= cores:
            return max(loads) / (cores // workers) ** _THREAD_SCALING
        return (max(loads) + sum(sorted(loads)[:-cores]) / cores) * _OVERSUBSCRIPTION_COST

    return min(range(1, min(2 * cores - 1, len(costs)) + 1), key=estimate_duration)


class WorkerPool[Tool]:
    def __init__(self, resources: Sequence[Tool], thread_count: int, cancel: Callable[[Tool], None]) -> None:
        tune_malloc()
        self._resources, self._threads, self._cancel = resources, thread_count, cancel
        self._idle: queue.SimpleQueue[Tool] = queue.SimpleQueue()
        for resource in resources:
            self._idle.put(resource)
        self._pool = ThreadPoolExecutor(len(resources), initializer=self._limit_threads)

    def _limit_threads(self) -> None:
        torch.get_num_threads()  # the first call in a thread resets its count, so it must come before
        torch.set_num_threads(self._threads)

    def map[Job, Result](
        self, function: Callable[[Tool, Job], Result], jobs: Sequence[Job], cost: Callable[[Job], float]
    ) -> Iterator[Result]:
        """Yield `function(resource, job)` in the order of `jobs`.

        The number of pending results is bounded.
        """
        if len(self._resources) == 1:
            with use_torch_threads(self._threads):
                yield from (function(self._resources[0], job) for job in jobs)
            return

        def run_job(job: Job) -> Result:
            resource = self._idle.get()
            try:
                return function(resource, job)
            finally:
                self._idle.put(resource)

        window = 4 * len(self._resources)
        pending: deque[Future[Result]] = deque()
        # Restores the count that threads started later inherit, which the initializer overwrites.
        with use_torch_threads(1):
            for start in range(0, len(jobs), window):
                longest_first = sorted(
                    range(start, min(len(jobs), start + window)), key=lambda n: -cost(jobs[n])
                )
                futures = {n: self._pool.submit(run_job, jobs[n]) for n in longest_first}
                pending.extend(futures.pop(n) for n in sorted(futures))
                while len(pending) > window:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def close(self) -> None:
        for resource in self._resources:
            self._cancel(resource)
        self._pool.shutdown(cancel_futures=True)
