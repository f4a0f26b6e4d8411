"""Loads data for a new run, and reloads it for a run that has stored its split."""

from dataclasses import dataclass, replace
from typing import Any

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.settings import DataSettings
from fedtemper.data.assemble import build_dataset, make_splits
from fedtemper.data.cache import load_files
from fedtemper.data.dataset import Dataset, Split
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.patients import validate_patient_column
from fedtemper.data.readers.choice import read_records
from fedtemper.data.readers.labels import to_single_labels
from fedtemper.data.reading_rules import CURRENT_RULES, ReadingRules
from fedtemper.data.stacks import load_stacks
from fedtemper.progress import SILENT, Progress


@dataclass(frozen=True)
class RecordedData:
    """What a run keeps of its data, by which it knows that data again."""

    fingerprint: str
    split: Split | None  # None if `rules` must recover it
    rules: ReadingRules = CURRENT_RULES


def load_dataset(
    settings: DataSettings,
    data_object: Any = None,
    progress: Progress = SILENT,
    *,
    model_format: ImageFormat | None = None,
    history: TrainingFingerprints | None = None,
) -> Dataset:
    """Read the data and split it.

    Args:
        settings: What to read, and how.
        data_object: Arrays or a torch Dataset, in place of a path.
        progress: Receives the progress of reading.
        model_format: The format of a model that the images are for, whose intensity scale they must have.
        history: What that model has trained on, which is kept out of the held-out splits.
    """
    return make_splits(
        read_unsplit(settings, data_object, progress, model_format, is_new=True), settings, history
    )


def read_unsplit(
    settings: DataSettings,
    data_object: Any,
    progress: Progress,
    model_format: ImageFormat | None,
    *,
    rules: ReadingRules = CURRENT_RULES,
    is_new: bool = False,
) -> Dataset:
    """Return the data with only the splits that it provides, which may overlap.

    If it `is_new`, no run has trained on it yet.
    """
    records = read_records(settings, data_object, progress)
    if rules.merges_repeated_rows:
        records = records.drop_repeated_files()
    records = to_single_labels(records, settings, rules.name_key)
    if records.arrays:
        pixels = load_stacks(records.arrays, settings, model_format, in_place=records.owns_arrays)
    else:
        pixels = load_files(records, settings, model_format, progress)
    if pixels.skipped:
        note = f"Skipped {len(pixels.skipped):,} DICOM files that hold no image, such as reports."
        records = replace(records.drop_rows(pixels.skipped), notes=[*records.notes, note])
    dataset = build_dataset(records, pixels, settings, rules)
    if is_new:
        validate_patient_column(records, settings, knows_patients=dataset.patients is not None)
    return dataset


def reload_dataset(
    settings: DataSettings,
    data_object: Any,
    progress: Progress,
    model_format: ImageFormat | None,
    recorded: RecordedData,
) -> Dataset | None:
    """Return the data with the `recorded` split, or None if the data differs."""

    def read(reading_settings: DataSettings) -> Dataset:
        return read_unsplit(reading_settings, data_object, progress, model_format, rules=recorded.rules)

    if recorded.split:
        return with_split(read(settings), recorded)
    recover = recorded.rules.recover_split
    return recover(read, settings, recorded.fingerprint) if recover else None


def read_and_match(
    settings: DataSettings,
    data_object: Any,
    progress: Progress,
    model_format: ImageFormat | None,
    recorded: RecordedData | None,
) -> tuple[Dataset, bool]:
    """Return the data and whether it is the `recorded` data. If so, it has the recorded split."""
    has_older_rules = recorded and recorded.rules is not CURRENT_RULES
    if (
        recorded
        and has_older_rules
        and (recorded_dataset := reload_dataset(settings, data_object, progress, model_format, recorded))
    ):
        return recorded_dataset, True
    dataset = read_unsplit(settings, data_object, progress, model_format)
    recorded_dataset = with_split(dataset, recorded) if recorded else None
    return recorded_dataset or dataset, bool(recorded_dataset)


def with_split(dataset: Dataset, recorded: RecordedData) -> Dataset | None:
    """Return `dataset` with the `recorded` split, or None if the data differs."""
    if not (recorded.split and recorded.split.is_within(len(dataset.images))):
        return None
    dataset = replace(dataset, split=recorded.split)
    return dataset.with_patient_groups() if dataset.compute_fingerprint() == recorded.fingerprint else None
