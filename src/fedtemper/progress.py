"""The interface through which long operations report progress."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol


class Advance(Protocol):
    def __call__(self, steps: int = 1, status: str = "") -> None: ...


class Progress:
    """Discards all reports. `ConsoleProgress` prints them."""

    def print_note(self, text: str) -> None:
        pass

    def on_round_saved(self, metrics: dict[str, Any]) -> None:
        pass

    @contextmanager
    def track_task(
        self, name: str, total: int, done: int = 0, efforts: Sequence[int] = ()
    ) -> Iterator[Advance]:
        """Yield a function that advances a task of `total` steps.

        `efforts` are the steps' relative durations.
        """
        yield lambda steps=1, status="": None


SILENT = Progress()
