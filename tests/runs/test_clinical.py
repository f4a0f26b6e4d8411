"""A model for a rare finding, from a manifest to its predictions, report and card."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import (
    InProcessTransport,
    deploy,
    load_test_data,
    make_counts,
    make_linear_model,
    make_random_image,
    make_site_handler,
    save_image,
)
from sklearn.metrics import log_loss, roc_auc_score

import fedtemper
from fedtemper import UsageError
from fedtemper.attacks.threat import ThreatModel
from fedtemper.cli import main
from fedtemper.config.arguments import UserCode
from fedtemper.data.dataset import Split
from fedtemper.evaluation.result import build_evaluation_result, list_curve_radii
from fedtemper.metrics.counts import WeightedAccuracy
from fedtemper.tensors import read_tensors
from fedtemper.workflows.calibrating import keep_if_best
from fedtemper.workflows.experiment import load_experiment

SITES = ("east", "north", "south")
SETTINGS = {"model": "mcmahan", "rounds": 12, "attacks": "bim", "epsilon": 0.03, "threads": 1, "workers": 1}
OWN = {"near_copies": False, "subgroups": "Sex,Age"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Eights are the lesions."""
    directory, digits, rows = tmp_path_factory.mktemp("study"), load_test_data("digits").images, []
    for n, (image, label) in enumerate(zip(digits.get_pixels(), digits.labels.tolist(), strict=True)):
        save_image(directory / f"{n}.png", (image[0] * 255).byte().numpy())
        person = n // 3
        cells = (
            f"{n}.png",
            "lesion" if label == 8 else "normal",
            SITES[person % 3],
            person,
            "Ff M"[person % 4],
        )
        rows.append([*cells, 20 + person % 50, "test" if person % 5 == 0 else "train"])
    for name in ("all", *SITES):
        with (directory / f"{name}.csv").open("w") as file:
            local = [row for row in rows if name in ("all", row[2])]
            csv.writer(file).writerows([["file", "label", "site", "patient", "Sex", "Age", "split"], *local])
    return directory


@pytest.fixture(scope="module")
def run(study):
    return fedtemper.train(
        data=study / "all.csv", partition="by-site", out=study / "run", progress=False, **SETTINGS | OWN
    )


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_metrics_match_predictions_csv(run):
    rows, result = read_rows(run.predictions_file), run.result
    is_case, stated = [row["label"] == "lesion" for row in rows], [float(row["p(lesion)"]) for row in rows]
    missed = sum(row["label"] == "lesion" != row["class"] for row in rows)
    assert (result["operating_point"], result["detection"]["missed"]) == ("balanced", missed)
    assert result["auroc"] == pytest.approx(roc_auc_score(is_case, stated), abs=1e-4)
    assert result["log_loss"] == pytest.approx(log_loss(is_case, stated), abs=1e-4)
    assert result["baseline"] == pytest.approx(1 - np.mean(is_case))
    assert result["robust"]["worst"] == pytest.approx(np.mean([row["robust"] == "yes" for row in rows]))
    assert result["detection"]["sensitivity"]["value"] > 0.8 and result["calibration_error"] < 0.1
    assert [row["name"] for row in result["subgroups"]["Sex"]] == ["(unknown)", "F", "M"]
    assert [row["name"] for row in result["subgroups"]["Age"]][:2] == ["20 to 29", "30 to 39"]
    report = fedtemper.write_report(run).read_text()
    assert all(text in report for text in (f"It misses {missed} of", "ROC", "Reliability", "PPV", "30 to 39"))
    assert ".png" not in report


@pytest.mark.parametrize("point", [None, "specificity=0.99"])
def test_predict_module_and_onnx_agree(run, study, point):
    rows = fedtemper.predict(run, study / "east.csv", operating_point=point, progress=False)
    pixels = load_test_data(study / "east.csv", near_copies=False).images.get_pixels()
    model = fedtemper.load_model(run, operating_point=point)
    path = fedtemper.export(run, out="model.onnx", operating_point=point)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"images": pixels.numpy()})
    predictions = [model.classes.index(row["class"]) for row in rows]
    assert predictions == logits.argmax(1).tolist() == model(pixels).argmax(1).tolist()
    assert rows[0]["probabilities"] == pytest.approx(
        fedtemper.predict(run, rows[0]["file"])[0]["probabilities"], abs=1e-5
    )
    card = Path("model.card.md").read_text()
    assert ("a specificity of 99%" in card and "None yet" in card) if point else "It misses" in card


