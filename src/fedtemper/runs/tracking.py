"""Each round's metrics, for the caller's own function and for TensorBoard or MLflow."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from fedtemper.errors import UsageError
from fedtemper.host import set_environment, silence_logger
from fedtemper.progress import Advance, Progress
from fedtemper.runs.directory import Run
from fedtemper.storage import exists

OnRound = Callable[[dict[str, Any]], bool | None]
Log = Callable[[int, dict[str, float]], object]


class _StopTraining(Exception):
    pass


class _Observer(Progress):
    def __init__(self, display: Progress, log: Log | None, on_round: OnRound | None) -> None:
        self.display, self.log, self.on_round = display, log, on_round

    def print_note(self, text: str) -> None:
        self.display.print_note(text)

    def track_task(  # type: ignore[override]
        self, name: str, total: int, done: int = 0, efforts: Sequence[int] = ()
    ) -> AbstractContextManager[Advance]:
        return self.display.track_task(name, total, done, efforts)

    def on_round_saved(self, metrics: dict[str, Any]) -> None:
        if self.log:
            numbers = {
                name: float(value) for name, value in metrics.items() if isinstance(value, int | float)
            }
            self.log(int(numbers.pop("round")), numbers)
        if self.on_round and self.on_round(dict(metrics)) is True:
            raise _StopTraining


def require_tracker(tracker: str | None) -> None:
    if tracker and find_spec(tracker) is None:
        raise UsageError(
            f'--tracker {tracker} needs an extra: pip install ".[{tracker}]" in the fedtemper directory.'
        )


@contextmanager
def observe_rounds(display: Progress, run: Run, on_round: OnRound | None = None) -> Iterator[Progress]:
    """Yield a progress object that also logs each round and calls `on_round`, which may end
    the block early.
    """
    require_tracker(tracker := run.settings.tracker)
    with ExitStack() as stack, suppress(_StopTraining):
        log = stack.enter_context(_TRACKERS[tracker](run)) if tracker else None
        yield _Observer(display, log, on_round)


@contextmanager
def _open_tensorboard(run: Run) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.path / "tensorboard")) as writer:
        yield lambda step, numbers: [writer.add_scalar(name, value, step) for name, value in numbers.items()]


@contextmanager
def _open_mlflow(run: Run) -> Iterator[Log]:
    """Yield a function that logs to MLFLOW_TRACKING_URI, or else to a database beside the run directory."""
    with (
        set_environment(MLFLOW_DISABLE_TELEMETRY="true"),
        silence_logger("mlflow"),
        silence_logger("alembic"),
    ):
        from mlflow import MlflowClient

        beside = f"sqlite:///{run.path.absolute().parent / 'mlflow.db'}"
        client, id_file = (
            MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or beside),
            run.path / "mlflow-id",
        )
        if not exists(id_file):
            known = client.get_experiment_by_name("fedtemper")
            experiment = known.experiment_id if known else client.create_experiment("fedtemper")
            id_file.write_text(client.create_run(experiment, run_name=run.path.name).info.run_id)
            for name, value in run.settings.model_dump(
                exclude_none=True, exclude={"data", "data_dir", "init"}
            ).items():
                client.log_param(id_file.read_text(), name, value)
        entry = id_file.read_text()
        try:
            yield lambda step, numbers: [
                client.log_metric(entry, *item, step=step) for item in numbers.items()
            ]
        finally:
            client.set_terminated(entry, "FINISHED" if run.is_finished else "KILLED")


_TRACKERS = {"tensorboard": _open_tensorboard, "mlflow": _open_mlflow}
