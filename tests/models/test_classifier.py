import numpy as np
import onnxruntime
import pytest
import torch
from helpers import FORMAT, QUICK, make_linear_model, make_spec
from torch import nn

import fedtemper
from fedtemper import UsageError
from fedtemper.config.resolve import resolve_settings
from fedtemper.models.classifier import Classifier
from fedtemper.models.profile import ModelProfile

DIAGONAL = {(3, 1), (5, 3)}


@pytest.mark.parametrize(
    ("augment", "views", "places"),
    [
        ("shift-flip", 1, {(4, 2)}),
        ("shift-flip", 2, {(4, 2), (4, 5)}),
        ("shift-flip", 4, DIAGONAL | {(5, 6), (3, 4)}),
        ("shift", 2, DIAGONAL),
        ("shift", 4, DIAGONAL | {(5, 1), (3, 3)}),
    ],
)
def test_logits_are_mean_over_views_and_only_flipped_training_mirrors(augment, views, places):
    config = make_spec(data="scans", augment=augment, views=views).model
    dot = torch.zeros(1, 1, 8, 8)
    dot[..., 4, 2] = 1
    seen = Classifier(nn.Identity(), config, (), FORMAT)(dot)[0, 0]
    assert {tuple(index) for index in seen.nonzero().tolist()} == places
    assert seen.max() == 1 / views


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"views": 3}, "1, 2 or 4"),
        ({"views": 2, "augment": "none"}, "--augment shift"),
        ({"views": 2, "augment": "shift", "shift": 0}, "--shift above 0"),
    ],
)
def test_impossible_views_are_rejected(given, message):
    with pytest.raises(UsageError, match=message):
        resolve_settings(given)


def train_on_noise(**overrides):
    images = np.random.default_rng(0).integers(0, 256, (90, 8, 8), dtype=np.uint8)
    options = {
        "model": make_linear_model,
        "data": (images, [0, 1, 2] * 30),
        "clients": 2,
        "augment": "shift-flip",
    }
    return fedtemper.train(**QUICK | options | overrides), options["data"]


@pytest.mark.parametrize(("given", "views"), [({}, 2), ({"augment": "shift"}, 1), ({"recipe": "gear"}, 1)])
def test_temper_alone_averages_by_default_and_only_with_flips(given, views):
    assert train_on_noise(**given)[0].settings.views == views


@pytest.mark.parametrize("views", [2, 4])
def test_averaged_model_is_one_that_is_attacked_loaded_and_exported(views, monkeypatch):
    monkeypatch.setattr(ModelProfile, "choose_pass_size", lambda profile, _: 600 // profile.activations)
    run, data = train_on_noise(views=views, rounds=10, epsilon=0.01)
    model, images = fedtemper.load_model(run, model=make_linear_model), torch.rand(5, 1, 8, 8)
    assert not torch.allclose(model(images), model.network(images), atol=1e-3)
    again = fedtemper.evaluate(model, data=data, epsilon=0.01, attacks="pgd", samples=30, progress=False)
    assert (again["confusion"], again["robust"]) == (run.result["confusion"], run.result["robust"])
    session = onnxruntime.InferenceSession(fedtemper.export(run, model=make_linear_model))
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=1e-4
    )
