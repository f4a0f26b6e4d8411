import copy
from pathlib import Path

import pytest
import torch
from helpers import QUICK, flatten_parameters, make_batch_norm_model, make_linear_model
from torch import nn

import fedtemper
from fedtemper import UsageError
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.recipes import MODELS
from fedtemper.config.resolve import resolve_settings
from fedtemper.models import classic, tempernet
from fedtemper.models.build import build_network
from fedtemper.models.classic import build_cnn
from fedtemper.models.pretrained import is_pretrained
from fedtemper.runs.directory import resolve_with_init
from fedtemper.workflows.auto_settings import choose_model


@pytest.mark.parametrize("name", [name for name in MODELS if name != "tempernet-large"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 50), (5, 23, 24), (3, 224, 224)])
def test_every_model_takes_any_shape(name, shape):
    network = build_network(name, ImageFormat(channels=shape[0], height=shape[1], width=shape[2]), 7, seed=0)
    assert not is_pretrained(network)
    assert network(torch.rand(2, *shape)).shape == (2, 7)


def test_papers_networks_have_their_published_sizes():
    assert len(flatten_parameters(classic.build_cnn((3, 32, 32), 10))) == 319_242
    assert len(flatten_parameters(classic.build_mcmahan((1, 28, 28), 10))) == 1_663_370


@pytest.mark.parametrize(
    ("shape", "images", "name"),
    [
        ((1, 28, 28), 60_000, "tempernet-grey"),
        ((3, 32, 32), 9_999, "tempernet"),
        ((3, 32, 32), 10_000, "tempernet-medium"),
        ((1, 224, 224), 500, "tempernet"),
    ],
)
def test_default_model_follows_data(shape, images, name):
    image_format = ImageFormat(channels=shape[0], height=shape[1], width=shape[2])
    assert choose_model(resolve_settings({}), image_format, images) == name
    assert choose_model(resolve_settings({"model": "cnn"}), image_format, images) == "cnn"


@pytest.mark.parametrize("steepness", [0.3, 50])
def test_steep_tone_curve_is_threshold_that_attacks_see_through(steepness):
    curve, pixels = tempernet.ToneCurve(), torch.linspace(-0.47, 0.53, 101, requires_grad=True)
    curve.steepness.data.fill_(steepness)
    curve(pixels).sum().backward()
    assert curve(torch.tensor([-0.1, 0.1])).tolist() == pytest.approx([-0.5, 0.5], abs=0.02)
    assert (pixels.grad > 0).all()


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x.detach())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_linear_model(classes=3), "10 outputs"),
        (nn.Conv2d(3, 10, 8), "--image-size and --channels"),
        (nn.Sequential(make_linear_model(10), nn.Softmax(1)), "Remove its last softmax"),
        (Detached(make_linear_model(10)), "No gradient reaches"),
        (nn.Sequential(nn.ReLU(inplace=True), make_linear_model(10)), "input in place"),
        (make_linear_model(10).requires_grad_(False), "nothing to train"),
        (lambda depth: None, "takes any of"),
        ("no_such_module:build", "Cannot import"),
    ],
)
def test_unusable_model_is_rejected_before_directory_is_made(model, message):
    with pytest.raises(UsageError, match=message):
        fedtemper.train(**QUICK | {"model": model}, out="run")
    assert not Path("run").exists()


