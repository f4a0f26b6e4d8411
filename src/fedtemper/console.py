"""Progress on stderr: a live bar in a terminal, plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from fedtemper.progress import Advance, Progress
from fedtemper.terminal_text import escape_controls

SECONDS_BETWEEN_LINES = 5
_RECENT_REPORTS = 20


class ConsoleProgress(Progress):
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)

    def print_note(self, text: str) -> None:
        self.console.print(escape_controls(text), soft_wrap=True)

    @contextmanager
    def track_task(
        self, name: str, total: int, done: int = 0, efforts: Sequence[int] = ()
    ) -> Iterator[Advance]:
        eta_estimator = EtaEstimator(total, done, efforts)
        if not self.console.is_terminal:
            yield _LineReporter(self, name, eta_estimator)
            return
        with bars.Progress(
            bars.TextColumn(name, markup=False),
            bars.BarColumn(bar_width=12),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            console=self.console,
            transient=True,
            refresh_per_second=2,
        ) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda steps=1, status="": bar.update(
                task, advance=steps, description=f"{eta_estimator.advance(steps)} left  {status}"
            )


class EtaEstimator:
    """Estimates the remaining time from recent steps. Unlike Rich's estimate, it allows unequal steps."""

    def __init__(self, total: int, done: int, efforts: Sequence[int]) -> None:
        self.total, self.done, self._efforts = total, done, efforts
        self._reports = deque([(time.monotonic(), done)], maxlen=_RECENT_REPORTS)

    def _sum_effort(self, start: int, end: int) -> int:
        return sum(self._efforts[start:end]) if self._efforts else max(0, end - start)

    def advance(self, steps: int) -> timedelta:
        """Record `steps` more finished steps, and return the estimated remaining time."""
        self.done += steps
        now, (then, done_then) = time.monotonic(), self._reports[0]
        self._reports.append((now, self.done))
        seconds_per_effort = (now - then) / max(1, self._sum_effort(done_then, self.done))
        return timedelta(seconds=round(seconds_per_effort * self._sum_effort(self.done, self.total)))


class _LineReporter:
    def __init__(self, progress: Progress, name: str, eta_estimator: EtaEstimator) -> None:
        self.progress, self.name, self.eta_estimator = progress, name, eta_estimator
        self.last_line = time.monotonic()

    def __call__(self, steps: int = 1, status: str = "") -> None:
        left, now = self.eta_estimator.advance(steps), time.monotonic()
        done, total = self.eta_estimator.done, self.eta_estimator.total
        if now - self.last_line >= SECONDS_BETWEEN_LINES or (done >= total and status):
            self.last_line = now
            self.progress.print_note(f"{self.name} {done}/{total}  {left} left  {status}".rstrip())
