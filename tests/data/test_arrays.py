import bz2
import gzip
import lzma
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import list_contents, load_test_data, make_random_image
from PIL import Image

from fedtemper import UsageError
from fedtemper.data.assemble import check_trainable

IMAGES, LABELS = make_random_image(0, (20, 8, 10, 3)), np.arange(20) % 2
EXPECTED = sorted((str(label), image.tobytes()) for image, label in zip(IMAGES, LABELS, strict=True))
TENSOR = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


class ImageDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return Image.fromarray(IMAGES[index]), int(LABELS[index])


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, LABELS),
        (IMAGES.astype(np.int64), LABELS[:, None]),
        (IMAGES.astype(np.float64), LABELS.astype(float)),
        (IMAGES / 255 + 1e-6, np.eye(2)[LABELS]),
        (IMAGES * 1.000001 - 1e-4, LABELS.astype(str)),
        (TENSOR.half(), torch.from_numpy(LABELS)),
        torch.utils.data.TensorDataset(TENSOR, torch.from_numpy(LABELS)),
        ImageDataset(),
        {"train": (IMAGES[:15] / 255, LABELS[:15]), "test": (IMAGES[15:], LABELS[15:])},
    ],
)
def test_every_form_gives_same_images(data):
    assert list_contents(load_test_data(data)) == EXPECTED


@pytest.mark.parametrize(
    ("images", "labels"), [("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X_{}", "Y_{}")]
)
def test_npz_layouts_keep_their_splits(images, labels):
    parts = {"train": slice(12), "val": slice(12, 15), "test": slice(15, 20)}
    arrays = {
        form.format(s): a[rows]
        for s, rows in parts.items()
        for form, a in ((images, IMAGES), (labels, LABELS))
    }
    np.savez("data.npz", **arrays)
    dataset = load_test_data("data.npz")
    assert [len(part) for part in dataset.splits.values()] == [12, 3, 5]
    assert list_contents(dataset) == EXPECTED


def test_classes_are_named_as_written_in_natural_order():
    assert load_test_data((IMAGES, [1, 2, 10, 3] * 5)).classes == ("1", "2", "3", "10")
    assert load_test_data((IMAGES, ["g10", "g2"] * 10)).classes == ("g2", "g10")


def test_high_bit_depth_integers_get_window_of_their_bit_depth():
    dataset = load_test_data((IMAGES.astype(np.uint16) * 16, LABELS))
    assert dataset.format.window == (0, 4095)
    np.testing.assert_allclose(dataset.train.store, IMAGES / 4095 * 16, atol=5e-4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (((IMAGES / 255 - 0.5) / 0.25, LABELS), r"x \* std \+ mean"),
        ((IMAGES / 255 / 0.3, LABELS), "normalised"),
        ((np.where(IMAGES == 7, np.nan, IMAGES), LABELS), "NaN"),
        ((IMAGES, np.ones((20, 3))), "multi-label"),
        ((IMAGES, LABELS[1:]), "20 images but 19 labels"),
        ((IMAGES, LABELS * 0), "two or more"),
        ((IMAGES, ["Tumor", "tumor"] * 10), "--label-case merge"),
        (
            {"train": (IMAGES, LABELS), "test": (255 - IMAGES, LABELS + 1)},
            "No training image has the class 2",
        ),
        ({"train": (IMAGES / 255, LABELS), "test": (IMAGES * 1.0, LABELS)}, "Scale them all alike"),
        ({"images": IMAGES, "labels": LABELS + 1, "classes": [1, 2, 3]}, "names or positions"),
        ((IMAGES, ["bengin"] + ["benign"] * 12 + ["cyst"] * 7), "Did you mean 'benign'"),
        ({"pictures": IMAGES}, "Found: pictures"),
    ],
)
def test_unusable_data_is_rejected(data, message):
    with pytest.raises(UsageError, match=message):
        check_trainable(load_test_data(data))


def test_pickles_are_never_opened():
    np.savez("data.npz", images=np.array([IMAGES[0], None], object), labels=[0, 1])
    with pytest.raises(UsageError, match="never unpickled"):
        load_test_data("data.npz")


def test_made_split_keeps_duplicates_together_whatever_their_order():
    images, labels = np.tile(IMAGES, (2, 1, 1, 1)), np.tile(LABELS, 2)
    tests = []
    for dataset in (
        load_test_data((images, labels), validation=0.25),
        load_test_data((images[::-1], labels[::-1]), validation=0.25),
    ):
        hashes = [set(dataset.identities.hashes[part.rows]) for part in dataset.splits.values()]
        assert list(map(len, hashes)) == [12, 4, 4]
        assert len(set.union(*hashes)) == 20
        tests.append(hashes[2])
    assert tests[0] == tests[1]


def test_overlap_in_given_split_is_left_out():
    dataset = load_test_data({"train": (IMAGES[:15], LABELS[:15]), "test": (IMAGES[12:], LABELS[12:])})
    assert np.array_equal(dataset.test.get_stored(), IMAGES[15:])
    assert dataset.split.left_out == {"test": 3}


@pytest.mark.parametrize("shape", [(6, 28, 28, 28), (6, 16, 32, 32), (6, 1, 8, 8, 8)])
def test_volumes_are_rejected(shape):
    with pytest.raises(UsageError, match="3-D volumes"):
        load_test_data((make_random_image(0, shape), [0, 1] * 3))


def test_many_channels_are_read_when_they_are_named():
    assert (
        load_test_data((make_random_image(0, (6, 28, 28, 28)), [0, 1] * 3), channels=28).format.channels == 28
    )


def test_positive_label_selects_from_multi_hot_labels():
    findings = np.array([[0, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 1]] * 5)
    data = {"images": IMAGES, "labels": findings, "classes": ["mass", "effusion", "hernia"]}
    dataset = load_test_data(data, positive_label="Effusion")
    assert (dataset.classes, dataset.images.labels.tolist()) == (
        ("not effusion", "effusion"),
        [0, 1, 1, 0] * 5,
    )
    with pytest.raises(UsageError, match="--positive-label"):
        load_test_data(data)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2).copy(), lambda x: x.astype("u2") * 16]
)
def test_npz_loads_in_little_more_than_its_size(save, form):
    pixels = make_random_image(0, (900, 96, 96, 3))
    images, labels = form(pixels), np.arange(900) % 2
    save("big.npz", x_train=images[:700], y_train=labels[:700], x_test=images[700:], y_test=labels[700:])
    tracemalloc.start()
    dataset = load_test_data("big.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * images.nbytes
    np.testing.assert_allclose(dataset.test.get_pixels().permute(0, 2, 3, 1), pixels[700:] / 255, atol=5e-3)


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".gz", gzip.compress), (".gz", bytes), (".bz2", bz2.compress), (".xz", lzma.compress)],
)
def test_idx_files_are_read_however_they_are_packed(suffix, pack):
    Path("set").mkdir()
    for split, rows in (("train", slice(15)), ("t10k", slice(15, 20))):
        for name, array in (
            ("images.idx3", IMAGES[rows, :, :, 0]),
            ("labels-idx1", LABELS[rows].astype("u1")),
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"set/{split}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    dataset = load_test_data("set")
    assert np.array_equal(dataset.test.get_stored(), IMAGES[15:, :, :, :1])
    assert dataset.train.labels.tolist() == LABELS[:15].tolist()
