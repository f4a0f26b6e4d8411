"""What a coordinator is doing, kept in its directory for `coordinator status` and for the next `serve`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, Literal, TypedDict

from filelock import FileLock, Timeout

from fedtemper.deploy.credentials import CoordinatorDirectory
from fedtemper.errors import DivergedError, UsageError
from fedtemper.runs.directory import Run
from fedtemper.storage import exists, read_json, write_json

_SECONDS_BETWEEN_WRITES = 0.5
_RECENT_ROUNDS = 10


class Status(TypedDict):
    state: Literal["idle", "serving", "interrupted", "diverged", "finished"]
    run: str | None
    step: str | None  # what the sites are being asked, while serving
    round: int  # rounds finished
    rounds: int | None
    sites: list[dict[str, Any]]  # each one's `name`, and whether it is `in_run`, `connected` and `awaited`
    awaiting: list[str]
    seconds_left: float | None  # of training, at the recent pace


class StatusFile:
    def __init__(self, directory: CoordinatorDirectory) -> None:
        self.directory, self.path = directory, directory.path / "status.json"
        self._lock = FileLock(directory.path / ".lock", timeout=2)  # `status` holds it for an instant
        self._written_at = 0.0
        self._stored: dict[str, Any] = read_json(self.path) if exists(self.path) else {}

    def find_interrupted_run(self) -> Run | None:
        run = self._get_run()
        return run if run and not self._stored["ended"] else None

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(
                f"{self.directory.path} is being served already. Wait for that, or stop it."
            ) from None
        try:
            self._write(step=None, awaiting=[], connected=[])
            yield
        finally:
            self._lock.release()

    @contextmanager
    def track_training(self, run: Run) -> Iterator[None]:
        self._write(run=str(run.path.absolute()), ended=None)
        try:
            yield
        except DivergedError:
            self._write(ended="diverged")
            raise
        self._write(ended="finished")

    def observe(self, step: str, awaiting: list[str], connected: list[str]) -> None:
        now = {"step": step, "awaiting": awaiting, "connected": connected}
        has_changed = any(self._stored.get(name) != value for name, value in now.items())
        if has_changed and time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write(**now)

    def read(self) -> Status:
        """Return the coordinator's current status."""
        run, is_serving = self._get_run(), self._is_held()
        live = self._stored if is_serving else {}
        metrics, rounds = (run.metrics(), run.settings.rounds) if run else ([], None)
        round_seconds = median(line["seconds"] for line in metrics[-_RECENT_ROUNDS:]) if metrics else None
        members = run.info["clients"] if run else None
        resting: Any = (self._stored["ended"] or "interrupted") if run else "idle"
        return {
            "state": "serving" if is_serving else resting,
            "run": str(run.path) if run else None,
            "step": live.get("step"),
            "round": len(metrics),
            "rounds": rounds,
            "sites": [
                {
                    "name": name,
                    "in_run": members is None or name in members,
                    "connected": name in live.get("connected", ()),
                    "awaited": name in live.get("awaiting", ()),
                }
                for name in self.directory.load_site_keys()
            ],
            "awaiting": live.get("awaiting", []),
            "seconds_left": round_seconds * (rounds - len(metrics)) if round_seconds and rounds else None,
        }

    def _get_run(self) -> Run | None:
        run = Run(Path(self._stored["run"])) if self._stored.get("run") else None
        return run if run and run.is_started else None

    def _is_held(self) -> bool:
        try:
            with self._lock.acquire(blocking=False):
                return False
        except Timeout:
            return True

    def _write(self, **changes: Any) -> None:
        self._stored |= changes
        self._written_at = time.monotonic()
        write_json(self.path, self._stored)
