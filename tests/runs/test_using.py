import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import QUICK, load_test_data, make_linear_model, make_random_image, save_image
from torch import nn

import fedtemper
from fedtemper import UsageError, comparison
from fedtemper.workflows import auto_settings


def test_predict_reads_files_as_training_did():
    for n in range(20):
        save_image(
            Path("scans", "ab"[n % 2], f"{n}.png"),
            make_random_image(n, (20 + n, 30)).astype(np.uint16) * (8 + n % 2 * 8),
        )
    run = fedtemper.train(**QUICK, data="scans", clients=1, image_size=12)
    expected = fedtemper.load_model(run)(
        load_test_data("scans", image_size=12).train.store[:1].float().permute(0, 3, 1, 2)
    )
    rows = fedtemper.predict(run, "scans/a")  # darker than the whole set, so its own window would differ
    assert [Path(row["file"]).name for row in rows] == [f"{n}.png" for n in range(0, 20, 2)]
    assert list(rows[0]["probabilities"].values()) == pytest.approx(expected.softmax(1)[0].tolist(), abs=1e-5)
    save_image(Path("bright.png"), make_random_image(0).astype(np.uint16) * 256)
    with pytest.raises(UsageError, match="ended at 4095"):
        fedtemper.predict(run, "bright.png")


def test_predict_rejects_high_bit_depth_images_for_8_bit_model(digits_run):
    save_image(Path("deep.png"), make_random_image(0).astype(np.uint16) * 16)
    with pytest.raises(UsageError, match="--window"):
        fedtemper.predict(digits_run, "deep.png")
    assert len(fedtemper.predict(digits_run, "deep.png", window="0,4095")) == 1


def test_gears_logit_scale_is_in_saved_model():
    model = fedtemper.load_model(fedtemper.train(**QUICK, recipe="gear", attack_steps=1))
    images = torch.rand(2, 1, 8, 8)
    assert not model.training
    torch.testing.assert_close(model(images), 10 * model.network(images))


def test_onnx_agrees_at_any_batch_size_and_holds_no_paths(digits_run):
    path = fedtemper.export(digits_run, out="model.onnx")
    session, images = onnxruntime.InferenceSession(path), load_test_data("digits").test.get_pixels()
    expected = fedtemper.load_model(digits_run)(images).detach()
    np.testing.assert_allclose(
        session.run(None, {"images": images.contiguous().numpy()})[0], expected, atol=1e-3
    )
    assert session.get_modelmeta().custom_metadata_map["classes"].startswith('["0", "1"')
    assert b".py" not in path.read_bytes().replace(b".pyt", b"")


def test_compare_shares_partitions_adds_references_and_skips_finished_runs():
    options = QUICK | {
        "recipes": "fedavg,temper",
        "seeds": [0, 1],
        "clients": 2,
        "train_samples": 100,
        "out": "study",
    }
    rows = fedtemper.compare(**options)["rows"]
    runs = [fedtemper.Run(path) for path in sorted(Path("study").glob("*-seed*"))]
    assert runs[0].info["class_counts"] == runs[2].info["class_counts"] != runs[1].info["class_counts"]
    naturals = [run.result["natural"] for run in runs[2:]]
    assert (rows[1]["mean"]["natural"], rows[1]["spread"]["natural"]) == pytest.approx(
        (np.mean(naturals), np.std(naturals, ddof=1))
    )

    written = runs[2].result_file.stat().st_mtime_ns
    rows = fedtemper.compare(**options | {"recipes": "temper", "seeds": [0], "references": "alone,pooled"})[
        "rows"
    ]
    assert runs[2].result_file.stat().st_mtime_ns == written
    expected = [("temper", "1"), ("temper, each site alone", "2"), ("temper, all data pooled", "1")]
    table = csv.DictReader(Path("study/results.csv").read_text().splitlines())
    assert [(row["label"], row["runs"]) for row in table] == expected
    assert "| temper, all data pooled | 1 |" in Path("study/results.md").read_text()


def test_compare_continues_past_run_that_diverges():
    options = QUICK | {"recipe": "fedavg", "model": "mcmahan", "vary": {"learning_rate": [0.01, 1e9]}}
    assert [(row["runs"], row["diverged"]) for row in fedtemper.compare(**options)["rows"]] == [
        (1, 0),
        (0, 1),
    ]


def test_compare_rejects_bad_variant_before_it_trains_any():
    with pytest.raises(UsageError, match="--class-balance needs"):
        fedtemper.compare(**QUICK, recipes="temper,fedavg", class_balance=0.5, out="study")
    assert not list(Path("study").glob("*-seed*"))


def test_compare_does_not_take_one_modules_run_for_anothers():
    for model in (make_linear_model(10), nn.Sequential(nn.Flatten(), nn.Linear(64, 10))):
        fedtemper.compare(**QUICK | {"model": model}, out="study")
    assert len(list(Path("study").glob("*-seed*"))) == 2


def test_site_alone_gets_model_that_suits_whole_federation(monkeypatch):
    monkeypatch.setattr(comparison, "count_available_cores", lambda: 1)
    monkeypatch.setattr(
        auto_settings, "choose_tempernet", lambda _, images: "tempernet-small" if images > 150 else "cnn"
    )
    overrides = QUICK | {"model": "auto", "rounds": 1, "train_samples": 200, "clients": 2, "partition": "iid"}
    out = fedtemper.compare(**overrides, references="alone")["out"]
    models = [fedtemper.Run(path.parent).settings.model for path in out.glob("*/config.toml")]
    assert models == ["tempernet-small"] * 3
