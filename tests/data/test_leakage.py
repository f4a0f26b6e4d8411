"""Images of one source never fall on both sides of a split."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import (
    QUICK,
    list_rows,
    load_test_data,
    make_linear_model,
    make_random_image,
    make_smooth_image,
    save_image,
)
from PIL import Image

import fedtemper
from fedtemper import UsageError
from fedtemper.data.file_stems import find_common_stems

SETTINGS = QUICK | {"model": make_linear_model, "clients": 1, "attacks": "fgsm", "rounds": 1, "image_size": 8}
TRANSFORMS = {
    **{method.name: lambda image, method=method: image.transpose(method) for method in Image.Transpose},
    "ROTATE_12": lambda image: image.rotate(12, Image.BILINEAR),
    "ROTATE_137": lambda image: image.rotate(137, Image.BICUBIC, fillcolor=255),
    "STRETCH_AND_FLIP": lambda image: image.resize((60, 40)).transpose(Image.Transpose.FLIP_TOP_BOTTOM),
}


def compute_hash(*parts):
    return hashlib.md5(repr(parts).encode()).hexdigest()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformed_training_images_are_left_out(name):
    train = [make_smooth_image(seed) for seed in range(60)]
    test = [np.asarray(TRANSFORMS[name](Image.fromarray(make_smooth_image(seed)))) for seed in range(40, 80)]
    dataset = load_test_data({"train": (train, [0, 1] * 30), "test": (test, [0, 1] * 20)}, validation=0)
    assert dataset.split.test.tolist() == list(range(80, 100))


@pytest.mark.parametrize(
    "make_name",
    [
        lambda source, index: f"scan{source}_jpg.rf.{compute_hash(source, index)}.jpg",
        lambda source, index: f"IM-{source:04}-{index:04}.jpeg",
        lambda source, index: f"CNV-{1016042 + source}-{index}.jpeg",
        lambda source, index: f"{source}_{('left', 'right', 'left_2', 'right_2')[index]}.png",
        lambda source, index: f"{source:03}{('L', 'R', 'OD', 'OS')[index]}.png",
        lambda source, index: f"{('', 'flip_', 'rot90_', 'Copy of ')[index]}img{source}.png",
        lambda source, index: f"ISIC_{source:07}{('', ' (2)', '_aug1', ' - Copy')[index]}.png",
        lambda source, index: f"{chr(97 + source % 26)}name{chr(97 + source // 26)}_view{index}.png",
    ],
)
def test_stems_group_files_by_source(make_name):
    files = [f"scans/{source % 2}/{make_name(source, index)}" for source in range(30) for index in range(4)]
    stems = find_common_stems(files, [[path.split("/")[1] for path in files]])
    assert stems == [stem for stem in dict.fromkeys(stems) for _ in range(4)]


@pytest.mark.parametrize(
    "make_name",
    [
        lambda label, index: f"{index}.png",
        lambda label, index: f"class{label}_{index}.png",
        lambda label, index: f"{label}_{index}.png",
        lambda label, index: f"img_{40 * label + index}.png",
        lambda label, index: f"benign ({index}).png",
        lambda label, index: f"{compute_hash(label, index)}.png",
        lambda label, index: f"site{index % 20}_{40 * label + index}.png",
        lambda label, index: f"sub{chr(97 + label)}{chr(97 + index % 4)}_s_{index:06}.png",
        lambda label, index: f"Scan 2021-03-{index % 28 + 1:02} at 10.{label:02}.{index:02}.png",
    ],
)
def test_counters_classes_and_dates_are_not_stems(make_name):
    files = [f"scans/{label}/{make_name(label, index)}" for label in range(12) for index in range(40)]
    assert find_common_stems(files, [[path.split("/")[1] for path in files]]) is None


def test_both_eyes_stay_in_one_split_across_classes():
    for index in range(80):
        save_image(
            Path(f"scans/{index % 3}/{index // 2}_{('left', 'right')[index % 2]}.png"),
            make_random_image(index),
        )
    assert len({(Path(row["file"]).name.split("_")[0], row["split"]) for row in list_rows("scans")}) == 40


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
@pytest.mark.parametrize("cell", [None, "=MID(A{row},5,4)", 0, "ANONYMOUS"])
def test_uninformative_patient_column_is_rejected(cell, suffix):
    rows, workbook = [["File", "Diagnosis", "Patient ID"]], openpyxl.Workbook()
    for index in range(20):
        save_image(Path(f"{index}.png"), make_random_image(index))
        rows.append([f"{index}.png", index % 2, cell and cell.format(row=index + 2)])
    for row in rows:
        workbook.active.append(row)
    workbook.save("labels.xlsx")
    Path("labels.csv").write_text(
        "\n".join(";".join("" if c is None else str(c) for c in row) for row in rows)
    )
    with pytest.raises(UsageError, match=r"patient column.*--no-patients"):
        load_test_data(f"labels.{suffix}")
    assert len(load_test_data(f"labels.{suffix}", patients=False).test) == 4


def test_validation_images_are_not_test_images():
    images, labels = make_random_image(0, (60, 8, 8)), np.arange(60) % 2
    splits = {"train": slice(40), "val": slice(40, 50), "test": slice(44, 60)}
    dataset = load_test_data({name: (images[rows], labels[rows]) for name, rows in splits.items()})
    assert (len(dataset.validation), len(dataset.test), dataset.split.left_out) == (10, 10, {"test": 6})


def test_evaluation_does_not_depend_on_cache(monkeypatch):
    def evaluate_without_cache():
        shutil.rmtree(os.environ["FEDTEMPER_CACHE"])
        return fedtemper.evaluate(
            run, data="resaved", model=make_linear_model, attacks="fgsm", progress=False
        )

    monkeypatch.setenv("FEDTEMPER_CACHE", str(Path("cache").absolute()))
    for index in range(60):
        save_image(Path(f"scans/{index % 2}/{index}.png"), make_smooth_image(index))
        save_image(Path(f"resaved/{index % 2}/{index}.jpg"), make_smooth_image(index))
    run = fedtemper.train(**SETTINGS, data="scans")
    result = evaluate_without_cache()
    assert result["samples"]["natural"] == run.result["samples"]["natural"] == 12
    assert "unchecked" not in result["warnings"]
    shutil.rmtree("scans")
    assert "only exact duplicates" in evaluate_without_cache()["warnings"]["unchecked"]
