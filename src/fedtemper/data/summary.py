"""What was understood of a data set, for `inspect`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fedtemper.data.dataset import Dataset, Images


def list_images(dataset: Dataset) -> list[dict[str, str]]:
    """Return a row for each image that was read. An image without a file is named by its number."""
    count = len(dataset.images)
    columns: dict[str, Sequence[str]] = {
        "file": dataset.files or [f"image {index + 1}" for index in range(count)],
        "label": [dataset.classes[label] for label in dataset.images.labels.tolist()],
        "site": [""] * count if dataset.sites is None else dataset.sites.tolist(),
        "patient": dataset.patients or [""] * count,
        "split": dataset.split.to_names(count).tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the counts, format and notes of `dataset` that `inspect` shows."""

    def count_by_class(images: Images) -> dict[str, int]:
        return dict(zip(dataset.classes, images.count_classes(len(dataset.classes)).tolist(), strict=True))

    everything = dataset.get_all_images()
    values_per_image = everything.store[0].numel()
    chunks = torch.arange(len(everything)).split(max(1, 2**22 // values_per_image))
    total = sum(everything.get_pixels(chunk).sum().item() for chunk in chunks)
    return {
        "images": len(everything),
        "classes": count_by_class(everything),
        "splits": {name: count_by_class(part) for name, part in dataset.splits.items() if len(part)},
        "sites": None if dataset.sites is None else dict(sorted(Counter(dataset.sites.tolist()).items())),
        "patients": len(set(dataset.patients) - {""}) if dataset.patients else None,
        "left_out": dataset.split.left_out,
        **dataset.format.model_dump(exclude={"scale", "decoder"}),
        "format": str(dataset.format),
        "pixel_mean": total / len(everything) / values_per_image,
        "notes": dataset.private_notes + dataset.notes,
    }
