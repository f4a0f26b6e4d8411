"""Run directories that a release wrote. Never regenerate one: add the next beside it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    load_test_data,
    make_linear_model,
    make_random_image,
    save_image,
    write_bounding_box_manifest,
    write_study,
)

import fedtemper
from fedtemper.config.recipes import MODELS
from fedtemper.config.resolve import import_object
from fedtemper.runs.migrations import FORMAT_VERSION
from fedtemper.storage import write_json

DATA = (make_random_image(0, (60, 8, 8)), [0, 1, 2] * 20)


# Each released network's answer to a fixed grey and colour image, with fixed weights.
ANSWERS = {
    "tempernet-private": [-1.196528, -1.17343],
    "tempernet-ink": [-1.223771, -1.077301],
    "tempernet": [-1.206342, -0.8825559],
    "tempernet-small": [-1.272603, -1.17343],
    "tempernet-grey": [-0.4714897, -0.8585682],
    "tempernet-medium": [-0.846092, -1.508626],
    "tempernet-large": [-2.245017, -3.161687],
    "cnn": [-0.8703607, -0.04509084],
    "mcmahan": [3.404755, 3.163679],
    "resnet18": [11.46427, 11.46185],
    "dcgan": [-0.3302657, -0.2966636],
}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def run(request):
    return fedtemper.Run(shutil.copytree(Path(__file__).parent / f"format-{request.param}", "run"))


def test_every_format_loads_reports_and_evaluates(run):
    assert fedtemper.load_model(run, model=make_linear_model).classes == ("0", "1", "2")
    assert "temper on data from Python" in fedtemper.write_report(run).read_text()
    metrics = fedtemper.evaluate(run, model=make_linear_model, data=DATA, progress=False)
    assert metrics["confusion"] == run.result["confusion"]


def test_timm_run_without_description_loads_at_native_size():
    settings = {"model": "timm:test_vit2", "pretrained": False, "image_size": 160, "rounds": 1, "clients": 1}
    run = fedtemper.train(**QUICK | settings | {"samples": 1, "epsilon": 0}, data=DATA, train_samples=12)
    images = torch.rand(1, 1, 8, 8)
    expected = fedtemper.load_model(run)(images)
    info = {name: value for name, value in run.info.items() if name != "backbone"}
    write_json(
        run.info_file, info | {"format_version": 3, "format": info["format"] | {"height": 8, "width": 8}}
    )
    assert fedtemper.load_model(run)(images).equal(expected)


def test_run_that_stored_no_split_keeps_one_that_it_had():
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / "format-2-patients", "run"))
    write_study(range(48))
    stored = run.result
    assert len(load_test_data("study/labels.csv", validation=0.2).test) != stored["samples"]["natural"]
    assert (
        fedtemper.evaluate(run, model=make_linear_model, progress=False)["confusion"] == stored["confusion"]
    )
    run.result_file.unlink()
    assert (
        fedtemper.resume(run, model=make_linear_model, progress=False).result["confusion"]
        == stored["confusion"]
    )


def test_format_3_run_reloads_its_data_by_its_own_rules():
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / "format-3-manifest", "run"))
    manifest = write_bounding_box_manifest()
    assert len(load_test_data(manifest).images) < sum(run.info["clients"].values())
    expected = run.result
    assert (
        fedtemper.evaluate(run, model=make_linear_model, progress=False)["confusion"] == expected["confusion"]
    )
    run.result_file.unlink()
    actual = fedtemper.resume(run, model=make_linear_model, progress=False).result
    assert [actual[key] for key in ("confusion", "patients")] == [expected["confusion"], None]
    assert {row["name"] for row in actual["per_client"]} == {"Site 1", "Site1"}


def test_format_3_guess_of_positive_class_is_discarded():
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / "format-3-manifest", "run"))
    write_bounding_box_manifest()
    assert run.result["detection"]["positive"] == "healthy control"
    assert (
        fedtemper.evaluate(run, model=make_linear_model, progress=False)["detection"]["positive"] == "cancer"
    )


def test_model_from_before_format_3_reads_images_as_it_was_trained_to():
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / "format-2", "run"))
    save_image(Path("plain.png"), make_random_image(0))
    save_image(Path("see-through.png"), np.dstack([make_random_image(0), make_random_image(1)]))
    plain, see_through = fedtemper.predict(run, ["plain.png", "see-through.png"], model=make_linear_model)
    assert plain["probabilities"] == see_through["probabilities"]


def test_run_from_before_views_keeps_its_single_view():
    run = fedtemper.Run(shutil.copytree(Path(__file__).parent / "format-1", "run"))
    run.config_file.write_text(run.config_file.read_text().replace('"shift"', '"shift-flip"'))
    model, images = fedtemper.load_model(run, model=make_linear_model), torch.rand(2, 1, 8, 8)
    assert torch.equal(model(images), model.network(images))
    assert (run.settings.views, run.settings.shift_fill) == (1, "black")


def make_pattern(shape):
    return (torch.arange(shape.numel(), dtype=torch.float64).square() % 101 / 50 - 1).view(shape)


@pytest.mark.parametrize("name", MODELS)
def test_model_names_keep_released_networks(name):
    predictions = []
    for shape in ((1, 28, 28), (3, 32, 32)):
        network = import_object(MODELS[name])(shape, 1).double().eval()
        for parameter in network.parameters():
            parameter.data = make_pattern(parameter.shape) / parameter[0].numel() ** 0.5
        predictions.append(network(make_pattern(torch.Size((1, *shape))).abs()).item())
    assert predictions == pytest.approx(ANSWERS[name], rel=1e-5)
