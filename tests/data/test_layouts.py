from pathlib import Path

import numpy as np
import pytest
from helpers import list_rows, load_test_data, make_random_image, save_image

from fedtemper import UsageError


def write_tree(pattern, patients=12):
    """Two images for each patient and class, at the path that the pattern gives."""
    for n in range(4 * patients):
        patient, label = n // 4, ("cyst", "solid")[n // 2 % 2]
        names = {"patient": f"ID{patient:02}", "own": f"ID{patient:02}{label[0]}", "label": label}
        names |= {"site": ("east", "west")[patient % 2], "split": "seg_test" if patient < 3 else "seg_train"}
        save_image(
            Path("scans", pattern.format(**names), f"{label}-ID{patient:02}-{n}.png"), make_random_image(n)
        )


def list_expected_rows(row):
    label, patient, _ = Path(row["file"]).stem.split("-")
    return label, patient


@pytest.mark.parametrize(
    ("pattern", "layout"),
    [
        ("{label}/{patient}", None),
        ("{label}/{own}/study1/series2", None),
        ("{patient}/{label}", None),
        ("{label}/DICOM/{patient}", None),
        ("{split}/{patient}/{label}", None),
        ("{site}/{patient}/{label}", "site/patient/class"),
        ("{label}/{site}/{patient}", "class/_/patient"),
    ],
)
def test_patients_are_read_from_directories_and_stay_in_one_split(pattern, layout):
    write_tree(pattern)
    rows = list_rows("scans", layout=layout)
    assert [(row["label"], row["patient"][:4]) for row in rows] == list(map(list_expected_rows, rows))
    assert len({(row["patient"], row["split"]) for row in rows}) == len({row["patient"] for row in rows})
    assert {row["split"] for row in rows} == {"train", "test"}


@pytest.mark.parametrize("pattern", ["{site}/{label}", "{label}/{site}", "{site}/{split}/{label}"])
def test_ambiguous_levels_require_layout(pattern):
    write_tree(pattern)
    with pytest.raises(UsageError, match="--layout"):
        load_test_data("scans")
    levels = pattern.replace("label", "class").replace("{", "").replace("}", "")
    rows = list_rows("scans", layout=levels)
    assert all(row["label"] == list_expected_rows(row)[0] and row["site"] in ("east", "west") for row in rows)


@pytest.mark.parametrize(
    "pattern", ["{split}/{label}", "{label}/{split}", "{split}/{split}/{label}", "all/{split}/{label}"]
)
def test_split_directories_are_found_at_any_level(pattern):
    write_tree(pattern)
    rows = list_rows("scans")
    assert [(row["label"], row["split"] == "test") for row in rows] == [
        (label, patient < "ID03") for label, patient in map(list_expected_rows, rows)
    ]


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training Set", "TestSet"), ("train2017", "test2017"), ("trainset", "holdout"), ("TRAIN_DIR", "eval")],
)
def test_split_directories_under_any_usual_name(train, test):
    for n in range(10):
        save_image(Path("scans", train if n < 6 else test, "ab"[n % 2], f"{n}.png"), make_random_image(n))
    dataset = load_test_data("scans")
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("a", "b"), 6, 4)


def test_classes_may_have_splits_word_in_their_names():
    for n in range(10):
        save_image(
            Path("scans", ("bullet_train", "test_tube", "cat")[n % 3], f"{n}.png"), make_random_image(n)
        )
    assert load_test_data("scans").classes == ("bullet_train", "cat", "test_tube")


@pytest.mark.parametrize("folder", ["test", "test/unknown"])
def test_test_directory_without_labels_is_left_out(folder):
    write_tree("train/{label}")
    save_image(Path("scans", folder, "0.png"), make_random_image(99))
    dataset = load_test_data("scans")
    assert (dataset.classes, len(dataset.images), dataset.split.has_own_test) == (
        ("cyst", "solid"),
        48,
        False,
    )


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("{}/s ({}).png", "{}/s ({})_mask.png"),
        ("{}/{}.png", "{}/{}_1.png"),
        ("{}/{}_img.png", "{}/{}_seg.png"),
        ("{}/images/{}.png", "{}/masks/{}.png"),
    ],
)
def test_masks_beside_scans_are_not_samples(scan, mask):
    for n in range(12):
        save_image(Path("scans", scan.format("ab"[n % 2], n)), make_random_image(n, (16, 16)))
        save_image(Path("scans", mask.format("ab"[n % 2], n)), np.tri(16, k=n - 6, dtype=np.uint8) * 255)
    expected = {str(Path("scans", scan.format("ab"[n % 2], n)).absolute()) for n in range(12)}
    assert {row["file"] for row in list_rows("scans")} == expected
    assert len(list_rows("scans", keep_masks=True, layout="class")) == 24


def test_photographs_of_masks_and_second_views_are_samples():
    for n in range(12):
        save_image(Path("scans", ("mask", "no_mask")[n % 2], f"{n // 2}.png"), make_random_image(n, (16, 16)))
        save_image(
            Path("scans", ("mask", "no_mask")[n % 2], f"{n // 2}_1.png"), make_random_image(50 + n, (16, 16))
        )
    assert len(list_rows("scans")) == 24


def test_grades_at_each_site_are_not_patients():
    for n in range(30):
        save_image(Path("scans", ("east", "west")[n % 2], str(n % 5), f"{n}.png"), make_random_image(n))
    with pytest.raises(UsageError, match="--layout site/class"):
        load_test_data("scans")


@pytest.mark.parametrize(
    ("table", "heading", "rows", "message"),
    [
        ("side.csv", "sex", 48, "--label-column"),
        ("submission.csv", "label", 10, "lists 10 images"),
        ("meta/labels.csv", "label", 48, "may hold the labels"),
    ],
)
def test_table_among_class_directories_must_hold_labels(table, heading, rows, message):
    write_tree("{label}")
    files = sorted(Path("scans").rglob("*.png"))[:rows]
    Path("scans", table).parent.mkdir(exist_ok=True)
    Path("scans", table).write_text(
        f"file,{heading}\n" + "".join(f"{f.name},{'FM'[n % 2]}\n" for n, f in enumerate(files))
    )
    with pytest.raises(UsageError, match=message):
        load_test_data("scans")
    assert load_test_data("scans", layout="auto").classes == ("cyst", "solid")


def test_table_does_not_hide_splits_and_patients_in_its_paths():
    write_tree("{split}/{label}/{own}")
    files = sorted(Path("scans").rglob("*.png"))
    Path("list.csv").write_text("path,label\n" + "".join(f"{file},{file.parts[2]}\n" for file in files))
    assert list_rows("list.csv") == list_rows("scans")


def test_directory_of_masks_is_no_class():
    write_tree("{label}")
    for n in range(9):
        save_image(Path(f"scans/cyst_mask/{n}.png"), np.tri(8, k=n - 4, dtype=np.uint8) * 255)
    assert load_test_data("scans").classes == ("cyst", "solid")