class IrregularModel(nn.Module):
    """Frozen, tied and unused parameters, Dropout, and a `view` that channels-last breaks."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(1, 4, 5).requires_grad_(False)
        self.first, self.second, self.unused = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(64, 10)

    def forward(self, x):
        features = self.frozen(x).view(len(x), -1)
        return self.head(self.dropout(self.second(self.first(features).relu())))


def test_irregular_module_trains_reproducibly_and_is_not_modified():
    model = IrregularModel()
    before, random_state = flatten_parameters(model), torch.get_rng_state()
    runs = [fedtemper.train(**QUICK | {"model": model, "rounds": 25}, workers=2, out=out) for out in "ab"]
    assert torch.equal(flatten_parameters(model), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    first, second = (fedtemper.load_model(run, model=IrregularModel()).network for run in runs)
    assert torch.equal(flatten_parameters(first), flatten_parameters(second))
    assert torch.equal(first.frozen.weight, model.frozen.weight)
    assert first.first.weight is first.second.weight
    assert runs[0].result["natural"] > 0.7
    with pytest.raises(UsageError, match="model="):
        fedtemper.load_model("a")
    with pytest.raises(UsageError, match="not the model"):
        fedtemper.load_model("a", model=make_linear_model(10))


class Attention(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.position = nn.Linear(8, 32), nn.Parameter(0.1 * torch.randn(1, 8, 32))
        self.block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        return self.head(self.block(self.embed(x[:, 0]) + self.position).mean(1))


def test_default_recipe_trains_attention_from_import_path():
    Path("my_models.py").write_text(f"import runpy\nAttention = runpy.run_path({__file__!r})['Attention']\n")
    run = fedtemper.train(**QUICK | {"model": "my_models:Attention", "rounds": 40}, epsilon=0.02)
    assert run.result["natural"] > 0.9


def test_batch_norm_becomes_group_norm_under_default_recipe_and_loads_again():
    run = fedtemper.train(**QUICK | {"model": make_batch_norm_model})
    assert any("GroupNorm" in note for note in run.info["notes"])
    assert isinstance(fedtemper.load_model(run, model=make_batch_norm_model).network[1], nn.GroupNorm)


def test_learnt_statistics_mark_model_as_pretrained_and_stay_frozen():
    model = make_batch_norm_model(10)
    model(torch.rand(20, 1, 8, 8))
    run = fedtemper.train(**QUICK | {"model": model})
    assert (run.settings.pretrained, run.settings.batch_norm) == (True, "frozen")
    assert torch.equal(fedtemper.load_model(run, model=model).network[1].running_var, model[1].running_var)


def test_init_preserves_parent_weights(digits_run):
    run = fedtemper.train(init=digits_run, rounds=1, samples=30, progress=False)
    assert run.settings.model == "tempernet-small"
    assert run.result["natural"] > 0.95


def test_init_keeps_logits_under_another_logit_scale(digits_run):
    run = fedtemper.train(**QUICK, init=digits_run, recipe="gear", learning_rate=1e-12, attack_steps=0)
    images = torch.rand(3, 1, 8, 8)
    started, previous = fedtemper.load_model(run), fedtemper.load_model(digits_run)
    torch.testing.assert_close(started(images), previous.network(images), atol=1e-4, rtol=1e-4)


def test_timm_model_normalises_inside_and_loads_again():
    pytest.importorskip("timm")
    run = fedtemper.train(**QUICK | {"model": "timm:test_resnet"}, pretrained=False, train_samples=100)
    model, images = fedtemper.load_model(run).network, torch.rand(2, 1, 64, 64)
    torch.testing.assert_close(
        model(images), model.network((images.expand(-1, 3, -1, -1) - model.mean) / model.std)
    )


def test_init_inherits_automatic_model_and_drops_no_layer():
    previous = fedtemper.train(**QUICK | {"model": "tempernet-grey", "rounds": 1}, train_samples=100)
    assert resolve_with_init({"init": str(previous.path), "model": "auto"}).model == "tempernet-grey"
    with pytest.raises(UsageError, match=r"does not fit.*tone"):
        fedtemper.train(**QUICK | {"model": "tempernet"}, init=previous)


@pytest.mark.parametrize("sides", [(32, 32), (28, 31), (29, 30), (12, 15), (65, 50)])
def test_cnn_cuts_off_only_pixels_that_cannot_matter(sides):
    network, images = build_cnn((3, *sides), 4), torch.rand(2, 3, *sides)
    torch.testing.assert_close(network(images), network[1:](images - 0.5))


def test_empty_parameter_changes_nothing():
    plain = make_linear_model(10)
    padded = copy.deepcopy(plain)
    padded.register_parameter("empty", nn.Parameter(torch.empty(3, 0)))
    runs = [fedtemper.train(**QUICK | {"model": model, "combine": "robust"}) for model in (plain, padded)]
    assert runs[0].metrics()[-1]["loss"] == runs[1].metrics()[-1]["loss"]
