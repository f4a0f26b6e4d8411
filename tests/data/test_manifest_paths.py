from pathlib import Path

import pytest
from helpers import list_rows, load_test_data, make_random_image, save_image, write_bounding_box_manifest

from fedtemper import UsageError


def write_manifest(cells):
    Path("labels.csv").write_text("file,label\n" + "".join(f"{c},{n % 2}\n" for n, c in enumerate(cells)))
    return "labels.csv"


@pytest.mark.parametrize(
    "pattern",
    [
        r"D:\export\batch 1\scan{}.png",
        "/mnt/old/png/scan{}.png",
        "s3://bucket/2021/SCAN{}.PNG",
        "../input/train/scan{}",
        "scan{}.dcm",
        "/mnt/old/all/scan{}.jpg",
    ],
)
def test_path_that_fits_one_file_is_found(pattern):
    for index in range(10):
        save_image(Path(f"images/all/scan{index}.png"), make_random_image(index))
    rows = list_rows(write_manifest(map(pattern.format, range(10))))
    assert [Path(row["file"]).name for row in rows] == [f"scan{index}.png" for index in range(10)]


@pytest.mark.parametrize("missing", ["a/3.png", "absent/1.png"])
def test_missing_file_is_not_replaced_by_namesake(missing):
    for index, name in enumerate(["a/0.png", "b/1.png", "a/2.png", "b/3.png"]):
        save_image(Path(name), make_random_image(index))
    with pytest.raises(UsageError, match=f"{missing} is missing"):
        load_test_data(write_manifest(["a/0.png", "b/1.png", "a/2.png", missing]))


def test_file_with_row_per_bounding_box_is_one_sample():
    dataset = load_test_data(write_bounding_box_manifest())
    assert dataset.images.count_classes(2).tolist() == [40, 40]
