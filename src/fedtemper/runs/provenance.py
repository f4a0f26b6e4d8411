"""The split and the training fingerprints that a run directory stores."""

from contextlib import suppress
from dataclasses import replace

from fedtemper.config.types import SITES
from fedtemper.data.dataset import Dataset, Split
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.loading import RecordedData, read_unsplit
from fedtemper.data.reading_rules import CURRENT_RULES
from fedtemper.errors import FedtemperError
from fedtemper.progress import SILENT
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations.reading import get_reading_rules
from fedtemper.storage import exists, read_json


def record_data(run: Run, dataset: Dataset, parent_history: TrainingFingerprints | None) -> None:
    """Store the split and fingerprints of `dataset`, joined with the `parent_history` of
    the initial model.
    """
    dataset.split.save(run.split_file)
    TrainingFingerprints.from_dataset(dataset, parent_history).save(run.images_file)
    if len(dataset.validation):
        TrainingFingerprints.from_dataset(dataset, split="validation").save(run.validated_file)


def load_recorded_data(run: Run) -> RecordedData | None:
    """Return what identifies the data of `run`, or None for a coordinator's run."""
    info = run.info
    rules = get_reading_rules(info.get("reading_version", info["format_version"]))
    if "fingerprint" in info:
        split = Split.load(run.split_file) if info["format_version"] >= 3 and exists(run.split_file) else None
        return RecordedData(info["fingerprint"], split, rules)
    site_file = run.path / "state" / info["run_key"] / "data.json"  # before format 3
    return RecordedData(read_json(site_file), None, rules) if exists(site_file) else None


def load_fingerprints(run: Run, run_dataset: Dataset | None = None) -> TrainingFingerprints | None:
    """Return what `run` was trained and calibrated on, or None if it has no record, as at a coordinator.

    Signatures that the cache has lost are computed again, from `run_dataset` or the data at the run's path.
    """
    if not ("fingerprint" in run.info or exists(run.images_file)):
        return None
    was_calibrated = run.settings.calibrate and exists(run.validated_file)
    validated = TrainingFingerprints.load(run.validated_file) if was_calibrated else None
    history = replace(TrainingFingerprints.load(run.images_file), calibrated_on=validated)
    if run_dataset:
        history = history.restore_signatures(run_dataset.identities)
    return _restore_signatures(history, run)


def _restore_signatures(history: TrainingFingerprints, run: Run) -> TrainingFingerprints:
    """Fill in missing signatures from the data of `run`, and then from that of its `--init` ancestors."""
    visited_paths = set()
    while not all(item.has_all_signatures for item in (history, history.calibrated_on) if item):
        visited_paths.add(run.path.absolute())
        settings, recorded = run.settings, load_recorded_data(run)
        if settings.data == SITES and "data_path" in run.info:
            settings = settings.model_copy(
                update={"data": run.info["data_path"], **run.format.to_size_settings()}
            )
        with suppress(FedtemperError, OSError):  # the data has moved, or was a Python object
            rules = recorded.rules if recorded else CURRENT_RULES
            dataset = read_unsplit(settings, None, SILENT, run.format, rules=rules)
            history = history.restore_signatures(dataset.identities)
        if not settings.init or not (run := Run(settings.init)).is_started or run.path in visited_paths:
            break
    return history


def with_validation(history: TrainingFingerprints | None) -> TrainingFingerprints | None:
    """Return `history` joined with the validation images that chose the model's round and threshold."""
    return history and history.join(history.calibrated_on)
