"""A simulation's data, clients and experiment, all checked before its directory is made."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedtemper.config.arguments import UserCode
from fedtemper.config.resolve import merge_settings
from fedtemper.config.settings import Settings
from fedtemper.config.types import SITES
from fedtemper.data.assemble import check_trainable
from fedtemper.data.dataset import Dataset
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.loading import load_dataset, reload_dataset
from fedtemper.data.partition import Partition, partition_dataset
from fedtemper.data.public_sizes import estimate_split_sizes
from fedtemper.errors import UsageError
from fedtemper.hardware import resolve_device
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run, get_inherited_format
from fedtemper.runs.provenance import load_fingerprints, load_recorded_data
from fedtemper.workflows.auto_settings import DataStatistics, resolve_partition_config
from fedtemper.workflows.experiment import Experiment, create_experiment, load_experiment

INIT_BREAKS_PRIVACY = (
    "The --init model has trained on these images, or may have, so --dp-epsilon would not protect them. "
    "Start from other data's model, or from scratch."
)


@dataclass(frozen=True)
class Simulation:
    settings: Settings  # as asked for a new run, and as stored for a resumed one
    experiment: Experiment
    dataset: Dataset
    partition: Partition
    public_sizes: list[int]  # of the clients' training sets, as sites would announce them
    parent_history: TrainingFingerprints | None = None  # of the model that a new run starts from


def is_cross_validation(settings: Settings) -> bool:
    """Return whether the run trains on all images and takes its metrics from its folds."""
    return bool(settings.folds and not settings.fold)


def load_training_data(
    settings: Settings, data: Any, progress: Progress
) -> tuple[Dataset, TrainingFingerprints | None]:
    """Return the dataset, and the fingerprints of the `init` run, whose training images are not held out."""
    parent_history = load_fingerprints(Run(settings.init)) if settings.init else None
    dataset = load_dataset(
        settings, data, progress, model_format=get_inherited_format(settings), history=parent_history
    )
    check_trainable(
        dataset, has_history=parent_history is not None, needs_test=not is_cross_validation(settings)
    )
    if (
        settings.dp_epsilon
        and settings.init
        and (parent_history is None or has_trained_on(parent_history, dataset))
    ):
        raise UsageError(INIT_BREAKS_PRIVACY)
    if settings.init and parent_history is None:
        dataset.notes.append(
            "The --init run has no record of its training images, "
            "so any that are tested on here inflate the metrics."
        )
    return dataset, parent_history


def create_simulation(
    settings: Settings, data: Any, code: UserCode, progress: Progress, main_run: Run | None = None
) -> Simulation:
    """Load and partition the data, and build the experiment for a new run, or for a fold of `main_run`."""
    device = resolve_device(settings.device)
    dataset, parent_history = load_training_data(settings, data, progress)
    clients = partition_dataset(dataset, resolve_partition_config(settings))
    if settings.partition == "by-site":
        settings = settings.model_copy(update={"clients": len(clients.names)})
    monitored = len(dataset.splits[dataset.monitored_split])
    public_sizes = _get_public_sizes(settings, dataset, clients)
    shape = DataStatistics(
        dataset.classes,
        dataset.format,
        public_sizes,
        monitored,
        len(dataset.validation) > 0,
        dataset.identities.unit,
        _count_patients(clients),
    )
    experiment = create_experiment(settings, code, shape, main_run)
    experiment = replace(experiment, notes=dataset.notes + experiment.notes)
    return Simulation(
        settings, experiment, dataset, _move_to_device(clients, device), public_sizes, parent_history
    )


def _get_public_sizes(settings: Settings, dataset: Dataset, clients: Partition) -> list[int]:
    """Return the sizes that sites would announce if the run mirrors a deployment, or else the actual ones."""
    is_modified = settings.scarce_clients or settings.train_samples or settings.folds
    if (
        settings.partition != "by-site"
        or settings.secure_sum is False
        or is_modified
        or len(clients.names) < 2
    ):
        return list(map(len, clients.train))
    masks = (np.asarray(dataset.sites == name) for name in clients.names)
    return [max(1, estimate_split_sizes(dataset, settings, mask)["train"]) for mask in masks]


def has_trained_on(history: TrainingFingerprints, dataset: Dataset) -> bool:
    identities = dataset.identities
    seen = history.match_images(identities.hashes, identities.patients, identities.signatures)
    return bool(seen[dataset.train.rows.numpy()].any())


def _count_patients(clients: Partition) -> int | None:
    patients = [images.patients for images in clients.train if images.patients is not None]
    return len(torch.cat(patients).unique()) if patients else None


def load_run_data(run: Run, data: Any, progress: Progress) -> Dataset:
    """Return the dataset and split that `run` began with. `data` is that data again, or its new path."""
    settings, recorded = run.settings, load_recorded_data(run)
    if isinstance(data, str | os.PathLike):
        settings, data = settings.model_copy(update=merge_settings({"data": data})), None
    if run.settings.data == SITES:  # a site's images have the size that was agreed
        settings = settings.model_copy(update=run.format.to_size_settings())
    if not (dataset := recorded and reload_dataset(settings, data, progress, run.format, recorded)):
        raise UsageError(f"The data has changed since {run.path} began. Restore it, or start a new run.")
    return dataset


def restore_simulation(run: Run, data: Any, code: UserCode, progress: Progress) -> Simulation:
    settings, experiment, dataset = (
        run.settings,
        load_experiment(run, code),
        load_run_data(run, data, progress),
    )
    clients = partition_dataset(dataset, resolve_partition_config(settings))
    public_sizes = run.info.get("public_sizes") or list(map(len, clients.train))
    return Simulation(
        settings, experiment, dataset, _move_to_device(clients, torch.device(settings.device)), public_sizes
    )


def _move_to_device(clients: Partition, device: torch.device) -> Partition:
    """Return `clients` with their images on the GPU, if those take under a third of its free memory."""
    store = clients.train[0].store
    if device.type == "cpu" or store.nbytes > torch.cuda.mem_get_info(device)[0] / 3:
        return clients
    store = store.to(device)
    return replace(clients, train=[replace(images, store=store) for images in clients.train])