def test_another_operating_point_changes_answers_and_not_summary(run):
    strict = fedtemper.evaluate(
        run, operating_point="specificity=99%", attacks="fgsm", prevalence=0.01, progress=False
    )
    assert strict["detection"]["false_alarms"] < run.result["detection"]["false_alarms"]
    assert strict["log_loss"] == pytest.approx(run.result["log_loss"], abs=1e-5)
    report = fedtemper.write_report(run).read_text()
    assert "PPV at 1.0% prevalence" in report
    assert f"wrongly flags {run.result['detection']['false_alarms']} of" in report.partition("<h2>")[0]


def test_outside_data_is_reported_without_training_or_validation_images(run, study):
    result = fedtemper.evaluate(
        run, data=study / "north.csv", split="all", attacks="fgsm", near_copies=False, progress=False
    )
    assert result["samples"]["natural"] == run.result["per_client"][1]["natural"]["samples"]
    assert "on north.csv" in fedtemper.write_report(run).read_text()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_predict_answers_every_row_of_list_that_lies_elsewhere(run, study, suffix):
    names, book = ["9998", "9999", "0", "1"], openpyxl.Workbook()
    for name in names:
        book.active.append([name])
    book.save("list.xlsx")
    Path("list.csv").write_text("\n".join(names))
    pq.write_table(pa.table({"picture": names}), "list.parquet")
    rows = fedtemper.predict(run, f"list.{suffix}", data_dir=study, progress=False)
    assert [Path(row["file"]).stem for row in rows] == names
    assert [row["class"] is None for row in rows] == [True, True, False, False]


