"""Split sizes that a site can announce, since they follow from its number of rows and its settings alone."""

from collections import Counter

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.dataset import SPLITS, Dataset
from fedtemper.data.splitting import MIN_REMAINING_IMAGE_COUNT, SITE_VALIDATION_FRACTION


def estimate_split_sizes(
    dataset: Dataset, settings: DataSettings, rows: np.ndarray | slice = slice(None)
) -> dict[str, int]:
    """Return the approximate image count of each split among `rows` of `dataset`.

    The actual counts also depend on the labels, through stratification, and on the pixels, through
    duplicates.
    """
    overrides = Counter(dataset.given_split.to_names(len(dataset.images))[rows].tolist())
    sizes = {name: overrides[name] for name in SPLITS}
    if not sizes["test"]:
        sizes["test"] = round(settings.test_fraction * sizes["train"])
        sizes["train"] -= sizes["test"]
    if not sizes["validation"] and sizes["train"]:
        is_automatic = settings.validation is None
        count = round(sizes["train"] * (settings.validation or is_automatic * SITE_VALIDATION_FRACTION))
        if not is_automatic or sizes["train"] - count >= MIN_REMAINING_IMAGE_COUNT:
            sizes["validation"], sizes["train"] = count, sizes["train"] - count
    sizes["train"] = min(sizes["train"], settings.train_samples or sizes["train"])
    return sizes
