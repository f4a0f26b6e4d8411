"""Partitions the training images among simulated clients."""

from dataclasses import dataclass

import numpy as np
from natsort import natsorted

from fedtemper.config.resolved import PartitionConfig
from fedtemper.data.dataset import Dataset, Images
from fedtemper.data.splitting import sample_stratified_indices
from fedtemper.errors import UsageError
from fedtemper.seeding import derive_seed

MIN_CLIENT_SIZE = 10
REDRAWS = 20


@dataclass(frozen=True)
class Partition:
    names: list[str]
    train: list[Images]
    test_owner: np.ndarray  # the client that each test image stands for, or -1


def partition_dataset(dataset: Dataset, config: PartitionConfig) -> Partition:
    """Return each client's training images, and the client that each test image is assigned to."""
    seed = config.partition_seed
    rng = np.random.default_rng(derive_seed(seed, "partition"))
    labels = dataset.train.labels.numpy()
    if config.partition == "by-site":
        names, shards, test_owner = _partition_by_site(dataset)
    else:
        if config.clients > len(labels):
            raise UsageError(f"{len(labels)} training images are too few. Use fewer --clients.")
        if config.partition == "dirichlet":
            shards = partition_dirichlet(labels, config.clients, config.beta, rng)
        elif config.partition == "one-class":
            shards = partition_one_class(labels, config.clients, rng)
        else:
            shards = partition_iid(len(labels), config.clients, rng)
        names = [f"client {index}" for index in range(len(shards))]
        test_owner = _assign_test_images(
            dataset.test.labels.numpy(), [labels[shard] for shard in shards], rng
        )
    if config.dp_epsilon and dataset.train.patients is not None:
        shards = _keep_patients_together(shards, dataset.train.patients.numpy())
    if config.scarce_clients > len(shards):
        raise UsageError(f"--scarce-clients should be at most the number of clients ({len(shards)}).")
    for client in rng.permutation(len(shards))[: config.scarce_clients]:
        shard = shards[client]
        retained_count = max(1, round(len(shard) * config.scarce_fraction))
        shards[client] = shard[sample_stratified_indices(labels[shard], retained_count, seed)]
    if config.pool_clients:
        names, shards, test_owner = ["pooled"], [np.concatenate(shards)], np.zeros_like(test_owner)
    train = [dataset.train.take(np.sort(shard)) for shard in shards]
    if (only := config.only_client) is None:
        return Partition(names, train, test_owner)
    if only >= len(shards):
        raise UsageError(f"--only-client should be from 0 to {len(shards) - 1}.")
    return Partition([names[only]], [train[only]], np.where(test_owner == only, 0, -1))


def partition_iid(count: int, client_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    return np.array_split(rng.permutation(count), client_count)


def partition_one_class(labels: np.ndarray, client_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Give class i to client i. With more clients than classes, several clients share a class."""
    classes = np.unique(labels)
    if client_count < len(classes):
        raise UsageError(
            f"--partition one-class needs a client for each class. Use --clients {len(classes)} or more."
        )
    shards = [np.empty(0, int)] * client_count
    for first, label in enumerate(classes):
        holders = len(range(first, client_count, len(classes)))
        members = rng.permutation(np.flatnonzero(labels == label))
        if len(members) < holders:
            raise UsageError(f"A class of {len(members)} images cannot fill {holders}. Use fewer --clients.")
        shards[first :: len(classes)] = np.array_split(members, holders)
    return shards


def partition_dirichlet(
    labels: np.ndarray, client_count: int, beta: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split each class by Dirichlet(`beta`) fractions. A client with too few images is topped up."""
    if len(labels) < MIN_CLIENT_SIZE * client_count:
        raise UsageError(
            f"{len(labels)} training images cannot give {client_count} clients {MIN_CLIENT_SIZE} each. "
            f"Use --clients {max(1, len(labels) // MIN_CLIENT_SIZE)} or fewer, or --partition iid."
        )
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    for _ in range(REDRAWS):
        counts = _sample_dirichlet_counts([len(group) for group in members], client_count, beta, rng)
        if counts.sum(0).min() >= MIN_CLIENT_SIZE:
            break
    while (sizes := counts.sum(0)).min() < MIN_CLIENT_SIZE:
        smallest, largest = sizes.argmin(), sizes.argmax()
        label = counts[:, largest].argmax()  # from one class, to keep the skew
        moved = min(
            MIN_CLIENT_SIZE - sizes[smallest], sizes[largest] - MIN_CLIENT_SIZE, counts[label, largest]
        )
        counts[label, [smallest, largest]] += moved, -moved
    owners = np.concatenate([np.repeat(np.arange(client_count), row) for row in counts])
    return np.split(np.concatenate(members)[owners.argsort(kind="stable")], sizes.cumsum()[:-1])


def _sample_dirichlet_counts(
    sizes: list[int], client_count: int, beta: float, rng: np.random.Generator
) -> np.ndarray:
    counts = np.zeros((len(sizes), client_count), int)
    for row, size in zip(counts, sizes, strict=True):
        has_room = counts.sum(0) < sum(sizes) / client_count
        row[has_room] = _apportion_total(size, rng.dirichlet(np.full(has_room.sum(), beta)))
    return counts


def _apportion_total(total: int, fractions: np.ndarray) -> np.ndarray:
    return np.diff(np.round(fractions.cumsum() / fractions.sum() * total).astype(int), prepend=0)


def _keep_patients_together(shards: list[np.ndarray], patients: np.ndarray) -> list[np.ndarray]:
    """Move each patient's images to the client of their first image, so that no patient counts twice."""
    owner = np.empty(len(patients), int)
    for client, shard in enumerate(shards):
        owner[shard] = client
    _, first, patient = np.unique(patients, return_index=True, return_inverse=True)
    whole = [np.flatnonzero(owner[first][patient] == client) for client in range(len(shards))]
    if not all(map(len, whole)):
        raise UsageError("With each patient at one client, some client has none. Use fewer --clients.")
    return whole


def _assign_test_images(labels: np.ndarray, held: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a client for each test label, so that each client's class distribution matches
    its training set.
    """
    owner = np.full(len(labels), -1)
    for label in np.unique(labels):
        fractions = np.array([np.count_nonzero(client == label) for client in held])
        if fractions.any():
            members = rng.permutation(np.flatnonzero(labels == label))
            owner[members] = np.repeat(np.arange(len(held)), _apportion_total(len(members), fractions))
    return owner


def _partition_by_site(dataset: Dataset) -> tuple[list[str], list[np.ndarray], np.ndarray]:
    if dataset.sites is None:
        raise UsageError("--partition by-site needs a table with a site column. Name it with --site-column.")
    sites = dataset.sites[dataset.train.rows.numpy()]
    names = natsorted(set(sites.tolist()))
    site_to_index = {name: index for index, name in enumerate(names)}
    test_owner = np.array([site_to_index.get(site, -1) for site in dataset.sites[dataset.test.rows.numpy()]])
    return names, [np.flatnonzero(sites == name) for name in names], test_owner
