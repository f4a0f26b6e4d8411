"""Per-image results. predictions.csv names files, so it is written only where the images are."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedtemper.csv_text import format_csv
from fedtemper.data.dataset import Dataset
from fedtemper.evaluation.per_sample import PerSampleResults
from fedtemper.storage import write_text
from fedtemper.tensors import write_tensors


def write_predictions(
    path: Path,
    outcomes: Sequence[PerSampleResults],
    dataset: Dataset,
    classes: Sequence[str],
    is_attacked: bool,
) -> None:
    """Write a CSV row for each image in `outcomes`, which has one entry or one for each fold."""
    rows = {}
    for outcome in outcomes:
        images, robust_flags = outcome.images, outcome.robust_flags
        columns = (
            images.rows,
            images.labels,
            outcome.predictions,
            outcome.task.compute_probabilities(outcome.calibrated),
            robust_flags,
        )
        for row, label, prediction, probabilities, robust in zip(*(c.tolist() for c in columns), strict=True):
            rows[row] = [
                dataset.files[row] if dataset.files else f"image {row + 1}",
                classes[label],
                classes[prediction],
                *(float(f"{probability:.6g}") for probability in probabilities),
                {1: "yes", 0: "no"}.get(robust, "") if is_attacked else "",
            ]
    header = ["file", "label", "class", *(f"p({name})" for name in classes), "robust"]
    text = format_csv([header, *(rows[row] for row in sorted(rows))])
    write_text(path, text.encode(errors="backslashreplace").decode())  # a file's name need not be UTF-8


def write_outcomes(path: Path, outcomes: Sequence[PerSampleResults]) -> None:
    """Write the per-image correctness in `outcomes` without file names, for paired comparisons."""
    parts = [outcome.images for outcome in outcomes]
    columns = {
        "natural": [(outcome.predictions == outcome.images.labels).float() for outcome in outcomes],
        "worst": [outcome.robust_flags for outcome in outcomes],
        "patient": [images.rows if images.patients is None else images.patients for images in parts],
    }
    order = torch.cat([images.rows for images in parts]).argsort()
    write_tensors(path, {name: torch.cat(column)[order] for name, column in columns.items()})
