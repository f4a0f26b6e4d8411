"""result.json, whose presence marks a run as finished."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fedtemper.config.types import SITES
from fedtemper.privacy.statement import build_privacy_record
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations import FORMAT_VERSION
from fedtemper.storage import exists, read_arrays, read_json, write_json

_UNCALIBRATED = (
    "There were too few validation images to calibrate on, so the probabilities may be far too confident, "
    "and the answer is simply the most likely class. Raise --validation, or add images."
)
DRIVEN_UP = (
    "The loss on the validation images was driven up, so the last good model was kept. A site may be "
    "poisoning its updates, or have wrong labels; too high a rate or epsilon does it too."
)


def write_result(run: Run, result: Mapping[str, Any]) -> None:
    """Write result.json, with `result` and the run's totals, versions and privacy record."""
    metrics, settings = run.metrics(), run.settings
    libraries = {name: version(name) for name in ("fedtemper", "torch", "numpy", "pyautoattack")}
    privacy = {"secure_sum": settings.data == SITES and bool(settings.secure_sum)}
    if planned := run.info.get("privacy"):
        privacy |= build_privacy_record(planned, settings)
    if settings.finetune == "none":
        # The warning `epsilon` advises more training, which a probe does not have.
        warnings = {key: text for key, text in result["warnings"].items() if key != "epsilon"}
        result = {**result, "warnings": warnings, "is_undefended": True}
    if settings.combine == "robust" and exists(run.checkpoint_file):
        result = {**result, "distrusted": _count_distrusted_rounds(run)}
    if exists(run.calibration_file) and read_json(run.calibration_file).get("is_driven_up"):
        result = {**result, "warnings": {**result["warnings"], "driven-up": DRIVEN_UP}}
    totals = {
        "format_version": FORMAT_VERSION,
        "versions": {"python": platform.python_version(), **libraries},
        "privacy": privacy,
        "rounds": settings.rounds,
        "train_images": sum(line["images"] for line in metrics),
        "train_seconds": run.info.get("head_seconds", 0) + sum(line["seconds"] for line in metrics),
    }
    if settings.calibrate and not result["operating_point"]:
        result = {**result, "warnings": {**result["warnings"], "uncalibrated": _UNCALIBRATED}}
    write_json(run.result_file, {**totals, **result})


def _count_distrusted_rounds(run: Run) -> dict[str, int]:
    """Return, for each client that the robust rule down-weighted, the number of such rounds."""
    rounds = read_arrays(run.checkpoint_file)[0]["aggregation/rounds_distrusted"].tolist()
    return {name: round(count) for name, count in zip(run.info["clients"], rounds, strict=True) if count}
