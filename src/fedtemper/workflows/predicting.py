"""Classifying image files, read as training read them."""

from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from natsort import natsorted
from torch import Tensor

from fedtemper.config.image_format import ImageFormat, Window
from fedtemper.config.settings import EvaluationSettings
from fedtemper.data.cache import Failure, map_files, raise_if_unreadable, read_all_metadata
from fedtemper.data.dataset import to_pixels
from fedtemper.data.decode import ImageFile, read_image
from fedtemper.data.intensity import choose_scale
from fedtemper.data.pixels import convert_decoded_image
from fedtemper.data.readers.files import FileFinder, is_image, walk_files
from fedtemper.data.readers.manifest import list_table_files
from fedtemper.data.readers.sheets import SPREADSHEET_SUFFIXES, TEXT_SUFFIXES, Row, read_sheets
from fedtemper.errors import UsageError, format_list
from fedtemper.evaluation.evaluator import EvaluationModel
from fedtemper.hardware import configure_kernels, resolve_device
from fedtemper.metrics.ood import OodDetector
from fedtemper.models.classifier import Classifier
from fedtemper.models.profile import profile_model
from fedtemper.progress import Progress
from fedtemper.storage import exists


def predict_files(
    model: Classifier,
    model_format: ImageFormat,
    ood_detector: OodDetector | None,
    paths: list[Path],
    settings: EvaluationSettings,
    progress: Progress,
) -> list[dict[str, Any]]:
    """Classify the images under `paths`.

    Without a window in `settings`, they must be on the scale of `model_format`.
    """
    files = [file for path in paths for file in _list_image_files(path, settings)]
    if model.decision and model.decision.doubt:
        progress.print_note(model.decision.doubt)
    failures: list[Failure] = []
    readable, target = _scan_headers(files, model_format, settings.window, failures, progress)
    device, profile = resolve_device(settings.device), profile_model(model, target, len(model.classes))
    evaluation_model = EvaluationModel(model, profile, False, device)

    def read(source: ImageFile) -> np.ndarray:
        return convert_decoded_image(read_image(source), target)

    rows: dict[str, dict[str, Any]] = {}
    with (
        progress.track_task("images", len(readable)) as advance,
        torch.no_grad(),
        configure_kernels(deterministic=False),
    ):
        decoded = zip(readable, map_files(read, map(ImageFile, readable), advance, failures), strict=True)
        images = ((file, image) for file, image in decoded if image is not None)
        for batch in map(dict, batched(images, profile.choose_pass_size(device))):
            pixels = to_pixels(torch.from_numpy(np.stack(list(batch.values()))))
            rows |= zip(
                batch,
                _build_rows(model, evaluation_model(pixels.to(device)).cpu(), pixels, ood_detector),
                strict=True,
            )
    if not rows:
        raise_if_unreadable(failures)
        raise UsageError("None of these files holds an image.")
    if failures:
        progress.print_note(
            f"Could not read {len(failures):,} files:\n  " + format_list(failures, separator="\n  ")
        )
    empty_row = {"class": None, "probabilities": dict.fromkeys(model.classes), "unfamiliar": None}
    rows |= {file: empty_row | {"error": reason} for file, reason in failures}
    return [{"file": file, **rows[file]} for file in files if file in rows]


def _build_rows(
    model: Classifier, logits: Tensor, pixels: Tensor, ood_detector: OodDetector | None
) -> list[dict[str, Any]]:
    unfamiliar = (
        ood_detector.is_out_of_distribution(pixels).tolist() if ood_detector else [None] * len(pixels)
    )
    return [
        {
            "class": model.classes[prediction],
            "probabilities": dict(zip(model.classes, probabilities, strict=True)),
            "unfamiliar": is_unfamiliar,
            "error": None,
        }
        for prediction, probabilities, is_unfamiliar in zip(
            model.task.predict_labels(logits).tolist(),
            model.probabilities(logits).tolist(),
            unfamiliar,
            strict=True,
        )
    ]


def _scan_headers(
    files: list[str],
    model_format: ImageFormat,
    window: Window | None,
    failures: list[Failure],
    progress: Progress,
) -> tuple[list[str], ImageFormat]:
    """Return the `files` that hold an image, and the format to read them in."""
    with progress.track_task("reading headers", len(files)) as advance:
        surveys = read_all_metadata(map(ImageFile, files), model_format, advance, failures, may_skip=True)
    images = [file for file, result in zip(files, surveys, strict=True) if result]
    if skipped := len(files) - len(images) - len(failures):
        progress.print_note(f"Skipped {skipped:,} DICOM files that hold no image, such as reports.")
    intensities = [result.intensity for result in surveys if result and result.intensity]
    if intensities and (window or model_format.scale):
        window, scale = choose_scale(
            intensities, window or model_format.window, None if window else model_format.scale
        )
        return images, model_format.model_copy(update={"window": window, "scale": scale})
    return images, model_format


def _list_image_files(path: Path, settings: EvaluationSettings) -> list[str]:
    """Return the images that `path` refers to, which is an image, a directory or a table."""
    if not exists(path):
        raise UsageError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() in (*TEXT_SUFFIXES, *SPREADSHEET_SUFFIXES, ".parquet"):
        finder = FileFinder(settings.data_dir or str(path.absolute().parent))
        tables = [rows for rows in _read_tables(path, finder) if rows]
        if not tables:
            raise UsageError(f"{path} is empty.")
        return [
            file
            for rows in tables
            for file in list_table_files(str(path), rows, finder, settings.file_column)
        ]
    files = natsorted(filter(is_image, walk_files(path))) if path.is_dir() else [str(path)]
    if not files:
        raise UsageError(f"{path} holds no images.")
    return files


def _read_tables(path: Path, finder: FileFinder) -> list[list[Row]]:
    if path.suffix.lower() != ".parquet":
        return list(map(list, read_sheets(path, finder).values()))
    from fedtemper.data.readers.parquet import read_manifest_rows  # pyarrow is slow to import

    return [read_manifest_rows(path)]
