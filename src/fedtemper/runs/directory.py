"""The run directory. Every file in it is replaced atomically, and none is a pickle."""

import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedtemper.config.backbone import BackboneConfig, is_timm_name
from fedtemper.config.image_format import DECODER, ImageFormat
from fedtemper.config.resolve import read_toml, resolve_settings, validate_settings
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError
from fedtemper.runs.migrations import FORMAT_VERSION, migrate_format, migrate_settings, with_implied_scale
from fedtemper.storage import create_corruption_error, exists, read_json

_BACKBONE_FILE_NAME = "backbone.safetensors"
# Every release has written these, the last of them near the end of the file.
_ALWAYS_STORED = {"data", "rounds", "method", "model", "recipe", "attacks", "samples"}


class Run:
    """A run directory, finished or not."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.toml"
        self.info_file = self.path / "run.json"
        self.images_file = self.path / "trained-on.safetensors"
        self.split_file = self.path / "split.safetensors"
        self.initial_file = self.path / "initial.safetensors"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.metrics_file = self.path / "metrics.jsonl"
        self.synthesis_file = self.path / "synthesis.safetensors"
        self.model_file = self.path / "model.safetensors"
        self.best_file = self.path / "best.safetensors"
        self.calibration_file = self.path / "calibration.json"
        self.validated_file = self.path / "calibrated-on.safetensors"
        self.predictions_file = self.path / "predictions.csv"
        self.outcomes_file = self.path / "outcomes.safetensors"
        self.illustrations_file = self.path / "views.safetensors"
        self.result_file = self.path / "result.json"
        self.certificate_file = self.path / "certified.json"
        self.report_file = self.path / "report.html"
        self.evaluations = self.path / "evaluations"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def format_command(self, name: str) -> str:
        return f"fedtemper {name} {shlex.quote(str(self.path))}"

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, finished: bool = False) -> Self:
        run = cls(path)
        if not run.is_started:
            raise UsageError(
                f"{run.path} is not a run directory. Give the --out directory of `fedtemper train`."
            )
        if run.info["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{run.path} was written by a newer fedtemper. Upgrade to open it.")
        if finished and not run.is_finished:
            raise UsageError(f"{run.path} is not finished. Finish it with: {run.format_command('resume')}")
        return run

    @property
    def is_started(self) -> bool:
        """Whether the setup is complete, so that the run can be resumed. config.toml is written last."""
        return exists(self.config_file) and exists(self.info_file)

    @property
    def is_finished(self) -> bool:
        return exists(self.result_file)

    @property
    def settings(self) -> Settings:
        stored = read_toml(self.config_file)
        if missing := sorted(_ALWAYS_STORED - stored.keys()):
            raise create_corruption_error(self.config_file, f"it has no {missing[0]}")
        return validate_settings(Settings, migrate_settings(stored, self.info))

    @property
    def format(self) -> ImageFormat:
        """How the model's images were read."""
        return migrate_format(self.info["format"])

    @property
    def expected_format(self) -> ImageFormat:
        """The format in which new images are read for the model, with the intensity scale that they must
        have.
        """
        return self.format if self.settings.window else with_implied_scale(self.format)

    @property
    def backbone_file(self) -> Path:
        """The file of pretrained weights. A fold shares that of its main run."""
        parent = self.path.resolve().parent
        main_file = parent.parent / _BACKBONE_FILE_NAME
        is_fold = (
            parent.name == "folds" and exists(parent.parent / self.config_file.name) and exists(main_file)
        )
        return main_file if is_fold else self.path / _BACKBONE_FILE_NAME

    @property
    def backbone(self) -> BackboneConfig | None:
        """The description of the run's timm model, if it stored one."""
        stored = self.info.get("backbone")
        try:
            return BackboneConfig(**stored) if stored else None
        except ValidationError as error:
            raise create_corruption_error(self.info_file, error.errors()[0]["msg"]) from None

    @property
    def info(self) -> dict[str, Any]:
        """The metadata in run.json."""
        return read_json(self.info_file)

    @property
    def result(self) -> dict[str, Any]:
        return read_json(self.result_file)

    def metrics(self, rounds: int | None = None) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl for the first `rounds` rounds.

        A truncated last line is ignored.
        """
        if not exists(self.metrics_file):
            return []
        try:
            with self.metrics_file.open(encoding="utf-8") as file:
                return [json.loads(line) for line in islice(file, rounds) if line.endswith("\n")]
        except ValueError as error:
            raise create_corruption_error(self.metrics_file, error) from None

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def validate_unused(self) -> None:
        """Raise `UsageError` if the directory holds anything but the files of an interrupted setup."""
        if self.is_started:
            raise UsageError(
                f"{self.path} already holds a run. Choose another --out, "
                f"or resume with: {self.format_command('resume')}"
            )
        if not exists(self.path):
            return
        names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else {self.path.name}
        setup_names = (
            {
                file.name
                for file in (
                    self.info_file,
                    self.images_file,
                    self.validated_file,
                    self.split_file,
                    self.backbone_file,
                    self.initial_file,
                )
            }
            if ".lock" in names
            else set()
        )
        if any(name != ".lock" and not name.endswith(".partial") for name in names - setup_names):
            raise UsageError(f"{self.path} exists and is not empty. Choose another --out.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory's lock, or raise `UsageError` if another process has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"Another process is working on {self.path}. Wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.release()


@contextmanager
def open_output_directory(requested: str | os.PathLike[str] | None, name: str) -> Iterator[Path]:
    """Yield the path `requested`, or else create a unique directory for `name` under runs/."""
    if requested:
        yield Path(requested)
        return
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for index in count():
        path = Path("runs") / (f"{stem}-{index}" if index else stem)
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
        if not path.parent.is_dir():
            raise UsageError(f"{path.parent} is not a directory. Choose an --out.")
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()  # only if the work never began


def require_named_code(run: Run, setting: str, provided: object) -> None:
    """Raise `UsageError` if the run's `setting` names custom code and the caller has not `provided` it."""
    stored = getattr(run.settings, setting)
    is_offline_timm_model = is_timm_name(stored) and (run.backbone or re.fullmatch(r"timm:[\w.]+", stored))
    if ":" in stored and not is_offline_timm_model and provided is None:
        raise UsageError(
            f"{run.path} was trained with the {setting} {stored!r}, and opening it would run that code. "
            f"If you trust it, name it: --{setting} {shlex.quote(stored)}, or {setting}= in Python."
        )


def resolve_with_init(provided: dict[str, Any]) -> Settings:
    """Resolve `provided`, with the model and image size of the `init` run as defaults."""
    if not provided.get("init"):
        return resolve_settings(provided)
    parent_run = Run.open(provided["init"], finished=True)
    overrides = {name: value for name, value in provided.items() if (name, value) != ("model", "auto")}
    require_named_code(parent_run, "model", overrides.get("model"))
    inherited = {
        "model": parent_run.settings.model,
        "batch_norm": "group" if parent_run.settings.batch_norm == "group" else None,
        **parent_run.format.to_size_settings(),
    }
    if finetune := parent_run.settings.finetune:
        inherited["finetune"] = "full" if finetune == "none" else finetune
    return resolve_settings(inherited | overrides)


def get_inherited_format(settings: Settings) -> ImageFormat | None:
    """Return the image format of the `init` run with the current decoder, or None without one."""
    if not settings.init:
        return None
    return Run(settings.init).expected_format.model_copy(update={"decoder": DECODER})
