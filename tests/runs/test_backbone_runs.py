"""Simulated runs on a pretrained backbone."""

from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import CONVOLUTIONAL, TRANSFORMER, make_tinted_images, write_weights
from helpers import FORMAT, save_image

import fedtemper
from fedtemper import UsageError
from fedtemper.config.resolve import resolve_settings
from fedtemper.federation.distillation import FeatureDistillation
from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.timm_models import load_timm_model
from fedtemper.report.summary import format_summary
from fedtemper.tensors import read_tensors

pytestmark = pytest.mark.usefixtures("small_backbone_inputs")
DATA = make_tinted_images(160)
SHORT_RUN = {"data": DATA, "attacks": "fgsm", "samples": 4, "progress": False, "report": False}
PROBE = SHORT_RUN | {"recipe": "probe"}


def test_probe_is_saved_without_its_source_and_predicts_and_exports():
    backbone = write_weights()
    run = fedtemper.train(
        **PROBE | backbone | {"report": True, "epsilon": 0.2},
        operating_point="sensitivity=0.9",
        positive_class="1",
    )
    Path(backbone["weights"]).unlink()
    assert run.result["auroc"] > 0.9 and run.result["robust"]["worst"] == 0
    assert "NOT robust" in format_summary(run.result) and "NOT robust" in run.report_file.read_text()
    assert read_tensors(run.model_file)[0].keys() == {"center", "scale", "head.weight", "head.bias"}
    repeated = fedtemper.evaluate(run, data=DATA, attacks="fgsm", samples=4, progress=False)
    assert repeated["log_loss"] == pytest.approx(
        run.result["log_loss"], abs=1e-3
    )  # there without cached features
    save_image(Path("scan.png"), DATA[0][0])
    assert fedtemper.predict(run, "scan.png", progress=False)[0]["class"] == "1"
    assert "NOT robust" in fedtemper.export(run).with_suffix(".card.md").read_text()


def test_folds_extract_each_image_once_and_share_backbone_file(monkeypatch):
    def count_images(network, images, depths):
        image_counts.append(len(images) * (len(depths) > 1 and bool(images.any())))
        return extract_features(network, images, depths)

    image_counts, extract_features = [], BackboneClassifier.extract_features
    monkeypatch.setattr(BackboneClassifier, "extract_features", count_images)
    settings = PROBE | write_weights(CONVOLUTIONAL) | {"data": make_tinted_images(160, seed=1)}
    run = fedtemper.train(
        **settings, folds=2, on_round=lambda _: Path(settings["weights"]).unlink(missing_ok=True)
    )
    assert sum(image_counts) == run.result["samples"]["natural"] == 160
    assert list(run.path.rglob("backbone*")) == [run.backbone_file]
    assert fedtemper.load_model(run.path / "folds/2").classes == ("0", "1")


@pytest.mark.parametrize(("finetune", "recipe"), [("head", "gear"), ("lora", "temper"), ("full", "fedavg")])
def test_finetuning_starts_from_closed_form_head_and_resumes(finetune, recipe):
    settings = (
        SHORT_RUN | write_weights(CONVOLUTIONAL) | {"finetune": finetune, "recipe": recipe, "rounds": 2}
    )
    settings |= {"attack_steps": 1, "train_samples": 60, "clients": 2, "partition": "iid", "depth": 2}
    whole = fedtemper.train(**settings)
    resumed = fedtemper.resume(
        fedtemper.train(**settings, on_round=lambda _: True), data=DATA, progress=False
    )
    assert resumed.model_file.read_bytes() == whole.model_file.read_bytes()
    initial, final = (read_tensors(path)[0] for path in (whole.initial_file, whole.model_file))
    assert initial["head.weight"].any()
    changed = {name for name in final if not final[name].equal(initial[name])}
    assert any(name.startswith("backbone.") for name in changed) == (finetune != "head")
    assert any(".lora." in name for name in changed) == (finetune == "lora")


def test_distillation_penalizes_distance_to_pretrained_clean_features():
    backbone = write_weights()
    config, weights = load_timm_model(backbone["model"], FORMAT, "lora", backbone["weights"])
    student = BackboneClassifier(config.model_copy(update={"depth": 2}), 2)
    student.load_pretrained(weights)
    distillation, clean, adversarial = FeatureDistillation(student, 3), *torch.rand(2, 4, *FORMAT.shape)
    (target,) = student.extract_features(clean, [2])
    torch.nn.init.normal_(student.backbone.blocks[0].attn.proj.lora[1].weight)
    logits, penalty = distillation.compute_logits_and_penalty(clean, adversarial)
    torch.testing.assert_close(
        penalty, 3 * (student.extract_features(adversarial, [2])[0] - target).square().sum(1)
    )
    assert logits.equal(student(adversarial))


def test_init_keeps_backbone_and_head_of_probe():
    probe = fedtemper.train(**PROBE | write_weights(CONVOLUTIONAL))
    run = fedtemper.train(
        **SHORT_RUN, init=probe, finetune="lora", rounds=1, server_rate=1e-9, train_samples=60, clients=2
    )
    images = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(
        *(fedtemper.load_model(item).network(images) for item in (run, probe)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(("architecture", "finetune"), [(TRANSFORMER, "full"), ("test_convnext", "lora")])
def test_private_finetuning_trains_backbone(architecture, finetune):
    settings = SHORT_RUN | write_weights(architecture) | {"finetune": finetune, "depth": 1}
    run = fedtemper.train(**settings, dp_epsilon=3, rounds=2, round_images=8)
    initial, final = (read_tensors(path)[0] for path in (run.initial_file, run.model_file))
    assert not initial["head.weight"].any() and run.result["privacy"]["epsilon"] <= 3
    assert not any(final[name].equal(initial[name]) for name in final if name.endswith(".weight"))


def test_stored_settings_of_probe_can_be_rerun():
    run = fedtemper.train(**PROBE | write_weights(CONVOLUTIONAL))
    rerun = fedtemper.train(config=run.config_file, data=DATA, progress=False)
    assert rerun.model_file.read_bytes() == run.model_file.read_bytes()


def test_private_probe_is_noised_and_accounted():
    settings = PROBE | write_weights(CONVOLUTIONAL) | {"dp_epsilon": 8}
    runs = [fedtemper.train(**settings) for _ in range(2)]
    assert not torch.equal(*(read_tensors(run.model_file)[0]["center"] for run in runs))
    privacy = runs[0].result["privacy"]
    assert (privacy["sampling_rate"], privacy["rounds"]) == (1, 16) and 7.9 < privacy["epsilon"] <= 8


def test_large_scans_are_stored_at_224_pixels_for_timm_models():
    images = np.random.default_rng(0).integers(0, 256, (12, 300, 600), np.uint8)
    max_side = resolve_settings({"recipe": "probe"}).max_side
    summary = fedtemper.inspect((images, [0, 1] * 6), max_side=max_side, progress=False)
    assert (summary["height"], summary["width"]) == (112, 224)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune": "lora", "model": "cnn"}, "for timm models"),
        ({"recipe": "probe", "pretrained": False}, "--no-pretrained"),
        ({"recipe": "probe", "finetune": "lora"}, "Only --recipe probe"),
        ({"recipe": "probe", "combine": "median", "rounds": 5}, "--rounds, --combine cannot apply"),
        ({"finetune": "lora", "batch_norm": "batch"}, "--batch-norm frozen"),
        ({"weights": "model.pth"}, "safetensors"),
    ],
)
def test_conflicting_settings_are_rejected(settings, message):
    with pytest.raises(UsageError, match=message):
        resolve_settings(settings)
