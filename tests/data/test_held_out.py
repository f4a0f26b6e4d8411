"""No image is scored that the model has seen."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    QUICK,
    list_rows,
    load_test_data,
    make_linear_model,
    make_random_image,
    make_smooth_image,
    save_image,
    write_study,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import fedtemper
from fedtemper import UsageError
from fedtemper.cli import main
from fedtemper.data.dataset import SampleFingerprints, Split
from fedtemper.data.deduplication import compute_image_hashes, find_near_duplicates
from fedtemper.data.signatures import compute_harmonics, compute_signatures
from fedtemper.data.splitting import select_holdout_groups

TINY = QUICK | {"model": make_linear_model, "clients": 1, "attacks": "fgsm", "rounds": 1, "image_size": 8}


def make_random_hashes(rng, count):
    return rng.integers(-(2**63), 2**63 - 1, count)


@given(st.integers(0, 99))
def test_duplicates_and_patients_stay_in_one_split(seed):
    rng = np.random.default_rng(seed)
    labels, hashes = rng.integers(3, size=300), rng.choice(make_random_hashes(rng, 3000), 300)
    patients = rng.integers(150, size=300)  # 0 is nobody
    groups = SampleFingerprints(hashes, np.ones((300, 1)), patients[None]).compute_groups()
    held = select_holdout_groups(labels, groups, hashes, 0.2, np.ones(300, bool))
    assert not set(hashes[held]) & set(hashes[~held])
    assert set(patients[held]) & set(patients[~held]) <= {0}
    assert len(set(groups[held])) / len(set(groups)) == pytest.approx(0.2, abs=0.02)
    assert set(labels[held]) == set(labels[~held]) == {0, 1, 2}


def test_each_patient_is_equally_likely_to_be_held_out():
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(60), [20] * 10 + [1] * 50)
    draws = [
        select_holdout_groups(patients % 2, patients, make_random_hashes(rng, 250), 0.2, np.ones(250, bool))
        for _ in range(300)
    ]
    assert (np.mean(draws, 0)[:200].mean(), np.mean(draws, 0)[200:].mean()) == pytest.approx(
        (0.2, 0.2), abs=0.02
    )


@pytest.mark.parametrize(
    "heading",
    [
        "Participant ID",
        "Subject No",
        "PatientNr",
        "Pat. ID",
        "anon_patient_id",
        "Patient Name",
        "Case #",
        "Patient MRN",
        "de-id patient",
        "Hospital Number",
        "case_submitter_id",
        "slide",
    ],
)
def test_any_ordinary_heading_names_patient(heading):
    table = Path(write_study())
    table.write_text(table.read_text().replace(",P", ",70,").replace("patient", f"Patient Age,{heading}"))
    assert [row["patient"] for row in list_rows(table)] == [
        Path(row["file"]).name.split("-")[0] for row in list_rows(table)
    ]


def test_blank_patient_requires_flag_and_may_mean_one_above():
    table = Path(write_study())
    filled = list_rows(table)
    lines = table.read_text().splitlines()
    table.write_text(
        "\n".join(
            line if n < 1 or "-0.png" in line else line.rpartition("P")[0] for n, line in enumerate(lines)
        )
    )
    with pytest.raises(UsageError, match="--blank-patients above"):
        load_test_data(table)
    assert list_rows(table, blank_patients="above") == filled


def test_patients_are_known_from_file_names():
    for n in range(40):
        save_image(Path(f"scans/{n // 4 % 2}/person{n // 4}_view_{n}.png"), make_random_image(n))
    tested = [row["patient"] for row in list_rows("scans") if row["split"] == "test"]
    assert (len(tested), len(set(tested))) == (8, 2)


def recompress_image(pixels, scale, quality):
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.resize((round(image.width * scale),) * 2, Image.BILINEAR).save(content, "JPEG", quality=quality)
    return np.asarray(Image.open(content))


def test_resaved_and_rescaled_duplicates_stay_in_one_split():
    for n in range(60):
        save_image(Path(f"scans/{n % 2}/{n}-original.png"), make_smooth_image(n))
        for k, (scale, quality) in enumerate([(1, 50), (0.5, 90), (2.3, 70)][: n % 4]):
            save_image(
                Path(f"scans/{n % 2}/{n}-{k}.png"),
                np.dstack([recompress_image(make_smooth_image(n), scale, quality)] * 3),
            )
    rows = list_rows("scans")
    assert len({(Path(row["file"]).name.split("-")[0], row["split"]) for row in rows}) == 60
    assert len({Path(row["file"]).name.split("-")[0] for row in rows if row["split"] == "test"}) == 12


def test_copies_of_unequal_quality_are_duplicates():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(60, 60)))[0].astype(np.float32)
    distances = np.array([0, 0.13, 0.3, 0.48, 0.49, 0.54, 0.6, 0.6], np.float32)  # as in ultrasound scans
    signatures = basis[-1] + distances[:, None] * basis[: len(distances)]
    pairs = find_near_duplicates(signatures, np.arange(len(distances)), distances == 0)
    assert pairs.T.tolist() == [[0, 1]]


def test_similar_digits_are_not_duplicates():
    digits = load_digits()
    ones = (digits.images[digits.target == 1, ..., None] * 15).astype(np.uint8)
    pairs = find_near_duplicates(
        compute_signatures(compute_harmonics(ones)), compute_image_hashes(ones), np.ones(len(ones), bool)
    )
    assert len(np.unique(pairs)) <= 0.03 * len(ones)


def test_class_whose_images_all_look_alike_can_be_split():
    images = np.stack(
        [make_smooth_image(n % 2) // 2 + make_random_image(n, (48, 48)) // 16 for n in range(20)]
    )
    assert len(load_test_data((images, [0, 1] * 10)).test) == 4


def test_inspect_lists_every_image(capsys):
    table = Path(write_study())
    table.write_text(table.read_text().replace("P0", "=P0"))
    assert main(["inspect", str(table), "--list"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (list(rows[0]), len(rows)) == (["file", "label", "site", "patient", "split"], 44)
    assert (Path(rows[0]["file"]).name, rows[0]["label"], rows[0]["patient"]) == ("0-0.png", "0", "'=P0")


def test_overlap_in_given_split_is_left_out_of_metrics_and_counted():
    images, labels = np.stack([make_smooth_image(n) for n in range(50)]), np.arange(50) % 3
    test = np.concatenate(
        [images[:4], [recompress_image(image, 1, 60) for image in images[4:9]], images[40:]]
    )
    data = {"train": (images[:40], labels[:40]), "test": (test, np.r_[labels[:9], labels[40:]])}
    run = fedtemper.train(**TINY, data=data)
    for result in (run.result, fedtemper.evaluate(run, data=data, model=make_linear_model, attacks="fgsm")):
        assert (result["samples"]["natural"], result["left_out"]) == (10, 9)
        assert result["warnings"]["overlap"].startswith("9 images are left out")


def test_resaved_training_images_in_other_data_are_left_out():
    images, labels = np.stack([make_smooth_image(n) for n in range(50)]), np.arange(50) % 3
    run = fedtemper.train(**TINY, data=(images, labels))
    exported = np.stack([recompress_image(image, 1.5, 70) for image in images])
    result = fedtemper.evaluate(run, data=(exported, labels), model=make_linear_model, attacks="fgsm")
    assert (result["samples"]["natural"], result["left_out"]) == (run.result["samples"]["natural"], 41)


def test_retraining_keeps_all_earlier_training_patients_out_of_its_test_split():
    def patients(run, split):
        rows = list_rows("study/labels.csv")
        return {rows[n]["patient"] for n in getattr(Split.load(run.split_file), split)}

    run = fedtemper.train(**TINY, data=write_study(range(36)))
    trained = patients(run, "train")
    for month, later in enumerate((range(24, 60), range(72)), 1):
        write_study(later)
        for path in Path("study").glob("*.png"):  # new images of the same patients
            save_image(path, make_random_image(hash((month, *map(int, path.stem.split("-")))) % 2**32))
        run = fedtemper.train(**TINY, data="study/labels.csv", init=run)
        assert len(patients(run, "test")) >= 3
        assert not patients(run, "test") & trained
        trained |= patients(run, "train")
    assert run.result["patients"] == len(patients(run, "test"))


def test_run_reloads_its_stored_split(monkeypatch):
    run = fedtemper.train(**TINY, data=write_study())
    monkeypatch.setattr("fedtemper.data.assemble.select_holdout_groups", None)
    assert (
        fedtemper.evaluate(run, model=make_linear_model, attacks="fgsm")["confusion"]
        == run.result["confusion"]
    )


def test_pattern_names_patient_in_files_name():
    for n in range(40):
        save_image(Path(f"scans/{n // 4 % 2}/CNV-{n // 4}-{n}.png"), make_random_image(n))
    tested = [
        row["patient"] for row in list_rows("scans", patient_pattern=r"-(\d+)-") if row["split"] == "test"
    ]
    assert (len(tested), len(set(tested))) == (8, 2)


def test_array_of_patients_is_used():
    patients = np.arange(40) // 4
    dataset = load_test_data(
        {"images": make_random_image(0, (40, 8, 8)), "labels": patients % 2, "patient_id": patients}
    )
    assert (len(dataset.test), len(set(patients[dataset.split.test]))) == (8, 2)


def test_new_images_of_training_patient_are_excluded_or_warned_of():
    run = fedtemper.train(**TINY, data=write_study())
    patient = next(row["patient"] for row in list_rows("study/labels.csv") if row["split"] == "train")
    new = {"images": make_random_image(9, (6, 8, 8)), "labels": [0, 1, 2] * 2}
    with pytest.raises(UsageError, match="or on its patient"):
        fedtemper.evaluate(run, model=make_linear_model, data=new | {"patients": [patient] * 6})
    assert (
        "unchecked" in fedtemper.evaluate(run, model=make_linear_model, data=new, attacks="fgsm")["warnings"]
    )


def test_loaded_model_is_not_tested_on_its_training_images():
    images, labels = make_random_image(0, (90, 8, 8)), np.arange(90) % 3
    run = fedtemper.train(
        **TINY, data={"train": (images[:60], labels[:60]), "test": (images[60:], labels[60:])}
    )
    result = fedtemper.evaluate(
        fedtemper.load_model(run, model=make_linear_model), data=(images, labels), test_fraction=0.5
    )
    assert result["samples"]["natural"] == 30
