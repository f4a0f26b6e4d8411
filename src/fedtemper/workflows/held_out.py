"""Which images a model is scored on, and under which labels."""

from dataclasses import replace

import numpy as np
import torch

from fedtemper.config.settings import DataSettings, Settings
from fedtemper.data.assemble import find_seen_images, group_duplicates
from fedtemper.data.class_names import find_name
from fedtemper.data.dataset import Dataset, Images
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.partition import Partition
from fedtemper.errors import UsageError, format_list
from fedtemper.evaluation.evaluate import EvaluationSet
from fedtemper.evaluation.result import CLIENT, SITE


def get_test_set_by_client(
    dataset: Dataset, client_partition: Partition, settings: Settings
) -> EvaluationSet:
    """Return the test split, with each image assigned to a client."""
    test = EvaluationSet.from_dataset(dataset.drop_leaked_images())
    owners = client_partition.test_owner[~np.isin(dataset.split.test, dataset.split.leaked_rows)]
    groups = test.groups | {CLIENT: np.array([*client_partition.names, ""])[owners]}
    if settings.partition == "by-site" and not settings.pool_clients and settings.only_client is None:
        del groups[SITE]
    return replace(test, groups=groups, clients=client_partition.names)


def get_split_images(dataset: Dataset, name: str) -> Images:
    images = dataset.images if name == "all" else dataset.splits[name]
    if not len(images):
        raise UsageError(f"The data has no {name} images. Use --split all to evaluate on every image.")
    return images


def select_unseen_images(
    dataset: Dataset, split: str, history: TrainingFingerprints | None, settings: DataSettings
) -> EvaluationSet:
    """Return the images of `split` whose duplicates and patients are not in `history`."""
    rows = get_split_images(dataset, split).rows
    groups = group_duplicates(dataset, np.isin(np.arange(len(dataset.images)), rows), settings)[0]
    seen = torch.from_numpy(find_seen_images(history, dataset, groups, settings))[rows]
    if seen.all():
        raise UsageError(
            "The run trained on every one of these images, on a copy or on its patient. Evaluate on others, "
            "or give --no-patients if these are other people with the same IDs."
        )
    return EvaluationSet.from_dataset(
        dataset, get_split_images(dataset.with_patient_groups(), split).take(~seen), int(seen.sum())
    )


def with_logit_labels(images: Images, data_classes: tuple[str, ...], classes: tuple[str, ...]) -> Images:
    """Return `images` with labels that index `classes` instead of `data_classes`."""
    matches = {name: find_name(name, classes) for name in data_classes}
    present = [data_classes[label] for label in images.labels.unique().tolist()]
    if unknown := [name for name in present if not matches[name]]:
        raise UsageError(
            f"The model has no class {format_list(unknown)}. Its classes are {format_list(classes)}."
        )
    logit_of = torch.tensor([classes.index(match) if match else -1 for match in matches.values()])
    return replace(images, labels=logit_of[images.labels])