def test_predict_marks_white_square_and_continues_past_bad_files(run, study, capsys):
    save_image(Path("white.png"), np.full((8, 8), 255, np.uint8))
    Path("cut.png").write_bytes((study / "0.png").read_bytes()[:60])
    Path("list.csv").write_text(f"Image,Note\nwhite.png,a\ncut.png,b\nmissing.png,c\n{study}/0.png,d\n")
    assert main(["predict", str(run.path), "list.csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(row["unfamiliar"], bool(row["class"]), bool(row["error"])) for row in rows] == [
        ("yes", True, False),
        ("", False, True),
        ("", False, True),
        ("no", True, False),
    ]


def test_deployment_calibrates_from_sums_as_simulation_does(run, study):
    transport = InProcessTransport(
        {name: make_site_handler(study / f"{name}.csv", name, **OWN) for name in SITES}
    )
    deployed = deploy(transport, **SETTINGS)
    assert deployed.model_file.read_bytes() == run.model_file.read_bytes()
    first, right = (json.loads(item.calibration_file.read_text()) for item in (fedtemper.Run("east"), run))
    assert first["decision"] == right["decision"]
    assert first["familiarity"]["threshold"] == pytest.approx(right["familiarity"]["threshold"])
    for key in ("confusion", "baseline"):
        assert deployed.result[key] == run.result[key]
    for key in ("positive", "missed", "false_alarms", "prevalence"):
        assert deployed.result["detection"][key] == run.result["detection"][key]
    for key in ("sensitivity", "specificity", "ppv", "npv"):  # their intervals use the pooled design effect
        assert deployed.result["detection"][key]["value"] == run.result["detection"][key]["value"]
    for key in ("auroc", "log_loss", "calibration_error"):
        assert deployed.result[key] == pytest.approx(run.result[key], abs=1e-3)
    assert [row["natural"]["value"] for row in deployed.result["subgroups"]["Age"]] == [
        row["natural"]["value"] for row in run.result["subgroups"]["Age"]
    ]
    assert not deployed.predictions_file.exists()
    assert len(read_rows(Path("east/predictions.csv"))) == run.result["per_client"][0]["natural"]["samples"]


def test_test_labels_do_not_affect_model():
    digits = load_test_data("digits")
    train, test = (digits.train.get_stored(), digits.train.labels % 2), digits.test.get_stored()
    runs = [
        fedtemper.train(
            data={"train": train, "test": (test, labels)}, progress=False, **SETTINGS | {"rounds": 4}
        )
        for labels in (digits.test.labels % 2, 1 - digits.test.labels % 2)
    ]
    assert runs[0].calibration_file.read_bytes() == runs[1].calibration_file.read_bytes()


def test_later_round_that_is_clearly_worse_is_not_kept(run):
    experiment, directory, labels = (
        load_experiment(run, UserCode()),
        fedtemper.Run("."),
        torch.arange(400) % 2,
    )
    for round_number, errors in ((2, 30), (5, 40), (8, 42), (12, 120)):
        predictions = torch.where(torch.arange(400) < errors, 1 - labels, labels)
        keep_if_best(
            directory,
            experiment.spec,
            experiment.create_trainer(),
            make_counts(predictions, labels),
            round_number,
        )
    assert read_tensors(directory.best_file)[1]["round"] == 8


def test_folds_test_every_patient_once_and_model_trains_on_all(study):
    run = fedtemper.train(
        data=study / "east.csv", folds=3, progress=False, near_copies=False, **SETTINGS | {"rounds": 4}
    )
    tested = [
        [Path(row["file"]).stem for row in read_rows(path)]
        for path in run.path.glob("folds/*/predictions.csv")
    ]
    patients = [{int(name) // 3 for name in fold} for fold in tested]
    assert sum(map(len, patients)) == len(set.union(*patients)) == run.result["patients"] == 200
    assert len(read_rows(run.predictions_file)) == run.result["samples"]["natural"] == 600
    assert (
        sum(run.info["clients"].values()) > 450 and "Over 3 folds" in fedtemper.write_report(run).read_text()
    )
    natural = run.result["natural"]
    run.result_file.unlink()
    assert fedtemper.resume(run, progress=False).result["natural"] == natural


def test_compare_names_winner_only_if_interval_supports_it():
    def verdict(**vary):
        options = {
            "model": make_linear_model(10),
            "epsilon": 0,
            "recipe": "fedavg",
            "partition": "iid",
            "rounds": 5,
        }
        return fedtemper.compare(vary=vary, progress=False, attacks="fgsm", **options)["verdict"]

    assert "cannot be told apart" in verdict(learning_rate=[0.1, 0.101])
    assert "the most accurate is fedavg learning_rate=0.1 " in verdict(learning_rate=[0.1, 0.001])


def test_epsilon_that_is_too_large_is_named_with_one_that_works():
    labels, threat = (torch.arange(100) < 43).long(), ThreatModel(8 / 255)
    retained = dict(zip(list_curve_radii(threat), (100, 90, 70, 50, 31, 10, 0, 0), strict=True))
    counts = replace(
        make_counts(labels, labels),
        curve=[WeightedAccuracy(hits, 100, 100, 100) for hits in retained.values()],
    )
    assert "epsilon" not in build_evaluation_result(counts, ("a", "b"), threat)["warnings"]
    counts.attacked["worst"] = WeightedAccuracy(31, 100, 100, 100)
    assert (
        "train with --epsilon 2/255"
        in build_evaluation_result(counts, ("a", "b"), threat)["warnings"]["epsilon"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"operating_point": "sensitivity=95"}, "between 0 and 1"),
        ({"operating_point": "balanced", "validation": 0}, "needs validation images"),
        ({"subgroups": "Sxe"}, "no column Sxe"),
        ({"subgroups": "file"}, "would name single patients"),
        ({"positive_class": "lesoin"}, "Did you mean lesion"),
    ],
)
def test_invalid_settings_are_rejected_before_training(study, settings, message):
    with pytest.raises(UsageError, match=message):
        fedtemper.train(data=study / "east.csv", near_copies=False, progress=False, **settings)


def make_tiny_data(count, names=("melanoma", "nevus")):
    return make_random_image(0, (count, 8, 8)), [names[n % len(names)] for n in range(count)]


TINY = SETTINGS | {"rounds": 2, "clients": 2, "partition": "iid", "near_copies": False, "progress": False}


def test_uncalibrated_folds_give_warning():
    for count in (44, 60):
        assert (
            "uncalibrated" in fedtemper.train(data=make_tiny_data(count), folds=3, **TINY).result["warnings"]
        )


def test_unidentified_positive_class_reports_recall_by_name():
    run = fedtemper.train(data=make_tiny_data(200), **TINY)
    assert run.result["detection"] is None and "positive-class" in run.result["warnings"]
    assert all(
        f"Recall of class {name}" in fedtemper.write_report(run).read_text() for name in ("melanoma", "nevus")
    )
    later = {"operating_point": "sensitivity=0.99", "positive_class": "melanoma"}
    result = fedtemper.evaluate(run, data=make_tiny_data(200), attacks="fgsm", progress=False, **later)
    assert result["detection"]["positive"] == "melanoma" and "positive-class" not in result["warnings"]
    assert "99% needs 99" in fedtemper.export(run, **later).with_suffix(".card.md").read_text()


def test_images_that_chose_starting_model_are_never_tested_on():
    first = fedtemper.train(data=make_tiny_data(200), **TINY)
    second = fedtemper.train(data=make_tiny_data(200), init=first, calibrate=False, test_fraction=0.4, **TINY)
    before, after = (Split.load(run.split_file) for run in (first, second))
    assert len(before.validation) and set(after.test) == set(before.test)


def test_settings_that_fail_in_fold_alone_leave_no_directory():
    with pytest.raises(UsageError, match="or fewer"):
        fedtemper.train(data=make_tiny_data(70), folds=2, out="run", near_copies=False, progress=False)
    assert not Path("run").exists()
