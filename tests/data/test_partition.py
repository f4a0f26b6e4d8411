import numpy as np
import pytest
import torch
from helpers import load_test_data
from hypothesis import given
from hypothesis import strategies as st

from fedtemper import UsageError
from fedtemper.config.resolve import resolve_settings
from fedtemper.data.augment import augment, to_pixel_shift
from fedtemper.data.partition import (
    partition_dataset,
    partition_dirichlet,
    partition_iid,
    partition_one_class,
)
from fedtemper.data.splitting import sample_stratified_indices
from fedtemper.seeding import create_generator
from fedtemper.workflows.auto_settings import resolve_partition_config


@given(st.integers(2, 12), st.integers(1, 100), st.sampled_from([1e-4, 0.05, 0.5, 100]), st.integers(0, 99))
def test_partition_uses_each_image_once(classes, clients, beta, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=1000)
    skewed = partition_dirichlet(labels, clients, beta, rng)
    assert min(map(len, skewed)) >= 10
    single = partition_one_class(labels, max(clients, classes), rng)
    assert all(len(set(labels[part])) == 1 for part in single)
    for parts in (skewed, single, partition_iid(1000, clients, rng)):
        assert sorted(np.concatenate(parts)) == list(range(1000))


@pytest.mark.parametrize(("beta", "low", "high"), [(0.05, 0.7, 1), (100, 0.1, 0.2)])
def test_beta_sets_skew_of_100_clients(beta, low, high):
    labels = np.arange(50_000) % 10
    parts = partition_dirichlet(labels, 100, beta, np.random.default_rng(0))
    assert low < np.mean([np.bincount(labels[part]).max() / len(part) for part in parts]) < high


def test_impossible_partition_is_rejected_with_fix():
    digits = load_test_data("digits", validation=0)
    with pytest.raises(UsageError, match="--clients 143 or fewer"):
        partition_dataset(digits, resolve_partition_config(resolve_settings({"clients": 200})))
    with pytest.raises(UsageError, match="--clients 10 or more"):
        partition_dataset(digits, resolve_partition_config(resolve_settings({"partition": "one-class"})))


def test_scarce_clients_are_thinned_and_references_use_same_images():
    digits, overrides = (
        load_test_data("digits", validation=0),
        {"partition": "iid", "clients": 4, "scarce_clients": 2},
    )
    clients = partition_dataset(digits, resolve_partition_config(resolve_settings(overrides))).train
    assert [round(len(images), -1) for images in sorted(clients, key=len)] == [40, 40, 360, 360]
    (alone,) = partition_dataset(
        digits, resolve_partition_config(resolve_settings(overrides | {"only_client": 2}))
    ).train
    (pooled,) = partition_dataset(
        digits, resolve_partition_config(resolve_settings(overrides | {"pool_clients": True}))
    ).train
    assert torch.equal(alone.rows, clients[2].rows)
    assert set(pooled.rows.tolist()) == {row for images in clients for row in images.rows.tolist()}


def test_sample_of_sorted_labels_is_stratified_and_seeded():
    labels = np.repeat([0, 1, 2], [900, 98, 2])
    sample = sample_stratified_indices(labels, 100, 0)
    assert np.bincount(labels[sample]).tolist() == [89, 10, 1]
    assert np.array_equal(sample, sample_stratified_indices(labels, 100, 0))
    assert not np.array_equal(sample, sample_stratified_indices(labels, 100, 1))


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_reaches_every_shift_and_no_other(flip):
    images = torch.zeros(500, 8, 10, 1, dtype=torch.uint8)
    images[:, 4, 2] = 255
    indices = {
        tuple(index) for index in augment(images, 1, flip, create_generator(0)).nonzero()[:, 1:3].tolist()
    }
    assert indices == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, *[6, 7, 8] * flip)}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_shift_uncovers_black_or_images_reflection(dtype):
    images = torch.ones(50, 8, 10, 3, dtype=dtype)
    assert augment(images, 2, False, create_generator(0)).min() == 0
    assert augment(images, 2, False, create_generator(0), reflect=True).min() == 1


def test_largest_shift_can_still_be_reflected():
    images = torch.ones(9, 8, 10, 1, dtype=torch.uint8)
    assert augment(images, to_pixel_shift(0.99, 8, 10), False, create_generator(0), reflect=True).equal(
        images
    )
